//! Sends requests to one repository, and logs in when the registry asks for that.

use std::time::Duration;

use larder_credentials::Credential;
use reqwest::{
    Method,
    header::{HeaderMap, WWW_AUTHENTICATE},
};
use secrecy::ExposeSecret;
use serde_json::Value;
use tokio::time::{Instant, timeout};
use url::Url;

use super::{
    auth::{
        challenge::{self, Challenge},
        logins::{Logins, NamedLogin, secrets},
        token,
        token_cache::{Auth, AuthKey, AuthMethod},
    },
    mirrors::Endpoint,
};
use crate::{
    error::{Code, Error, RetryHint},
    net::{HttpCall, HttpReply, basic_auth},
    sources::SourcePull,
};

/// What a session's token must allow.
#[derive(Clone, Copy, Hash)]
pub(super) enum Access {
    Pull,
    Push,
}

pub(crate) struct RegistrySession<'a> {
    pub(super) pull: &'a SourcePull<'a>,
    pub(super) endpoint: Endpoint,
    pub(super) base: Url,
    access: Access,
    logins: Logins,
    auth_key: AuthKey,
    /// Used until the registry refuses it, even past its stated lifetime.
    auth: Option<Auth>,
    out_of_logins: bool,
    /// Whether the registry has served a manifest. After that, a 404 for another manifest does not
    /// mean that a login is needed.
    pub(super) sees_repository: bool,
    /// HEAD has confirmed a manifest, so a 404 for another HEAD is believed.
    pub(super) head_works: bool,
}

impl<'a> RegistrySession<'a> {
    pub(super) async fn open(
        pull: &'a SourcePull<'a>,
        endpoint: Endpoint,
        access: Access,
    ) -> Result<Self, Error> {
        let (context, secret) = (pull.context, pull.request.secret.as_deref());
        let base = endpoint.base(&context.options).map_err(invalid_url)?;
        let configured =
            context.options.registry(&base).and_then(|(_, entry)| entry.pull_secret.as_deref());
        let logins = Logins::find(pull, &endpoint, configured).await?;
        let trust = context.transport.registry_tls.of(&base).await?;
        let auth_key =
            pull.state.oci.token_cache.key(&base, secret, (&logins, &trust.material, access));
        Ok(Self {
            pull,
            endpoint,
            base,
            access,
            logins,
            auth_key,
            auth: None,
            out_of_logins: false,
            sees_repository: false,
            head_works: false,
        })
    }

    /// Makes one GET of a path below the repository. A failing status is an error.
    pub(super) async fn get(&mut self, path: &str, headers: HeaderMap) -> Result<HttpReply, Error> {
        self.request(&self.call(path, headers)?).await
    }

    /// Makes one request to the registry. A failing status is an error.
    pub(super) async fn request(&mut self, call: &HttpCall) -> Result<HttpReply, Error> {
        match self.authenticated(call).await {
            // Only now is it clear that the pull needs a Secret, and so has to wait for it.
            Err(error) if self.logins.incomplete && self.out_of_logins => {
                self.pull
                    .context
                    .options
                    .secrets
                    .await_defaults()
                    .await
                    .map_err(|pending| Error::from(pending).with_note(error))?;
                *self = Self::open(self.pull, self.endpoint.clone(), self.access).await?;
                self.authenticated(call).await
            }
            other => other,
        }
    }

    /// Makes one HEAD. It does not wait for Secrets to sync, since a GET follows if it fails.
    pub(super) async fn head(
        &mut self,
        path: &str,
        headers: HeaderMap,
    ) -> Result<HttpReply, Error> {
        let call = HttpCall { method: Method::HEAD, ..self.call(path, headers)? };
        let result = self.authenticated(&call).await;
        self.out_of_logins = false;
        result
    }

    pub(super) fn call(&self, path: &str, headers: HeaderMap) -> Result<HttpCall, Error> {
        let mut url = self.base.join(path).map_err(invalid_url)?;
        if let Some(origin) = &self.endpoint.origin {
            // containerd sends this too, for mirrors that serve several registries.
            url.query_pairs_mut().append_pair("ns", origin);
        }
        Ok(HttpCall { headers, ..HttpCall::get(url) })
    }

