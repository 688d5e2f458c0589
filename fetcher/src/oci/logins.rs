//! The credentials that a pull may try, and how to explain their failure.

use larder_credentials::{Credential, DockerConfig};

use super::Reference;
use crate::{Error, blocking, error::printable};

pub(super) struct Logins {
    /// Each with a name that is safe to show.
    pub(super) candidates: Vec<(String, Credential)>,
    /// Why there are not more.
    pub(super) remarks: Vec<String>,
}

impl Logins {
    pub(super) async fn find(config: &DockerConfig, reference: &Reference) -> Result<Self, Error> {
        let config = config.clone();
        let (keyring, errors) = blocking(move || Ok(config.load())).await?;
        let mut logins = Self {
            candidates: Vec::new(),
            remarks: errors.iter().map(ToString::to_string).collect(),
        };
        for remark in &logins.remarks {
            tracing::warn!("pulling without a docker config: {remark}");
        }
        let matches = keyring.logins(&reference.registry, &reference.repository);
        for login in &matches {
            let name = format!("the docker config's `{}`", printable(login.key(), 100));
            match login.credential() {
                Ok(credential) => logins.candidates.push((name, credential.clone())),
                Err(problem) => logins.remarks.push(format!("{name} cannot be used: {problem}")),
            }
        }
        if matches.is_empty() {
            let keys = printable(&keyring.keys().collect::<Vec<_>>().join(", "), 400);
            let present = if keys.is_empty() { keys } else { format!(" (it has {keys})") };
            logins.remarks.push(format!(
                "the docker config has no login for {}{present}",
                reference.registry
            ));
        }
        Ok(logins)
    }

    pub(super) fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.candidates.iter().map(|(_, credential)| credential)
    }
}
