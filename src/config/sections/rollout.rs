//! Validates a plugin's `rollout`.

use std::{str::FromStr, time::Duration};

use larder_plugins::{FilterKind, RolloutSpec, Step};
use serde::Deserialize;

use super::envoy::EnvoyConfig;
use crate::config::{
    scalar::{Parsed, Scalar, value_of},
    values::NonZeroDuration,
};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RolloutSection {
    watch: Scalar<Watch>,
    steps: Option<Vec<StepSection>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StepSection {
    percent: Parsed<Percent>,
    r#for: Parsed<NonZeroDuration>,
}

impl RolloutSection {
    pub(super) fn resolve(
        self,
        kind: FilterKind,
        envoy: &EnvoyConfig,
        has_gate: bool,
    ) -> Result<RolloutSpec, String> {
        let step = |it: StepSection| Step { percent: it.percent.0.0, duration: it.r#for.0.0 };
        let steps: Vec<_> = self.steps.into_iter().flatten().map(step).collect();
        let gets_no_reports = (envoy.dir.is_some() || has_gate) && envoy.xds_listen.is_none();
        let problem = match steps.len() {
            0 => None,
            _ if kind == FilterKind::Network => {
                Some("Envoy can split only HTTP requests, so a NETWORK plugin has none")
            }
            _ if gets_no_reports => Some("a canary needs Envoy's reports, so set envoy.xdsListen"),
            count if count > MAX_STEPS => Some("there are more than the limit of 20"),
            _ if !steps.is_sorted_by_key(|step| step.percent) => {
                Some("no step may have a lower percent than the one before it")
            }
            _ => None,
        };
        match (problem, &envoy.xds_listen) {
            (Some(problem), _) => Err(format!("rollout: steps: {problem}")),
            // Without gRPC, nothing would ever begin or end a rollout.
            (None, None) => Ok(RolloutSpec::default()),
            (None, Some(_)) => Ok(RolloutSpec {
                watch: value_of(self.watch).map_or(RolloutSpec::WATCH, |it| it.0),
                steps,
            }),
        }
    }
}

struct Watch(Duration);

impl FromStr for Watch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(NonZeroDuration(duration)) => Ok(Self(duration)),
            Err(_)
                if humantime::parse_duration(&text.to_ascii_lowercase()) == Ok(Duration::ZERO) =>
            {
                Ok(Self(Duration::ZERO))
            }
            Err(_) => Err("it reads like 30s, 10m or 1h, and 0s turns the watch off"),
        }
    }
}

struct Percent(u8);

impl FromStr for Percent {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let percent = text.trim().trim_end_matches('%').trim_end().parse().ok();
        percent.filter(|percent| (1..=99).contains(percent)).map(Self).ok_or(
            "percent is a whole number from 1 to 99; all traffic follows the last step by itself",
        )
    }
}

const MAX_STEPS: usize = 20;