    async fn authenticated(&mut self, call: &HttpCall) -> Result<HttpReply, Error> {
        if self.auth.is_none() {
            self.auth = self.cached_auth().await?;
        }
        let mut reply = self.send(call, self.auth.as_ref()).await?;
        if self.may_be_expired_token(call, &reply) {
            self.set_auth(None);
            reply.drain().await;
            reply = self.send(call, None).await?;
        }
        // Some registries answer an anonymous client with 403 or 404, and challenge only at `/v2/`.
        let is_anonymous =
            self.auth.as_ref().is_none_or(|auth| auth.method.login.credential.is_none());
        let may_hide = !self.sees_repository || call.url.path().contains("/blobs/");
        let hidden =
            is_anonymous && may_hide && self.logins.might_have_any() && reply.status() == 404;
        let mut sent = self.auth.clone();
        if !reply.left_origin && (is_refusal(&reply) || hidden) {
            self.set_auth(None);
            reply = self.log_in(reply, call).await?;
            sent = self.auth.clone().or(sent);
        }
        match reply.failure() {
            Some(failure) => Err(with_registry_message(failure, &mut reply, sent.as_ref()).await),
            None => Ok(reply),
        }
    }

    /// Public ECR answers an expired token with 400. Other registries answer 400 if they lack the
    /// referrers API.
    fn may_be_expired_token(&self, call: &HttpCall, reply: &HttpReply) -> bool {
        let is_token = |auth: &Auth| matches!(auth.method.challenge, Challenge::Bearer(_));
        let is_for_referrers = call.url.path().rsplit('/').nth(1) == Some("referrers");
        reply.status() == 400
            && !reply.left_origin
            && self.auth.as_ref().is_some_and(is_token)
            && !(is_for_referrers && self.sees_repository)
    }

    async fn cached_auth(&self) -> Result<Option<Auth>, Error> {
        match self.pull.state.oci.token_cache.get(&self.auth_key) {
            Some(auth) if auth.expires.is_some_and(|at| at <= Instant::now()) => {
                // Drop the token first, so that after a failure the registry is asked for its token
                // service again.
                self.pull.state.oci.token_cache.set(&self.auth_key, None);
                let renewed = unless_denied(self.obtain(auth.method).await)?.ok().flatten();
                self.pull.state.oci.token_cache.set(&self.auth_key, renewed.clone());
                Ok(renewed)
            }
            other => Ok(other),
        }
    }

    /// Repeats `call` with each login in turn, until the registry accepts one.
    async fn log_in(
        &mut self,
        mut refusal: HttpReply,
        call: &HttpCall,
    ) -> Result<HttpReply, Error> {
        let mut challenges = challenges(&refusal);
        let asks_root = challenges.is_empty();
        if asks_root {
            let root = self.base.join("/v2/").map_err(invalid_url)?;
            let ping = self.pull.context.transport.send(HttpCall::get(root)).await?;
            challenges = if ping.left_origin { Vec::new() } else { self::challenges(&ping) };
        }
        if challenges.is_empty() {
            return Ok(refusal);
        }
        for challenge in &mut challenges {
            if let Challenge::Bearer(service) = challenge {
                service.add_scope(&self.scope(), asks_root);
            }
        }
        refusal.drain().await;
        let mut error = Error::new(
            Code::AccessDenied,
            format!("{} answered {}", refusal.host(), refusal.status()),
        );

        let (mut logins, mut offered_a_login) = (self.logins.clone(), false);
        while let Some(login) =
            logins.next(&self.pull.context.options, &self.endpoint.reference).await
        {
            offered_a_login |= login.credential.is_some();
            for challenge in &challenges {
                let method = AuthMethod {
                    challenger: refusal.sender.clone(),
                    challenge: challenge.clone(),
                    login: login.clone(),
                };
                let denial = match unless_denied(self.obtain(method).await)? {
                    Ok(None) => continue,
                    Ok(Some(auth)) => {
                        let mut reply = self.send(call, Some(&auth)).await?;
                        // To an anonymous client, a private repository may look as if it did not
                        // exist.
                        let is_refused = is_refusal(&reply)
                            || (reply.status() == 404 && login.credential.is_none());
                        match reply.failure().filter(|_| is_refused && !reply.left_origin) {
                            Some(failure) => {
                                with_registry_message(failure, &mut reply, Some(&auth)).await
                            }
                            None => {
                                self.set_auth(Some(auth));
                                return Ok(reply);
                            }
                        }
                    }
                    Err(denial) => denial,
                };
                error = error
                    .with_note(format_args!("with {}: {denial}", login.name))
                    .with_code(denial.code());
            }
        }
        self.out_of_logins = true;
        let mut error = logins.notes.iter().fold(error, Error::with_note);
        if logins.lookup_failed && !offered_a_login {
            // The registry has refused no login. The credential helper or provider is what failed,
            // so treat this as an outage.
            error.retry_hint = RetryHint::ServeStale;
        }
        Err(error)
    }

