//! Requests to one repository, with whatever authentication it turns out to want.

use std::time::Duration;

use larder_credentials::Credential;
use reqwest::header::{HeaderMap, WWW_AUTHENTICATE};
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use url::Url;

use super::{
    challenge::{self, Challenge},
    grants::{Grant, GrantKey, Way},
    logins::{Logins, Named, secrets},
    mirrors::Endpoint,
    token,
};
use crate::{
    Code, Error,
    error::Recourse,
    net::{Call, Reply, basic},
    pull::Pull,
};

pub(crate) struct Session<'a> {
    pub(super) pull: &'a Pull<'a>,
    pub(super) endpoint: Endpoint,
    pub(super) base: Url,
    logins: Logins,
    grant_key: GrantKey,
    /// Used until it is refused, however short its stated life.
    grant: Option<Grant>,
    out_of_logins: bool,
    /// Once it has shown a manifest, a 404 for another one hides nothing.
    pub(super) sees_repository: bool,
    /// HEAD has confirmed a manifest, so a 404 for another HEAD is believed.
    pub(super) head_works: bool,
}

impl<'a> Session<'a> {
    pub(super) async fn open(pull: &'a Pull<'a>, endpoint: Endpoint) -> Result<Self, Error> {
        let (shared, secret) = (pull.shared, pull.request.secret.as_deref());
        let base = endpoint.base(&shared.options).map_err(unaddressable)?;
        let configured =
            shared.options.registry(&base).and_then(|(_, entry)| entry.pull_secret.as_deref());
        let logins = Logins::find(pull, &endpoint, configured).await?;
        let trust = shared.transport.trusts.of(&base).await?;
        let grant_key = shared.grants.key(&base, secret, (&logins, &trust.material));
        Ok(Self {
            pull,
            endpoint,
            base,
            logins,
            grant_key,
            grant: None,
            out_of_logins: false,
            sees_repository: false,
            head_works: false,
        })
    }

    /// One attempt at a path below the repository. A failing status is an error.
    pub(super) async fn get(&mut self, path: &str, headers: HeaderMap) -> Result<Reply, Error> {
        let call = self.call(path, headers)?;
        match self.authenticated(&call).await {
            // Only now is it clear that the pull needs a Secret, and so has to wait for it.
            Err(error) if self.logins.incomplete && self.out_of_logins => {
                self.pull
                    .shared
                    .options
                    .secrets
                    .await_defaults()
                    .await
                    .map_err(|pending| Error::from(pending).noting(error))?;
                *self = Self::open(self.pull, self.endpoint.clone()).await?;
                self.authenticated(&call).await
            }
            other => other,
        }
    }

    /// The same with HEAD. It waits for no Secret, since a GET follows if it fails.
    pub(super) async fn head(&mut self, path: &str, headers: HeaderMap) -> Result<Reply, Error> {
        let call = Call { is_head: true, ..self.call(path, headers)? };
        let result = self.authenticated(&call).await;
        self.out_of_logins = false;
        result
    }

    fn call(&self, path: &str, headers: HeaderMap) -> Result<Call, Error> {
        let mut url = self.base.join(path).map_err(unaddressable)?;
        if let Some(origin) = &self.endpoint.origin {
            // As containerd does, for mirrors that stand in for several registries.
            url.query_pairs_mut().append_pair("ns", origin);
        }
        Ok(Call { headers, ..Call::get(url) })
    }

