//! Going back from a version that was published.

use larder_cache::Digest;
use larder_fetcher::Code;
use tokio::time::Instant;

use super::Machine;
use crate::plugins::memory::{Failure, Rejection, Version};

impl Machine {
    pub(super) fn heed_refusal(&mut self, id: Digest, words: &str, now: Instant) {
        let Some(refused) = self.memory.versions.iter().find(|version| version.id() == id) else {
            return;
        };
        let detail = format!(
            "Envoy rejected {}: {words}; its log says why, and `larder refresh --force` offers it again",
            refused.module
        );
        let failure = Failure::new(Code::IncompatibleModule, detail);
        self.reject(Rejection { id, is_rollback: false, failure: failure.clone() });
        self.memory.accepted.take_if(|accepted| accepted.id == id);
        // Envoy has never taken those in between.
        if self.memory.versions.first().is_some_and(|running| running.id() == id)
            && let Some(accepted) = self.memory.place_of_accepted()
        {
            self.memory.versions.drain(1..accepted);
        }
        self.withdraw(|version| version.id() == id, "nack", failure, now);
    }

    pub(super) fn roll_back(&mut self) {
        if let [running, _, ..] = &self.memory.versions[..] {
            let detail = format!(
                "rolled back from {}, until the source offers another or the declaration changes",
                running.module
            );
            let failure = Failure { code: ROLLED_BACK.into(), detail, is_verdict: false };
            self.reject(Rejection {
                id: running.id(),
                is_rollback: true,
                failure: failure.clone(),
            });
            self.memory.versions.remove(0);
            (self.memory.trouble, self.cause) = (Some(failure), "rollback");
        }
    }

    fn reject(&mut self, rejection: Rejection) {
        self.memory.rejections.insert(0, rejection);
        self.memory.rejections.truncate(MAX_REJECTIONS);
    }

    pub(super) fn withdraw(
        &mut self,
        is_out: impl Fn(&Version) -> bool,
        cause: &'static str,
        failure: Failure,
        now: Instant,
    ) {
        if self.memory.versions.first().is_some_and(&is_out) {
            self.cause = cause;
            // A fallback's fate does not explain why it was needed.
            if !self.memory.versions[0].is_fallback {
                self.memory.trouble = Some(failure);
            }
            self.start_over(now);
        }
        self.memory.versions.retain(|version| !is_out(version));
    }
}

const ROLLED_BACK: &str = "rolled_back";
const MAX_REJECTIONS: usize = 16;
