//! Lists the logins that a pull may try, in order, and explains why none worked.

use std::{
    collections::VecDeque,
    hash::{Hash, Hasher},
    time::Duration,
};

use larder_credentials::{Credential, Helper, Keyring, Login, Provider, Secret};
use secrecy::ExposeSecret;
use tokio::time::Instant;

use crate::{
    blocking::blocking,
    error::{Error, printable},
    pull::{Pull, describe_unmatched, named_secret},
    request::{Options, Reference},
    sources::oci::mirrors::Endpoint,
};

#[derive(Clone, Default)]
pub(crate) struct Logins {
    queue: VecDeque<Candidate>,
    /// Why there are no further logins. These are added to the error if all logins fail.
    pub(crate) notes: Vec<String>,
    /// Whether a Secret that is not synced yet might add more.
    pub(crate) incomplete: bool,
    /// Whether a credential helper or provider has failed, or a docker config could not be read.
    pub(crate) lookup_failed: bool,
    /// When the candidates that were skipped or refused get another try. A later login that works,
    /// even the anonymous one, is cached only until then.
    retry_at: Option<Instant>,
}

/// A helper or a provider is run only once the logins before it have failed.
#[derive(Clone)]
enum Candidate {
    Ready(NamedLogin),
    Helper(Helper),
    Provider(Provider),
    /// Follows the logins that a provider gave, so it is reached only if none of them worked.
    EndOfProvider(Provider),
}

#[derive(Clone)]
pub(crate) struct NamedLogin {
    /// A description for messages, which holds no secret.
    pub(crate) name: String,
    pub(crate) credential: Option<Credential>,
    /// After this, the search for a login starts again from the first candidate.
    pub(crate) valid_until: Option<Instant>,
}

impl NamedLogin {
    pub(crate) fn anonymous() -> Self {
        Self { name: "no login".into(), credential: None, valid_until: None }
    }
}

impl Logins {
    /// Collects the logins for `endpoint`. `configured` is the endpoint's `pullSecret`.
    pub(in crate::sources::oci) async fn find(
        pull: &Pull<'_>,
        endpoint: &Endpoint,
        configured: Option<&str>,
    ) -> Result<Self, Error> {
        let (options, requested) = (&pull.context.options, pull.request.secret.as_deref());
        let (mut logins, reference) = (Self::default(), &endpoint.reference);
        if options.untrusted_urls {
            if let Some((name, secret)) = requested.zip(pull.request.secret_contents.as_ref()) {
                logins.add_secret(name, secret, reference);
            }
            return Ok(logins.with_anonymous());
        }
        // A request's Secret is meant for the image's own repository. A mirror or a signature
        // repository that the Secret does not cover uses its own logins.
        let is_other_repository =
            endpoint.origin.is_some() || pull.request.source.reference() != Some(reference);
        if let Some(name) =
            if is_other_repository { configured.or(requested) } else { requested.or(configured) }
        {
            logins.add_secret(name, &*named_secret(pull, name).await?, reference);
            if !logins.queue.is_empty() {
                return Ok(logins);
            }
            if !is_other_repository || configured.is_some() {
                return Ok(logins.with_anonymous());
            }
        }
        logins.incomplete = options.secrets.defaults_are_pending();
        for (name, secret) in options.secrets.defaults() {
            logins.add_secret(&name, &secret, reference);
        }

        let config = options.docker_config.clone();
        let (keyring, errors) = blocking(move || Ok(config.load())).await?;
        for error in errors {
            tracing::warn!(%error, "pulling without a docker config");
            logins.lookup_failed = true;
            logins.notes.push(error.to_string());
        }
        logins.queue.extend(
            keyring.helper(&reference.registry, &reference.repository).map(Candidate::Helper),
        );
        logins.add_keyring("the docker config", &keyring, reference);

        let providers = options
            .providers
            .iter()
            .filter(|provider| provider.covers(&reference.registry, &reference.repository));
        logins.queue.extend(providers.cloned().map(Candidate::Provider));
        Ok(logins.with_anonymous())
    }

    pub(crate) fn might_have_any(&self) -> bool {
        self.incomplete
            || self.queue.iter().any(|candidate| {
                !matches!(candidate, Candidate::Ready(NamedLogin { credential: None, .. }))
            })
    }

