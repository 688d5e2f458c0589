//! Requests to one repository, with whatever authentication it turns out to want.

use larder_cache::Digest;
use larder_credentials::Credential;
use reqwest::header::{HeaderMap, WWW_AUTHENTICATE};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use tokio::time::Instant;
use url::Url;

use super::{
    Reference,
    challenge::{self, Challenge},
    grants::{Grant, Grants, Way, secrets},
    logins::Logins,
    token,
};
use crate::{
    Code, Error,
    fetcher::Shared,
    net::{Call, Reply, basic},
};

pub(super) struct Session<'a> {
    shared: &'a Shared,
    repository: &'a str,
    /// Ends in `/v2/<repository>/`.
    base: Url,
    logins: Logins,
    grant_key: Digest,
    /// Used until it is refused, however short its stated life.
    grant: Option<Grant>,
}

impl<'a> Session<'a> {
    pub(super) async fn open(shared: &'a Shared, reference: &'a Reference) -> Result<Self, Error> {
        let at = |scheme| {
            Url::parse(&format!("{scheme}://{}/v2/{}/", reference.endpoint(), reference.repository))
        };
        let plain = at("http")
            .ok()
            .filter(|url| shared.transport.settings(url).is_some_and(|entry| entry.plain_http));
        let base = plain.map_or_else(|| at("https"), Ok).map_err(unaddressable)?;
        let logins = Logins::find(&shared.options.docker_config, reference).await?;
        let grant_key = Grants::key(&base, logins.credentials());
        Ok(Self { shared, repository: &reference.repository, base, logins, grant_key, grant: None })
    }

    /// One attempt at a path below the repository. A failing status is an error.
    pub(super) async fn get(&mut self, path: &str, headers: HeaderMap) -> Result<Reply, Error> {
        let url = self.base.join(path).map_err(unaddressable)?;
        if self.grant.is_none() {
            self.grant = self.remembered_grant().await?;
        }
        let mut reply = self.send(&url, &headers, self.grant.as_ref()).await?;
        // Some registries answer a stranger with 403 or 404, and challenge only at `/v2/`.
        let hidden =
            self.grant.is_none() && !self.logins.candidates.is_empty() && reply.status() == 404;
        if !reply.elsewhere && (is_refusal(&reply) || hidden) {
            self.keep(None);
            reply = self.log_in(reply, &url, &headers).await?;
        }
        match reply.failure() {
            Some(failure) => Err(self.elaborate(failure, &mut reply, self.grant.as_ref()).await),
            None => Ok(reply),
        }
    }

    async fn remembered_grant(&self) -> Result<Option<Grant>, Error> {
        match self.shared.grants.get(&self.grant_key) {
            Some(grant) if grant.expires.is_some_and(|at| at <= Instant::now()) => {
                // Dropped first, so that after a failure the registry is asked where its service is now.
                self.shared.grants.set(self.grant_key, None);
                let renewed = unless_denied(self.obtain(grant.way).await)?.ok().flatten();
                self.shared.grants.set(self.grant_key, renewed.clone());
                Ok(renewed)
            }
            other => Ok(other),
        }
    }

    /// Tries each credential in turn, and then none.
    async fn log_in(
        &mut self,
        mut refusal: Reply,
        url: &Url,
        headers: &HeaderMap,
    ) -> Result<Reply, Error> {
        let mut challenges = challenges(&refusal);
        if challenges.is_empty() {
            let root = self.base.join("/v2/").map_err(unaddressable)?;
            let ping = self.shared.transport.send(Call::get(root)).await?;
            challenges = if ping.elsewhere { Vec::new() } else { self::challenges(&ping) };
        }
        if challenges.is_empty() && refusal.status() == 404 {
            return Ok(refusal);
        }
        let first = refusal.failure().unwrap_or_else(|| Error::new(Code::AccessDenied, "refused"));
        let mut story = vec![self.elaborate(first, &mut refusal, None).await.to_string()];

        let named = self
            .logins
            .candidates
            .iter()
            .map(|(name, credential)| (name.clone(), Some(credential.clone())));
        for (name, credential) in named.chain([("no login".to_owned(), None)]).collect::<Vec<_>>() {
            for challenge in &challenges {
                let way = Way {
                    challenger: refusal.sender.clone(),
                    challenge: challenge.clone(),
                    credential: credential.clone(),
                };
                let denial = match unless_denied(self.obtain(way).await)? {
                    Ok(None) => continue,
                    Ok(Some(grant)) => {
                        let mut reply = self.send(url, headers, Some(&grant)).await?;
                        match reply.failure().filter(|_| is_refusal(&reply) && !reply.elsewhere) {
                            Some(failure) => {
                                self.elaborate(failure, &mut reply, Some(&grant)).await
                            }
                            None if reply.status() == 404 && story.len() > 1 => {
                                // To a stranger, a private repository may look like none.
                                let failure = Error::new(
                                    Code::NotFound,
                                    format!("{} answered 404 with {name}", reply.host()),
                                );
                                return Err(failure.noting(story[1..].join("; ")));
                            }
                            None => {
                                self.keep(Some(grant));
                                return Ok(reply);
                            }
                        }
                    }
                    Err(denial) => denial,
                };
                story.push(format!("with {name}: {denial}"));
            }
        }
        story.extend(self.logins.remarks.iter().cloned());
        Err(Error::new(Code::AccessDenied, story.join("; "))
            .noting("check the repository's name and the login"))
    }

