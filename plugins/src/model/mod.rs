//! The types that describe a plugin: what is wanted, what is saved, what is published and what
//! users see. Nothing here does I/O.

mod delivery;
mod failure;
mod merge;
mod observation;
mod proxy;
mod publication;
mod release;
mod replace_rule;
mod rollout;
mod saved_state;
mod scope;
mod settings;
mod spec;
mod status;
mod template;
mod values;
mod version;
mod version_label;

pub use self::{
    delivery::{Delivery, FileContents, ModuleCode},
    failure::Failure,
    observation::{Counts, Observation, VersionTag},
    proxy::{Loaded, Node, ProxyRuns, ProxyStatus},
    publication::{Canary, EncodedFilter, Publication, Routing},
    release::{Release, ReleaseState},
    rollout::{CanaryStatus, Harm, RolloutSpec, RolloutStatus, Step},
    scope::{MatchRule, Scope},
    settings::{FailStrategy, FilterKind, FilterSlot, Settings, SharedSettings},
    spec::{DynamicConfig, ModuleSpec, PluginSpec, RelayedSpec, TrialMode},
    status::{HistoryEntry, Progress, State, Status},
    template::{Template, TemplateSettings},
    values::{ValueOrigin, ValueSource},
    version::VersionRef,
    version_label::VersionLabel,
};
pub(crate) use self::{
    proxy::Proxy,
    replace_rule::{PublishReason, ReplaceRule},
    rollout::{Phase, Rollout},
    saved_state::{RefusedRelease, Rejection, RelayOrigin, SavedState},
    status::tag_of,
    values::{Readings, Values},
    version::{Denial, RunRecord, SignatureStatus, Version},
};
