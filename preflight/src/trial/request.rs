//! The input and the result of one trial.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use crate::types::{Plugin, Report, Target};

/// The module to try, how its proxy would set it up, and the trial's limits.
#[derive(Serialize, Deserialize)]
pub(crate) struct TrialRequest {
    pub(crate) module: PathBuf,
    pub(crate) target: Target,
    pub(crate) plugin: Plugin,
    pub(crate) memory: u64,
    pub(crate) timeout: Duration,
}

/// What a trial found. This is also the format of a result on disk.
#[derive(Serialize, Deserialize)]
pub(crate) struct TrialResult {
    pub(crate) report: Report,
    /// The trial ran out of time or memory, which may not happen when the machine is less busy.
    #[serde(rename = "limited")]
    pub(crate) hit_limit: bool,
}
