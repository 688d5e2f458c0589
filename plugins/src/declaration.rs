//! What the user asks for. None of it prints, since a plugin's settings may hold secrets.

use std::time::Duration;

use larder_fetcher::{Policy, Request};

use super::SharedSettings;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Declaration {
    pub(crate) name: String,
    pub(crate) wanted: Choice,
    pub(crate) fallback: Option<Choice>,
    pub(crate) refresh_interval: Duration,
    /// After this, the first attempt counts as failed, though it goes on.
    pub(crate) patience: Duration,
    pub(crate) trial: TrialMode,
    /// How many versions stay saved, the published one included.
    pub(crate) keep_versions: usize,
}

impl Declaration {
    pub(crate) const REFRESH_INTERVAL: Duration = Duration::from_secs(300);
    pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
    pub(crate) const KEEP_VERSIONS: usize = 5;

    /// Whether the file may declare that name, which then names files.
    pub(crate) fn is_name(name: &str) -> bool {
        name.len() <= 200
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    }
}

/// A module to get, and how to run it.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Choice {
    pub(crate) request: Request,
    pub(crate) settings: SharedSettings,
}

impl Choice {
    pub(super) fn policy(&self) -> Policy {
        self.request.effective_policy()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum TrialMode {
    #[default]
    Enforce,
    Warn,
    Off,
}
