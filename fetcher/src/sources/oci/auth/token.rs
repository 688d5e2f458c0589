//! Asks a token service for a bearer token.

use std::time::Duration;

use larder_credentials::Credential;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use url::form_urlencoded::Serializer;

use super::challenge::TokenService;
use crate::{
    error::{Code, Error},
    net::{HttpCall, PreviousHop, Transport, basic_auth},
};

pub(crate) struct BearerToken {
    pub(crate) authorization: SecretString,
    pub(crate) lifetime: Duration,
}

/// `challenger` is the registry that named the service.
pub(crate) async fn request(
    transport: &Transport,
    challenger: &PreviousHop,
    service: &TokenService,
    credential: Option<&Credential>,
) -> Result<BearerToken, Error> {
    let ask = async {
        let mut reply = match credential {
            Some(Credential::IdentityToken(token)) => {
                let reply = transport.send(post(challenger, service, token)?).await?;
                // The service has no OAuth2 endpoint, so the token is sent as a password.
                if matches!(reply.status().as_u16(), 404 | 405) {
                    let login = basic_auth(IDENTITY_TOKEN_USER, token.expose_secret());
                    transport.send(get(challenger, service, Some(login))?).await?
                } else {
                    reply
                }
            }
            Some(Credential::Password { username, password }) => {
                let login = basic_auth(username.expose_secret(), password.expose_secret());
                transport.send(get(challenger, service, Some(login))?).await?
            }
            _ => transport.send(get(challenger, service, None)?).await?,
        };
        if let Some(failure) = reply.failure() {
            // OAuth2 refuses with 400, and some services hide a refusal as 404.
            let refused = matches!(reply.status().as_u16(), 400 | 404);
            return Err(if refused { failure.with_code(Code::AccessDenied) } else { failure });
        }
        parse(&reply.document(MAX_REPLY).await?).ok_or_else(|| {
            Error::new(Code::Unavailable, format!("{} answered without a token", reply.host()))
        })
    };
    ask.await.map_err(|error: Error| error.during("getting a token"))
}

fn get(
    challenger: &PreviousHop,
    service: &TokenService,
    authorization: Option<SecretString>,
) -> Result<HttpCall, Error> {
    let mut call = HttpCall { authorization, ..call(challenger, service)? };
    call.url
        .query_pairs_mut()
        .extend_pairs(service.service.iter().map(|name| ("service", name)))
        .extend_pairs(service.scopes().map(|scope| ("scope", scope)));
    Ok(call)
}

fn post(
    challenger: &PreviousHop,
    service: &TokenService,
    token: &SecretString,
) -> Result<HttpCall, Error> {
    let mut form = Serializer::new(String::new());
    form.extend_pairs(service.service.iter().map(|name| ("service", name))).extend_pairs([
        ("grant_type", "refresh_token"),
        ("client_id", "larder"),
        ("scope", &service.scopes().collect::<Vec<_>>().join(" ")),
        ("refresh_token", token.expose_secret()),
    ]);
    Ok(HttpCall { form: Some(form.finish().into()), ..call(challenger, service)? })
}

fn call(challenger: &PreviousHop, service: &TokenService) -> Result<HttpCall, Error> {
    let realm = challenger.url.join(&service.realm).map_err(|_| {
        Error::new(Code::Unavailable, "the registry names a realm that is not a URL")
    })?;
    Ok(HttpCall { previous_hop: Some(challenger.clone()), ..HttpCall::get(realm) })
}

fn parse(body: &[u8]) -> Option<BearerToken> {
    let reply: Value = serde_json::from_slice(body).ok()?;
    let field = |name: &str| reply[name].as_str().map(str::trim).filter(|token| !token.is_empty());
    let token = field("access_token").or_else(|| field("token"))?;
    let seconds =
        reply["expires_in"].as_f64().or_else(|| reply["expires_in"].as_str()?.parse().ok());
    let seconds =
        seconds.filter(|seconds| *seconds > 0.0).unwrap_or(DEFAULT_LIFETIME).min(MAX_LIFETIME);
    // Renew a little early, so that the token does not expire during a request.
    Some(BearerToken {
        authorization: bearer(token),
        lifetime: Duration::from_secs_f64(seconds * 0.9),
    })
}

pub(crate) fn bearer(token: &str) -> SecretString {
    format!("Bearer {token}").into()
}

/// The user name under which docker's credential helpers keep an identity token.
const IDENTITY_TOKEN_USER: &str = "<token>";
const MAX_REPLY: usize = 256 << 10;
/// In seconds, from the token specification.
const DEFAULT_LIFETIME: f64 = 60.0;
const MAX_LIFETIME: f64 = 86_400.0;