    /// Answers a challenge with a login. `None` if the login does not suit the challenge.
    async fn obtain(&self, method: AuthMethod) -> Result<Option<Auth>, Error> {
        let (authorization, expires) = match (&method.challenge, &method.login.credential) {
            (Challenge::Basic, Some(Credential::Password { username, password })) => {
                (basic_auth(username.expose_secret(), password.expose_secret()), None)
            }
            (Challenge::Basic, _) => return Ok(None),
            (Challenge::Bearer(_), Some(Credential::RegistryToken(token))) => {
                (token::bearer(token.expose_secret()), None)
            }
            (Challenge::Bearer(service), credential) => {
                let transport = &self.pull.context.transport;
                let token =
                    token::request(transport, &method.challenger, service, credential.as_ref())
                        .await?;
                self.pull.stall_deadline.extend();
                (token.authorization, Some(Instant::now() + token.lifetime))
            }
        };
        Ok(Some(Auth { authorization, expires, method }))
    }

    /// Sends `call`. If a redirect leads to another registry that wants a token, this gets an
    /// anonymous one, since the login must not go there.
    async fn send(&self, call: &HttpCall, auth: Option<&Auth>) -> Result<HttpReply, Error> {
        let reply = self.send_once(call.clone(), auth).await?;
        if reply.left_origin
            && reply.status() == 401
            && let Some(Challenge::Bearer(mut service)) = challenges(&reply).into_iter().next()
        {
            // The repository may have another name there, so a scope that it gives is left as it is.
            if service.scopes().next().is_none() {
                service.add_scope(&self.scope(), true);
            }
            let (challenger, challenge) = (reply.sender, Challenge::Bearer(service));
            let (url, previous_hop) = (challenger.url.clone(), Some(challenger.clone()));
            let auth = self
                .obtain(AuthMethod { challenger, challenge, login: NamedLogin::anonymous() })
                .await?;
            let mut reply = self
                .send_once(HttpCall { url, previous_hop, ..call.clone() }, auth.as_ref())
                .await?;
            reply.left_origin = true;
            return Ok(reply);
        }
        Ok(reply)
    }

    async fn send_once(&self, mut call: HttpCall, auth: Option<&Auth>) -> Result<HttpReply, Error> {
        call.authorization = auth.map(|auth| auth.authorization.clone());
        let limit = if call.is_head() { HEAD_TIMEOUT } else { Duration::MAX };
        let reply = timeout(limit, self.pull.context.transport.send(call)).await;
        reply.map_err(|_| Error::temporary("the registry does not answer HEAD"))?
    }

    fn scope(&self) -> String {
        let actions = match self.access {
            Access::Pull => "pull",
            Access::Push => "pull,push",
        };
        format!("repository:{}:{actions}", self.endpoint.reference.repository)
    }

    fn set_auth(&mut self, auth: Option<Auth>) {
        self.pull.state.oci.token_cache.set(&self.auth_key, auth.clone());
        self.auth = auth;
    }
}

/// Adds the registry's own explanation, unless it repeats a secret.
async fn with_registry_message(
    failure: Error,
    reply: &mut HttpReply,
    auth: Option<&Auth>,
) -> Error {
    let body = reply.drain().await;
    if reply.status() == 400 && body.windows(5).any(|word| word == b"HTTPS") {
        return failure.with_note("it speaks TLS, so do not set plainHttp");
    }
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let repeats = |message: &str, auth: &Auth| {
        let password = auth
            .method
            .login
            .credential
            .as_ref()
            .and_then(|credential| secrets(credential).first().copied());
        let sent = auth.authorization.expose_secret().split(' ').nth(1);
        password
            .into_iter()
            .chain(sent)
            .any(|secret| !secret.is_empty() && message.contains(secret))
    };
    match json["errors"][0]["message"].as_str() {
        Some(message) if !reply.left_origin && !auth.is_some_and(|auth| repeats(message, auth)) => {
            failure.with_quote(message)
        }
        _ => failure,
    }
}

fn is_refusal(reply: &HttpReply) -> bool {
    matches!(reply.status().as_u16(), 401 | 403)
}

fn challenges(reply: &HttpReply) -> Vec<Challenge> {
    let headers = reply.headers().get_all(WWW_AUTHENTICATE);
    challenge::parse(headers.iter().filter_map(|value| str::from_utf8(value.as_bytes()).ok()))
}

/// Puts `AccessDenied` in the inner result, since another login may work. Other errors end the
/// attempt.
fn unless_denied<T>(result: Result<T, Error>) -> Result<Result<T, Error>, Error> {
    match result {
        Err(error) if error.code() != Code::AccessDenied => Err(error),
        other => Ok(other),
    }
}

fn invalid_url(error: url::ParseError) -> Error {
    Error::new(Code::InvalidRequest, format!("the reference makes no URL: {error}"))
}

/// Leaves time for a GET before a caller is given the stale copy.
const HEAD_TIMEOUT: Duration = Duration::from_secs(2);
