//! Gets a login from one of docker's credential helpers.

use std::{fmt, time::Duration};

use serde::Deserialize;
use tokio::process::Command;

use super::Credential;
use crate::{Error, program};

/// A `docker-credential-*` program that a local docker config names for a registry.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Helper {
    pub(super) name: String,
    /// The registry, in the spelling under which `docker login` stores it.
    pub(super) server: String,
}

impl Helper {
    /// Runs the helper. Returns `None` if the helper has no login for the registry.
    pub async fn get(&self, timeout: Duration) -> Result<Option<Credential>, Error> {
        #[derive(Deserialize)]
        struct Response {
            #[serde(rename = "Username", alias = "username", default)]
            username: String,
            #[serde(rename = "Secret", alias = "secret")]
            secret: String,
        }
        let run = async {
            if self.name.contains('/') {
                return Err("is not run, as its name holds a path".into());
            }
            let mut command = Command::new(format!("docker-credential-{}", self.name));
            let output = program::run(command.arg("get"), &self.server, timeout).await?;
            if output.stdout.trim_ascii().starts_with(b"credentials not found") {
                return Ok(None);
            }
            let Response { username, secret } = output.json()?;
            Ok(match username.as_str() {
                _ if secret.is_empty() => None,
                "<token>" => Some(Credential::IdentityToken(secret.into())),
                _ => Some(Credential::Password {
                    username: username.into(),
                    password: secret.into(),
                }),
            })
        };
        run.await.map_err(|problem| Error::program(self, problem))
    }
}

impl fmt::Display for Helper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the helper docker-credential-{}", self.name.escape_debug())
    }
}
