//! Going back from a version that was published, and forward to one that is held back.

use larder_cache::{Digest, DigestPrefix};
use larder_fetcher::Code;
use tokio::time::Instant;

use super::Machine;
use crate::plugins::{Failure, Node, memory::Rejection, proxies::Proxy, version::Version};

impl Machine {
    /// The saved version that `rollback` would go to, or why there is none.
    pub(in crate::plugins) fn rollback_target(
        &self,
        to: Option<DigestPrefix>,
    ) -> Result<&Version, String> {
        let Some(digits) = to else {
            let problem =
                "there is no previous version to go back to; change the url, or use denyDigests";
            return self.memory.previous().ok_or_else(|| problem.into());
        };
        // The published version comes first, so that repeating the command changes nothing.
        let mut versions = self.memory.published().into_iter().chain(&self.memory.versions);
        versions.find(|version| version.is_named_by(&digits)).ok_or_else(|| {
            format!("no saved version has the digest {digits}; `larder history` lists them")
        })
    }

    /// The version that `promote` would publish, or why there is none.
    pub(in crate::plugins) fn held(&self) -> Result<&Version, String> {
        self.held.as_ref().ok_or_else(|| match &self.memory.trouble {
            Some(failure) if self.wanted.has_ended => {
                format!("no release is held back that promote may run: {}", failure.detail)
            }
            None if self.wanted.has_ended => "no release is held back".into(),
            _ => "the wanted release is still being checked; try again in a moment".into(),
        })
    }

    /// Every version that is newer than the target stays out from now on.
    pub(super) fn roll_back(&mut self, id: Digest, now: Instant) {
        let Some(place) = self.memory.place_of(id) else { return };
        let (target, published) = (self.memory.versions[place].clone(), self.memory.published());
        if self.memory.latest().map(Version::id) == Some(id) {
            return;
        }
        if self.memory.trouble.is_none() && self.wanted.has_ended {
            self.held = published.cloned();
        }
        self.lift_rejections(&target);
        let newer = self.memory.versions[..place].iter().filter(|it| !it.record.is_rolled_back);
        let rollbacks: Vec<_> = newer.map(|version| rollback_of(version, &target)).collect();
        for rollback in rollbacks.into_iter().rev() {
            self.reject(rollback);
        }
        for (other, version) in self.memory.versions.iter_mut().enumerate() {
            let is_covered = self.memory.rejections.iter().any(|it| it.covers(version));
            let record = &mut version.record;
            record.is_rolled_back = other != place && (record.is_rolled_back || is_covered);
        }
        (self.memory.rollback_target, self.cause) = (Some(id), "rollback");

        let newest = &self.memory.versions[0];
        let rollback = self.memory.rejections.iter().find(|it| it.covers(newest));
        self.memory.trouble = rollback.map(|it| it.failure.clone());
        if target.record.is_rolled_back {
            // It may be the wanted version again, which only an attempt can tell.
            self.start_over(now);
        }
    }

    /// A mirror that lags may have led to an older version since the rollback.
    pub(super) fn return_to_rollback_target(&mut self) {
        let target = self.memory.rollback_target.and_then(|id| self.memory.version(id));
        if let Some(target) = target.filter(|target| target.is_publishable()) {
            self.adopt(target.clone(), "rollback");
        }
    }

    /// With no release held back, the published one now replaces whatever an Envoy has kept.
    pub(super) fn promote(&mut self) {
        let published = self.memory.published().filter(|_| self.memory.trouble.is_none());
        let Some(mut version) = self.held.take().or(published.cloned()) else { return };
        self.lift_rejections(&version);
        version.record.is_promoted = true;
        self.adopt(version, "promote");
        (self.memory.trouble, self.memory.rollback_target) = (None, None);
        self.is_wanted_refused = false;
    }

    pub(super) fn on_nack(&mut self, id: Digest, node: &Node, words: &str, now: Instant) {
        let Some(refused) = self.memory.version(id).cloned() else { return };
        let detail = format!(
            "Envoy rejected {}: {words}; its log says why, and `larder refresh --force` offers it again",
            refused.module
        );
        let failure = Failure::new(Code::IncompatibleModule, detail);
        self.reject(Rejection {
            id,
            is_rollback: false,
            failure: failure.clone(),
            module: Some(refused.module),
            covers_module: false,
            envoy_release: node.release_in_words(),
        });
        self.record_refused(&refused, &failure);
        self.memory.accepted.take_if(|accepted| accepted.id == id);
        let accepted = (self.memory.accepted.and_then(|it| self.memory.place_of(it.id)))
            .filter(|_| self.memory.published().map(Version::id) == Some(id));
        self.on_withdrawal(|version| version.id() == id, "nack", failure, now);
        // Envoy has never taken the versions that came after the accepted one either.
        let mut places = 0..;
        self.memory.versions.retain(|version| {
            let is_untried = places.next() < accepted && !version.record.is_rolled_back;
            version.id() != id && !is_untried
        });
    }

    /// What one release of Envoy has rejected is offered again once only others are subscribed.
    pub(super) fn on_proxies(&mut self, proxies: Vec<Proxy>, now: Instant) {
        let releases: Vec<_> = proxies.iter().map(|proxy| proxy.node.release_in_words()).collect();
        let count = self.memory.rejections.len();
        self.memory.rejections.retain(|rejection| {
            rejection.is_rollback
                || releases.is_empty()
                || releases.contains(&rejection.envoy_release)
        });
        if self.memory.rejections.len() < count {
            self.start_over(now);
        }
        self.proxies = proxies;
    }

    /// Call it before some versions stop being publishable. The published one may be among them.
    pub(super) fn on_withdrawal(
        &mut self,
        is_out: impl Fn(&Version) -> bool,
        cause: &'static str,
        failure: Failure,
        now: Instant,
    ) {
        if let Some(published) = self.memory.published().filter(|it| is_out(it)) {
            // A fallback's fate does not explain why it was needed.
            if !published.is_fallback {
                self.memory.trouble = Some(failure);
            }
            self.cause = cause;
            self.start_over(now);
        }
    }

    /// The operator has chosen this version. Other settings of its module stay out.
    fn lift_rejections(&mut self, version: &Version) {
        let (id, rejections) = (version.id(), &mut self.memory.rejections);
        rejections.retain(|rejection| rejection.id != id);
        for rejection in rejections.iter_mut().filter(|it| it.module == Some(version.module)) {
            rejection.covers_module = false;
        }
    }

    /// The two kinds have limits of their own, so that NACKs never push a rollback out.
    fn reject(&mut self, rejection: Rejection) {
        let kind = rejection.is_rollback;
        let mut places = 0..if kind { MAX_ROLLBACKS } else { MAX_NACKS };
        self.memory.rejections.insert(0, rejection);
        self.memory.rejections.retain(|it| it.is_rollback != kind || places.next().is_some());
    }
}

fn rollback_of(version: &Version, target: &Version) -> Rejection {
    let covers_module = version.module != target.module;
    let what = if covers_module { version.module.to_string() } else { "new settings".into() };
    Rejection {
        id: version.id(),
        is_rollback: true,
        failure: Failure::rolled_back(&what),
        module: Some(version.module),
        covers_module,
        envoy_release: None,
    }
}

const MAX_ROLLBACKS: usize = 256;
const MAX_NACKS: usize = 16;