    async fn authenticated(&mut self, call: &Call) -> Result<Reply, Error> {
        if self.grant.is_none() {
            self.grant = self.remembered_grant().await?;
        }
        let mut reply = self.send(call, self.grant.as_ref()).await?;
        if self.may_be_expired_token(call, &reply) {
            self.keep(None);
            reply.drain().await;
            reply = self.send(call, None).await?;
        }
        // Some registries answer a stranger with 403 or 404, and challenge only at `/v2/`.
        let is_stranger =
            self.grant.as_ref().is_none_or(|grant| grant.way.login.credential.is_none());
        let may_hide = !self.sees_repository || call.url.path().contains("/blobs/");
        let hidden =
            is_stranger && may_hide && self.logins.might_have_any() && reply.status() == 404;
        let mut sent = self.grant.clone();
        if !reply.elsewhere && (is_refusal(&reply) || hidden) {
            self.keep(None);
            reply = self.log_in(reply, call).await?;
            sent = self.grant.clone().or(sent);
        }
        match reply.failure() {
            Some(failure) => Err(elaborate(failure, &mut reply, sent.as_ref()).await),
            None => Ok(reply),
        }
    }

    /// Public ECR answers an expired token with 400. Others do so for a referrers API that they lack.
    fn may_be_expired_token(&self, call: &Call, reply: &Reply) -> bool {
        let is_token = |grant: &Grant| matches!(grant.way.challenge, Challenge::Bearer(_));
        let is_for_referrers = call.url.path().rsplit('/').nth(1) == Some("referrers");
        reply.status() == 400
            && !reply.elsewhere
            && self.grant.as_ref().is_some_and(is_token)
            && !(is_for_referrers && self.sees_repository)
    }

    async fn remembered_grant(&self) -> Result<Option<Grant>, Error> {
        match self.pull.shared.grants.get(&self.grant_key) {
            Some(grant) if grant.expires.is_some_and(|at| at <= Instant::now()) => {
                // Dropped first, so that after a failure the registry is asked where its service is now.
                self.pull.shared.grants.set(&self.grant_key, None);
                let renewed = unless_denied(self.obtain(grant.way).await)?.ok().flatten();
                self.pull.shared.grants.set(&self.grant_key, renewed.clone());
                Ok(renewed)
            }
            other => Ok(other),
        }
    }

    /// Tries each login in turn.
    async fn log_in(&mut self, mut refusal: Reply, call: &Call) -> Result<Reply, Error> {
        let mut challenges = challenges(&refusal);
        let asks_root = challenges.is_empty();
        if asks_root {
            let root = self.base.join("/v2/").map_err(unaddressable)?;
            let ping = self.pull.shared.transport.send(Call::get(root)).await?;
            challenges = if ping.elsewhere { Vec::new() } else { self::challenges(&ping) };
        }
        if challenges.is_empty() {
            return Ok(refusal);
        }
        for challenge in &mut challenges {
            if let Challenge::Bearer(service) = challenge {
                service.add_pull_scope(&self.endpoint.reference.repository, asks_root);
            }
        }
        refusal.drain().await;
        let mut verdict = Error::new(
            Code::AccessDenied,
            format!("{} answered {}", refusal.host(), refusal.status()),
        );

        let (mut logins, mut offered_a_login) = (self.logins.clone(), false);
        while let Some(login) =
            logins.next(&self.pull.shared.options, &self.endpoint.reference).await
        {
            offered_a_login |= login.credential.is_some();
            for challenge in &challenges {
                let way = Way {
                    challenger: refusal.sender.clone(),
                    challenge: challenge.clone(),
                    login: login.clone(),
                };
                let denial = match unless_denied(self.obtain(way).await)? {
                    Ok(None) => continue,
                    Ok(Some(grant)) => {
                        let mut reply = self.send(call, Some(&grant)).await?;
                        // To a stranger, a private repository may look like none.
                        let unconvincing = is_refusal(&reply)
                            || (reply.status() == 404 && login.credential.is_none());
                        match reply.failure().filter(|_| unconvincing && !reply.elsewhere) {
                            Some(failure) => elaborate(failure, &mut reply, Some(&grant)).await,
                            None => {
                                self.keep(Some(grant));
                                return Ok(reply);
                            }
                        }
                    }
                    Err(denial) => denial,
                };
                let code = denial.code();
                verdict = Error::new(
                    code,
                    verdict.noting(format_args!("with {}: {denial}", login.name)).to_string(),
                );
            }
        }
        self.out_of_logins = true;
        let mut verdict = logins.remarks.iter().fold(verdict, Error::noting);
        if logins.lookup_failed && !offered_a_login {
            // The registry has refused nothing of ours. The outage is the cloud's.
            verdict.recourse = Recourse::Stale;
        }
        Err(verdict)
    }

