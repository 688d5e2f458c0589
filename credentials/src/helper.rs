use std::{fmt, time::Duration};

use serde::Deserialize;
use tokio::process::Command;

use crate::{Credential, Error, program};

/// A `docker-credential-*` program that a local docker config names for a registry.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Helper {
    pub(crate) name: String,
    /// The registry, spelt as it was when logging in.
    pub(crate) server: String,
}

impl Helper {
    /// Runs it. `None` if it has no login for the registry.
    pub async fn get(&self, deadline: Duration) -> Result<Option<Credential>, Error> {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(rename = "Username", alias = "username", default)]
            username: String,
            #[serde(rename = "Secret", alias = "secret")]
            secret: String,
        }
        let ask = async {
            if self.name.contains('/') {
                return Err("is not run, as its name holds a path".to_owned());
            }
            let mut command = Command::new(format!("docker-credential-{}", self.name));
            let output = program::run(command.arg("get"), &self.server, deadline).await?;
            if output.stdout.trim_ascii().starts_with(b"credentials not found") {
                return Ok(None);
            }
            let Reply { username, secret } = output.json()?;
            Ok(match username.as_str() {
                _ if secret.is_empty() => None,
                "<token>" => Some(Credential::IdentityToken(secret.into())),
                _ => Some(Credential::Password {
                    username: username.into(),
                    password: secret.into(),
                }),
            })
        };
        ask.await.map_err(|problem| Error::Program { what: self.to_string(), problem })
    }
}

impl fmt::Display for Helper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the helper docker-credential-{}", self.name.escape_debug())
    }
}