    /// `None` where the credential does not suit the challenge.
    async fn obtain(&self, way: Way) -> Result<Option<Grant>, Error> {
        let (authorization, expires) = match (&way.challenge, &way.credential) {
            (Challenge::Basic, Some(Credential::Password { username, password })) => {
                (basic(username.expose_secret(), password.expose_secret()), None)
            }
            (Challenge::Basic, _) => return Ok(None),
            (Challenge::Bearer(_), Some(Credential::RegistryToken(token))) => {
                (token::bearer(token.expose_secret()), None)
            }
            (Challenge::Bearer(service), credential) => {
                let transport = &self.shared.transport;
                let token = token::request(
                    transport,
                    &way.challenger,
                    service,
                    self.repository,
                    credential.as_ref(),
                )
                .await?;
                (token.authorization, Some(Instant::now() + token.lifetime))
            }
        };
        Ok(Some(Grant { authorization, expires, way }))
    }

    /// A registry may redirect to another that wants a token of its own. That one gets no login.
    async fn send(
        &self,
        url: &Url,
        headers: &HeaderMap,
        grant: Option<&Grant>,
    ) -> Result<Reply, Error> {
        let call = |url: &Url, authorization: Option<SecretString>, referrer| Call {
            headers: headers.clone(),
            authorization,
            referrer,
            ..Call::get(url.clone())
        };
        let reply = self
            .shared
            .transport
            .send(call(url, grant.map(|grant| grant.authorization.clone()), None))
            .await?;
        if reply.elsewhere
            && reply.status() == 401
            && let Some(challenge @ Challenge::Bearer(_)) = challenges(&reply).into_iter().next()
        {
            let grant = self
                .obtain(Way { challenger: reply.sender.clone(), challenge, credential: None })
                .await?;
            let retry = call(
                &reply.sender.url,
                grant.map(|grant| grant.authorization),
                Some(reply.sender.clone()),
            );
            let mut reply = self.shared.transport.send(retry).await?;
            reply.elsewhere = true;
            return Ok(reply);
        }
        Ok(reply)
    }

    fn keep(&mut self, grant: Option<Grant>) {
        self.shared.grants.set(self.grant_key, grant.clone());
        self.grant = grant;
    }

    /// Adds the registry's own explanation, unless it repeats a secret.
    async fn elaborate(&self, failure: Error, reply: &mut Reply, grant: Option<&Grant>) -> Error {
        let body = reply.drain().await;
        if reply.status() == 400 && body.windows(5).any(|word| word == b"HTTPS") {
            return failure.noting("it speaks TLS, so do not set plainHttp");
        }
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let sent = grant.and_then(|grant| grant.authorization.expose_secret().split(' ').nth(1));
        let passwords =
            self.logins.credentials().filter_map(|credential| secrets(credential).first().copied());
        let secrets: Vec<&str> =
            passwords.chain(sent).filter(|secret| !secret.is_empty()).collect();
        match json["errors"][0]["message"].as_str() {
            Some(message)
                if !reply.elsewhere && !secrets.iter().any(|secret| message.contains(secret)) =>
            {
                failure.quoting(message)
            }
            _ => failure,
        }
    }
}

fn is_refusal(reply: &Reply) -> bool {
    matches!(reply.status().as_u16(), 401 | 403)
}

fn challenges(reply: &Reply) -> Vec<Challenge> {
    let headers = reply.headers().get_all(WWW_AUTHENTICATE);
    challenge::parse(headers.iter().filter_map(|value| str::from_utf8(value.as_bytes()).ok()))
}

/// Sets a denial, after which another login may work, apart from errors that end the attempt.
fn unless_denied<T>(result: Result<T, Error>) -> Result<Result<T, Error>, Error> {
    match result {
        Err(error) if error.code() != Code::AccessDenied => Err(error),
        other => Ok(other),
    }
}

fn unaddressable(error: url::ParseError) -> Error {
    Error::new(Code::InvalidRequest, format!("the reference makes no URL: {error}"))
}