    /// `None` where the login does not suit the challenge.
    async fn obtain(&self, way: Way) -> Result<Option<Grant>, Error> {
        let (authorization, expires) = match (&way.challenge, &way.login.credential) {
            (Challenge::Basic, Some(Credential::Password { username, password })) => {
                (basic(username.expose_secret(), password.expose_secret()), None)
            }
            (Challenge::Basic, _) => return Ok(None),
            (Challenge::Bearer(_), Some(Credential::RegistryToken(token))) => {
                (token::bearer(token.expose_secret()), None)
            }
            (Challenge::Bearer(service), credential) => {
                let transport = &self.pull.shared.transport;
                let token =
                    token::request(transport, &way.challenger, service, credential.as_ref())
                        .await?;
                self.pull.patience.advance();
                (token.authorization, Some(Instant::now() + token.lifetime))
            }
        };
        Ok(Some(Grant { authorization, expires, way }))
    }

    /// A registry may redirect to another that wants a token of its own. That one gets no login.
    async fn send(&self, call: &Call, grant: Option<&Grant>) -> Result<Reply, Error> {
        let reply = self.send_once(call.clone(), grant).await?;
        if reply.elsewhere
            && reply.status() == 401
            && let Some(Challenge::Bearer(mut service)) = challenges(&reply).into_iter().next()
        {
            // The repository may have another name there, so a scope that it gives is left as it is.
            if service.scopes().next().is_none() {
                service.add_pull_scope(&self.endpoint.reference.repository, true);
            }
            let (challenger, challenge) = (reply.sender, Challenge::Bearer(service));
            let (url, referrer) = (challenger.url.clone(), Some(challenger.clone()));
            let grant = self.obtain(Way { challenger, challenge, login: Named::nobody() }).await?;
            let mut reply =
                self.send_once(Call { url, referrer, ..call.clone() }, grant.as_ref()).await?;
            reply.elsewhere = true;
            return Ok(reply);
        }
        Ok(reply)
    }

    async fn send_once(&self, mut call: Call, grant: Option<&Grant>) -> Result<Reply, Error> {
        call.authorization = grant.map(|grant| grant.authorization.clone());
        let limit = if call.is_head { HEAD_TIMEOUT } else { Duration::MAX };
        let reply = timeout(limit, self.pull.shared.transport.send(call)).await;
        reply.map_err(|_| Error::temporary("the registry does not answer HEAD"))?
    }

    fn keep(&mut self, grant: Option<Grant>) {
        self.pull.shared.grants.set(&self.grant_key, grant.clone());
        self.grant = grant;
    }
}

/// Adds the registry's own explanation, unless it repeats a secret.
async fn elaborate(failure: Error, reply: &mut Reply, grant: Option<&Grant>) -> Error {
    let body = reply.drain().await;
    if reply.status() == 400 && body.windows(5).any(|word| word == b"HTTPS") {
        return failure.noting("it speaks TLS, so do not set plainHttp");
    }
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let repeats = |message: &str, grant: &Grant| {
        let password = grant
            .way
            .login
            .credential
            .as_ref()
            .and_then(|credential| secrets(credential).first().copied());
        let sent = grant.authorization.expose_secret().split(' ').nth(1);
        password
            .into_iter()
            .chain(sent)
            .any(|secret| !secret.is_empty() && message.contains(secret))
    };
    match json["errors"][0]["message"].as_str() {
        Some(message)
            if !reply.elsewhere && !grant.is_some_and(|grant| repeats(message, grant)) =>
        {
            failure.quoting(message)
        }
        _ => failure,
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

/// Leaves time for a GET before a caller is given the stale copy.
const HEAD_TIMEOUT: Duration = Duration::from_secs(2);
