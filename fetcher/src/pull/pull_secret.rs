//! Finds the Secret that a request or a `pullSecret` setting names.

use std::sync::Arc;

use larder_credentials::{Keyring, Login, Secret};

use super::Pull;
use crate::{
    error::{Code, Error, printable},
    request::Request,
};

/// Returns the Secret with this name, and fails unless it holds a login.
pub(crate) async fn named_secret(pull: &Pull<'_>, name: &str) -> Result<Arc<Secret>, Error> {
    let secret = match pull.request {
        Request { secret: Some(own), secret_contents: Some(contents), .. } if own == name => {
            contents.clone()
        }
        _ if pull.context.options.untrusted_urls => Arc::default(),
        _ => pull.context.options.secrets.get(name).await?,
    };
    let problem = match secret.keyring() {
        Ok(Some(keyring)) if keyring.keys().next().is_some() => return Ok(secret),
        Ok(_) => "is empty: it has no login under .dockerconfigjson or .dockercfg".to_owned(),
        Err(problem) => format!("cannot be used: {problem}"),
    };
    Err(Error::new(
        Code::AccessDenied,
        format!("finding credentials: the Secret {name:?} {problem}"),
    ))
}

/// Describes the keys of `keyring` that did not match `wanted`, for an error message.
pub(crate) fn describe_unmatched(
    owner: &str,
    keyring: &Keyring,
    matches: &[Login],
    wanted: &str,
) -> Option<String> {
    let others = keyring.keys().filter(|key| matches.iter().all(|login| login.key() != *key));
    let others = printable(&others.collect::<Vec<_>>().join(", "), 400);
    match (matches.is_empty(), others.is_empty()) {
        (true, true) => Some(format!("{owner} has no login for {wanted}")),
        (true, false) => Some(format!("{owner} has no login for {wanted} (it has {others})")),
        (false, false) => Some(format!("the other keys of {owner} do not match ({others})")),
        (false, true) => None,
    }
}
