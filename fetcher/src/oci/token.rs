//! Asks a token service for a bearer token.

use std::time::Duration;

use larder_credentials::Credential;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::form_urlencoded::Serializer;

use super::challenge::TokenService;
use crate::{
    Code, Error,
    net::{Call, Referrer, Transport, basic},
};

pub(super) struct Token {
    pub(super) authorization: SecretString,
    pub(super) lifetime: Duration,
}

/// `challenger` is the registry that named the service.
pub(super) async fn request(
    transport: &Transport,
    challenger: &Referrer,
    service: &TokenService,
    repository: &str,
    credential: Option<&Credential>,
) -> Result<Token, Error> {
    let ask = async {
        let call = call(challenger, service, repository, credential)?;
        let mut reply = transport.send(call).await?;
        if let Some(failure) = reply.failure() {
            // OAuth2 refuses with 400, and some services hide a refusal as 404.
            let refused = matches!(reply.status().as_u16(), 400 | 404);
            return Err(if refused {
                Error::new(Code::AccessDenied, failure.to_string())
            } else {
                failure
            });
        }
        parse(&reply.document(MAX_REPLY).await?).ok_or_else(|| {
            Error::new(Code::Unavailable, format!("{} answered without a token", reply.host()))
        })
    };
    ask.await.map_err(|error: Error| error.during("getting a token"))
}

fn call(
    challenger: &Referrer,
    service: &TokenService,
    repository: &str,
    credential: Option<&Credential>,
) -> Result<Call, Error> {
    let realm = challenger.url.join(&service.realm);
    let realm = realm.map_err(|_| {
        Error::new(Code::Unavailable, "the registry names a realm that is not a URL")
    })?;
    let mut call = Call { referrer: Some(challenger.clone()), ..Call::get(realm) };

    // The registry knows best what it will want to see.
    let ours = format!("repository:{repository}:pull");
    let mut scopes: Vec<&str> =
        service.scope.iter().flat_map(|scope| scope.split_whitespace()).collect();
    if scopes.is_empty() {
        scopes.push(&ours);
    }
    let named = service.service.as_deref().map(|name| ("service", name));

    if let Some(Credential::IdentityToken(token)) = credential {
        let mut form = Serializer::new(String::new());
        form.extend_pairs(named).extend_pairs([
            ("grant_type", "refresh_token"),
            ("client_id", "larder"),
            ("scope", &scopes.join(" ")),
            ("refresh_token", token.expose_secret()),
        ]);
        call.form = Some(form.finish().into());
        return Ok(call);
    }
    call.url
        .query_pairs_mut()
        .extend_pairs(named)
        .extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
    if let Some(Credential::Password { username, password }) = credential {
        call.authorization = Some(basic(username.expose_secret(), password.expose_secret()));
    }
    Ok(call)
}

fn parse(body: &[u8]) -> Option<Token> {
    let reply: Value = serde_json::from_slice(body).ok()?;
    let field = |name: &str| reply[name].as_str().map(str::trim).filter(|token| !token.is_empty());
    let token = field("access_token").or_else(|| field("token"))?;
    let seconds =
        reply["expires_in"].as_f64().or_else(|| reply["expires_in"].as_str()?.parse().ok());
    let seconds =
        seconds.filter(|seconds| *seconds > 0.0).unwrap_or(DEFAULT_LIFETIME).min(MAX_LIFETIME);
    // A little early, so that it does not expire on its way.
    Some(Token { authorization: bearer(token), lifetime: Duration::from_secs_f64(seconds * 0.9) })
}

pub(super) fn bearer(token: &str) -> SecretString {
    format!("Bearer {token}").into()
}

const MAX_REPLY: usize = 256 << 10;
/// In seconds, from the token specification.
const DEFAULT_LIFETIME: f64 = 60.0;
const MAX_LIFETIME: f64 = 86_400.0;
