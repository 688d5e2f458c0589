//! The types that describe a plugin: what is wanted, what is saved, what is published and what
//! users see. Nothing here does I/O.

mod delivery;
mod failure;
mod merge;
mod proxy;
mod publication;
mod release;
mod replace_rule;
mod saved_state;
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
    proxy::{Loaded, Node},
    publication::{EncodedFilter, Publication},
    release::{Release, ReleaseState},
    settings::{FailStrategy, FilterKind, FilterSlot, Settings, SharedSettings},
    spec::{DynamicConfig, ModuleSpec, PluginSpec, RelayedSpec, TrialMode},
    status::{HistoryEntry, ProxyRuns, ProxyStatus, State, Status},
    template::{Template, TemplateSettings},
    values::{ValueOrigin, ValueSource},
    version::VersionRef,
    version_label::VersionLabel,
};
pub(crate) use self::{
    proxy::Proxy,
    replace_rule::{PublishReason, ReplaceRule},
    saved_state::{RefusedRelease, Rejection, RelayOrigin, SavedState},
    status::tag_of,
    values::{Readings, Values},
    version::{Denial, RunRecord, SignatureStatus, Version},
};
