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
    AttemptOutcome, ConnectedEnvoy, DeclaredNames, GateEntry, PluginHandle, Plugins,
    ReportingEnvoy, Subscription,
};
pub use model::{
    Canary, CanaryStatus, Counts, Delivery, DynamicConfig, EncodedFilter, FailStrategy, Failure,
    FileContents, FilterKind, FilterSlot, GateModule, GateOffer, Hang, Harm, HistoryEntry, Loaded,
    MatchRule, ModuleCode, ModuleSpec, Node, Observation, PluginSpec, Progress, ProxyRuns,
    ProxyStatus, Publication, RelayedSpec, Release, ReleaseState, RolloutSpec, RolloutStatus,
    Routing, Scope, Settings, SharedSettings, State, Status, Step, Template, TemplateSettings,
    TrialMode, ValueOrigin, ValueSource, VersionLabel, VersionRef, VersionTag,
};
pub use options::{Options, PreflightOptions};
pub use reconciler::{Redactor, filter_file_path, trial_plugin};
pub use storage::{RunningVersion, StateDirBusy, running_versions};
pub use supervisor::{Supervisor, propagate_panic};
