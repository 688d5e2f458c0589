//! Asks a registry's mirrors in turn, and then the registry itself.

use std::{collections::HashMap, fmt, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use url::Url;

use super::{RegistrySession, session::Access};
use crate::{
    error::{Code, Error},
    net::RetryBudget,
    request::{Event, Mirror, Options, Reference},
    sources::SourcePull,
};

/// A server to ask, and what the image is called there.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) reference: Reference,
    /// For a mirror, the registry that it stands in for.
    pub(super) origin: Option<String>,
    /// Whether this endpoint gets the full retry budget. That is the registry, or under
    /// `mirrorsOnly` the last mirror.
    pub(super) is_last_resort: bool,
}

impl Endpoint {
    /// The registry itself, when no mirror is asked.
    pub(super) fn origin(reference: &Reference) -> Self {
        Self { reference: reference.clone(), origin: None, is_last_resort: true }
    }

    pub(super) fn retries(&self) -> RetryBudget {
        if self.is_last_resort { RetryBudget::default() } else { RetryBudget::short() }
    }

    /// The repository's URL, which ends in `/v2/<repository>/`.
    pub(super) fn base(&self, options: &Options) -> Result<Url, url::ParseError> {
        let Reference { repository, .. } = &self.reference;
        let at = |scheme| {
            Url::parse(&format!("{scheme}://{}/v2/{repository}/", self.reference.endpoint()))
        };
        let plain = at("http")
            .ok()
            .filter(|url| options.registry(url).is_some_and(|(_, entry)| entry.plain_http));
        plain.map_or_else(|| at("https"), Ok)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the {} {}",
            if self.origin.is_some() { "mirror" } else { "registry" },
            self.reference.registry
        )
    }
}

/// Mirrors that have just failed, each with the time until which it is asked last.
#[derive(Default)]
pub(super) struct MirrorCooldown(Mutex<HashMap<String, Instant>>);

impl MirrorCooldown {
    /// The cooldown grows with the time lost: it is short for a refused connection, and long for a
    /// timeout.
    fn record(&self, mirror: &Endpoint, time_lost: Duration) {
        let until = Instant::now() + time_lost.saturating_mul(3).min(Duration::from_secs(60));
        self.0.lock().insert(mirror.reference.registry.clone(), until);
    }

    fn contains(&self, endpoint: &Endpoint) -> bool {
        endpoint.origin.is_some()
            && self
                .0
                .lock()
                .get(&endpoint.reference.registry)
                .is_some_and(|until| Instant::now() < *until)
    }
}

/// Runs `work` against each mirror and then the registry, until it succeeds or fails in a way that
/// no other server would change.
pub(crate) async fn try_endpoints<'a, T, Work: Future<Output = Result<T, Error>>>(
    pull: &'a SourcePull<'a>,
    reference: &Reference,
    work: impl Fn(RegistrySession<'a>) -> Work,
) -> Result<T, Error> {
    let mut endpoints = endpoints(&pull.context.options, reference);
    endpoints.sort_by_cached_key(|endpoint| pull.state.oci.mirror_cooldown.contains(endpoint));
    if let Some(last) = endpoints.iter_mut().max_by_key(|endpoint| endpoint.origin.is_none()) {
        last.is_last_resort = true;
    }

    let mut failures = Vec::new();
    for endpoint in &endpoints {
        let started = Instant::now();
        let error = match async {
            work(RegistrySession::open(pull, endpoint.clone(), Access::Pull).await?).await
        }
        .await
        {
            // The listed errors concern the module or the cache, so another server would not help.
            Err(error)
                if error.is_unapproved
                    || !matches!(
                        error.code(),
                        Code::InvalidModule
                            | Code::IncompatibleModule
                            | Code::UntrustedModule
                            | Code::NoModule
                            | Code::CacheFull
                            | Code::DiskError
                    ) =>
            {
                error
            }
            result => return result,
        };
        if endpoint.origin.is_some() && !error.is_unapproved {
            tracing::warn!(url = %pull.request.source, mirror = endpoint.reference.registry, %error, "a mirror failed");
            pull.notify(Event::MirrorFailed);
            if error.code() == Code::Unavailable {
                pull.state.oci.mirror_cooldown.record(endpoint, started.elapsed());
            }
        }
        failures.push((endpoint, error));
    }
    Err(combine_failures(failures))
}

fn endpoints(options: &Options, reference: &Reference) -> Vec<Endpoint> {
    let origin = Endpoint { is_last_resort: false, ..Endpoint::origin(reference) };
    let Some((_, entry)) = origin.base(options).ok().and_then(|base| options.registry(&base))
    else {
        return vec![origin];
    };
    let mirrors = entry.mirrors.iter().map(|Mirror { registry, prefix }| Endpoint {
        reference: Reference {
            registry: registry.clone(),
            repository: format!("{prefix}{}", reference.repository),
            ..reference.clone()
        },
        origin: Some(reference.registry.clone()),
        is_last_resort: false,
    });
    mirrors.chain((!entry.mirrors_only).then_some(origin)).collect()
}

/// Joins the errors of all endpoints. The registry's error sets the code. Among mirrors an outage
/// does, so that the cached copy is served.
fn combine_failures(mut failures: Vec<(&Endpoint, Error)>) -> Error {
    failures.sort_by_key(|(endpoint, error)| {
        (endpoint.origin.is_some(), error.code() != Code::Unavailable)
    });
    let mut failures = failures.into_iter();
    match failures.next() {
        None => Error::new(
            Code::ForbiddenSource,
            "choosing a server: mirrorsOnly is set, and no mirror is listed",
        ),
        Some((endpoint, error)) if endpoint.origin.is_none() && failures.len() == 0 => error,
        Some((endpoint, error)) => failures
            .fold(error.during(endpoint), |combined, (endpoint, error)| {
                combined.with_note(error.during(endpoint))
            }),
    }
}
