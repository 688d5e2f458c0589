//! Applies a request's pull policy: decides whether to serve the cached module, ask the source or
//! refuse.

use super::{CachedModule, Freshness, PullContext, cached::describe_digests};
use crate::{
    blocking::blocking,
    error::{Code, Error},
    request::{Policy, Request},
};

/// What to do about a request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Serve,
    /// Serve the cached module once the source has given signatures that satisfy the rules.
    FetchSignatures,
    /// Ask the source whether the cached module is current.
    Revalidate,
    Pull,
    Refuse,
}

/// The table of the pull policies.
fn decide(policy: Policy, offline: bool, freshness: Freshness) -> Action {
    match (if offline { Policy::Never } else { policy }, freshness) {
        (Policy::Never, Freshness::Unusable) => Action::Refuse,
        (_, Freshness::Unusable) => Action::Pull,
        (Policy::Always, Freshness::Unconfirmed) => Action::Revalidate,
        _ => Action::Serve,
    }
}

impl PullContext {
    /// Whether the pull policy and `offline` allow a request to the source.
    pub(crate) fn may_ask(&self, request: &Request) -> bool {
        !self.options.offline && request.policy != Some(Policy::Never)
    }

    /// Looks the request up in the cache and the seed directories, and decides what to do.
    /// [`Action::Refuse`] is returned as an error.
    ///
    /// `serve_on` lists the actions on which the caller will serve the cached module, which is then
    /// leased. If the list is empty, nothing is written.
    pub(crate) async fn apply_policy(
        &self,
        request: &Request,
        serve_on: &'static [Action],
    ) -> Result<(Action, Option<CachedModule>), Error> {
        self.check_request(request)?;
        let policy = request.effective_policy();
        let (offline, may_ask) = (self.options.offline, self.may_ask(request));
        let action = move |freshness| decide(policy, offline, freshness);
        let store = request.store(&self.store);
        let (cache, signature_policy, owned) =
            (store.clone(), self.signature_policy.clone(), request.clone());
        let mut cached = blocking(move || {
            if owned.source.reference().is_none() {
                // Only a registry has signatures, so fail now if a signature rule covers this
                // source.
                signature_policy.verify_cached(&owned.source, &[])?;
            }
            let will_serve = |freshness| serve_on.contains(&action(freshness));
            CachedModule::find(&cache, &signature_policy, &owned, will_serve)
        })
        .await?;
        if cached.as_ref().is_none_or(|cached| cached.freshness == Freshness::Unusable) {
            match self.find_in_seeds(store, request, !serve_on.is_empty()).await {
                Err(error) if !may_ask => return Err(error),
                seeded => cached = seeded.ok().flatten().or(cached),
            }
        }
        let refusal = cached.as_ref().and_then(|cached| cached.signature_check.clone().err());
        match (action(cached.as_ref().map_or(Freshness::Unusable, |it| it.freshness)), refusal) {
            (Action::Refuse, _) => Err(not_cached(cached.as_ref(), offline)),
            (action, None) => Ok((action, cached)),
            (_, Some(refusal)) if !may_ask => Err(refusal),
            (Action::Serve, Some(_)) => Ok((Action::FetchSignatures, cached)),
            (_, Some(_)) => Ok((Action::Pull, cached)),
        }
    }
}

fn not_cached(cached: Option<&CachedModule>, offline: bool) -> Error {
    let found = match cached {
        Some(cached) => {
            format!("the cached copy ({}) does not match the pin", describe_digests(&cached.entry))
        }
        None => "the module is not there".to_owned(),
    };
    let reason = if offline {
        "offline is set; bring it in with `larder import`, or `larder warm --offline=false URL`"
    } else {
        "the policy is Never; pull it first with `larder warm URL`"
    };
    Error::new(Code::NotCached, format!("looking in the cache: {found}, and {reason}"))
}

#[cfg(test)]
mod tests {
    use super::{Action::*, Freshness::*, Policy::*, decide};

    #[test]
    fn the_action_follows_from_the_policy_and_the_freshness() {
        for (policy, offline, expected) in [
            (Always, false, [Pull, Revalidate, Serve]),
            (IfNotPresent, false, [Pull, Serve, Serve]),
            (Never, false, [Refuse, Serve, Serve]),
            (Always, true, [Refuse, Serve, Serve]),
            (IfNotPresent, true, [Refuse, Serve, Serve]),
            (Never, true, [Refuse, Serve, Serve]),
        ] {
            let actions = [Unusable, Unconfirmed, Current]
                .map(|freshness| decide(policy, offline, freshness));
            assert_eq!(actions, expected, "{policy:?}, offline: {offline}");
        }
    }
}
