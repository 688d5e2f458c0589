#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod machine;
mod manager;
mod model;
mod options;
mod reconciler;
mod storage;
mod supervisor;
pub mod text;

pub use manager::{
    AttemptOutcome, ConnectedEnvoy, DeclaredNames, PluginHandle, Plugins, Subscription,
};
pub use model::{
    Delivery, DynamicConfig, EncodedFilter, FailStrategy, Failure, FileContents, FilterKind,
    FilterSlot, HistoryEntry, Loaded, ModuleCode, ModuleSpec, Node, PluginSpec, ProxyRuns,
    ProxyStatus, Publication, RelayedSpec, Release, ReleaseState, Settings, SharedSettings, State,
    Status, Template, TemplateSettings, TrialMode, ValueOrigin, ValueSource, VersionLabel,
    VersionRef,
};
pub use options::{Options, PreflightOptions};
pub use reconciler::{Redactor, filter_file_path, trial_plugin};
pub use storage::{StateDirBusy, degraded_versions};
pub use supervisor::{Supervisor, propagate_panic};