    /// The next login to try. A further call means that the registry refused this one.
    pub(crate) async fn next(
        &mut self,
        options: &Options,
        reference: &Reference,
    ) -> Option<NamedLogin> {
        let (Reference { registry, repository, .. }, deadline) =
            (reference, options.silence_timeout);
        loop {
            let started = Instant::now();
            let (owner, asked) = match self.queue.pop_front()? {
                Candidate::Ready(mut named) => {
                    named.valid_until = named.valid_until.into_iter().chain(self.retry_at).min();
                    self.retry_within(RETRY_INTERVAL);
                    return Some(named);
                }
                Candidate::Helper(helper) => {
                    (helper.to_string(), ask_helper(&helper, deadline).await)
                }
                Candidate::Provider(provider) => {
                    let owner = provider.to_string();
                    let asked = provider.logins(registry, repository, deadline).await;
                    let usable =
                        asked.map(|(logins, until)| usable(&owner, &logins, Some(until)).0);
                    self.queue.push_front(Candidate::EndOfProvider(provider));
                    (owner, usable)
                }
                Candidate::EndOfProvider(provider) => {
                    provider.report_rejected_logins(registry, repository);
                    continue;
                }
            };
            match asked {
                Err(error) => {
                    tracing::warn!(%error, "pulling without a login");
                    self.lookup_failed = true;
                    self.notes.push(error.to_string());
                    // A program that hangs must not hold up every pull.
                    let was_slow = started.elapsed() > SLOW_FAILURE;
                    self.retry_within(if was_slow { RETRY_INTERVAL } else { Duration::ZERO });
                }
                // Some programs also answer with no login during an outage of their cloud.
                Ok(found) if found.is_empty() => {
                    self.notes.push(format!("{owner} has no login for {registry}"));
                    self.retry_within(RETRY_INTERVAL);
                }
                Ok(found) => found
                    .into_iter()
                    .rev()
                    .for_each(|login| self.queue.push_front(Candidate::Ready(login))),
            }
        }
    }

    fn retry_within(&mut self, delay: Duration) {
        self.retry_at = self.retry_at.into_iter().chain([Instant::now() + delay]).min();
    }

    fn add_secret(&mut self, name: &str, secret: &Secret, reference: &Reference) {
        let owner = format!("the Secret {name:?}");
        match secret.keyring() {
            Ok(Some(keyring)) => self.add_keyring(&owner, keyring, reference),
            Ok(None) => {}
            Err(problem) => self.notes.push(format!("{owner} cannot be used: {problem}")),
        }
    }

    fn add_keyring(&mut self, owner: &str, keyring: &Keyring, reference: &Reference) {
        let matches = keyring.logins(&reference.registry, &reference.repository);
        self.notes.extend(describe_unmatched(
            owner,
            keyring,
            &matches,
            &format!("{}/{}", reference.registry, reference.repository),
        ));
        let (logins, problems) = usable(owner, &matches, None);
        self.queue.extend(logins.into_iter().map(Candidate::Ready));
        self.notes.extend(problems);
    }

    fn with_anonymous(mut self) -> Self {
        self.queue.push_back(Candidate::Ready(NamedLogin::anonymous()));
        self
    }
}

/// The hash changes whenever the stored credentials do.
impl Hash for Logins {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for candidate in &self.queue {
            match candidate {
                Candidate::Ready(named) => named.credential.as_ref().map(secrets).hash(state),
                Candidate::Helper(helper) => helper.hash(state),
                Candidate::Provider(_) | Candidate::EndOfProvider(_) => {}
            }
        }
    }
}

async fn ask_helper(
    helper: &Helper,
    deadline: Duration,
) -> Result<Vec<NamedLogin>, larder_credentials::Error> {
    let valid_until = Some(Instant::now() + HELPER_VALIDITY);
    let login = |credential| NamedLogin {
        name: helper.to_string(),
        credential: Some(credential),
        valid_until,
    };
    Ok(helper.get(deadline).await?.map(login).into_iter().collect())
}

/// Returns the logins that can be used, and what is wrong with the others.
fn usable(
    owner: &str,
    logins: &[Login],
    valid_until: Option<Instant>,
) -> (Vec<NamedLogin>, Vec<String>) {
    let (mut usable, mut problems) = (Vec::new(), Vec::new());
    for login in logins {
        let name = format!("`{}` of {owner}", printable(login.key(), 100));
        match login.credential() {
            Ok(credential) => {
                usable.push(NamedLogin { name, credential: Some(credential.clone()), valid_until })
            }
            Err(problem) => problems.push(format!("{name} cannot be used: {problem}")),
        }
    }
    (usable, problems)
}

/// The secret parts of a credential, with the password or token first.
pub(crate) fn secrets(credential: &Credential) -> Vec<&str> {
    match credential {
        Credential::Password { username, password } => {
            vec![password.expose_secret(), username.expose_secret()]
        }
        Credential::IdentityToken(token) | Credential::RegistryToken(token) => {
            vec![token.expose_secret()]
        }
        _ => Vec::new(),
    }
}

/// A credential helper does not say how long its answer is valid.
const HELPER_VALIDITY: Duration = Duration::from_secs(300);
/// How long a refused login, or a program that had no login, is skipped.
const RETRY_INTERVAL: Duration = Duration::from_secs(300);
const SLOW_FAILURE: Duration = Duration::from_secs(2);
