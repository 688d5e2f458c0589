//! The types that describe a plugin: what is wanted, what is saved, what is published and what
//! users see.

mod failure;
mod observation;
mod published;
mod release;
mod rollout;
mod saved_state;
mod status;
mod version;
mod wanted;

pub use self::{
    failure::Failure,
    observation::{Counts, Hang, Observation, VersionTag},
    published::delivery::{Delivery, FileContents, ModuleCode},
    published::gate_offer::{GateModule, GateOffer},
    published::proxy::{Loaded, Node, ProxyRuns, ProxyStatus},
    published::publication::{Canary, EncodedFilter, Publication, Routing},
    published::version_label::VersionLabel,
    release::{Release, ReleaseState},
    rollout::{CanaryStatus, Harm, RolloutSpec, RolloutStatus, Step},
    status::{HistoryEntry, Progress, State, Status},
    version::VersionRef,
    wanted::scope::{MatchRule, Scope},
    wanted::settings::{FailStrategy, FilterKind, FilterSlot, Settings, SharedSettings},
    wanted::spec::{DynamicConfig, ModuleSpec, PluginSpec, RelayedSpec, TrialMode},
    wanted::template::{Template, TemplateSettings},
    wanted::values::{ValueOrigin, ValueSource},
};
pub(crate) use self::{
    published::proxy::Proxy,
    published::replace_rule::{PublishReason, ReplaceRule},
    rollout::{Period, Phase, Rollout},
    saved_state::{RefusedRelease, Rejection, RelayOrigin, SavedState},
    status::tag_of,
    version::{Denial, RunRecord, SignatureStatus, Version},
    wanted::values::{Readings, Values},
};
