//! The login that the gate asks for, which follows its Secret.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::http::{HeaderMap, header};
use larder_credentials::{LoginHash, Secrets};
use parking_lot::RwLock;

use super::refusal::Refusal;

pub(super) struct GateLogin {
    secret: String,
    secrets: Secrets,
    /// The logins that are accepted, or why there is none.
    accepted: RwLock<Result<Vec<LoginHash>, String>>,
}

impl GateLogin {
    pub(super) fn new(secret: String, secrets: Secrets) -> Self {
        secrets.keep_values(KEYS.map(|key| (secret.as_str(), key)));
        Self { secret, secrets, accepted: RwLock::new(Err("it has not been read yet".into())) }
    }

    pub(super) fn check(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        require_one_of(self.accepted.read().as_ref().map_err(|_| Refusal::NoLogin)?, headers)
    }

    pub(super) fn problem(&self) -> Option<String> {
        let problem = self.accepted.read().clone().err()?;
        Some(format!("the loginSecret {:?} cannot be used: {problem}", self.secret))
    }

    pub(super) async fn follow(self: Arc<Self>) -> Infallible {
        let mut last = None;
        loop {
            let now = self.read().await;
            // A change counts once two rounds agree, since the keys are not read all at once.
            if last.as_ref().is_none_or(|last| *last == now) && *self.accepted.read() != now {
                match &now {
                    Ok(_) => tracing::info!(secret = self.secret, "the gate has read its login"),
                    Err(error) => {
                        tracing::error!(secret = self.secret, error, "the gate has no login")
                    }
                }
                *self.accepted.write() = now.clone();
            }
            last = Some(now);
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn read(&self) -> Result<Vec<LoginHash>, String> {
        let value = async |key| {
            let value = self.secrets.value(&self.secret, key).await.map_err(|it| it.to_string())?;
            let is_blank = text_of(value.expose()).is_empty();
            if is_blank { Err(format!("its {key} is empty")) } else { Ok(value) }
        };
        let [username, password, previous] = KEYS;
        let (username, password) = (value(username).await?, value(password).await?);
        let passwords = [password].into_iter().chain(value(previous).await.ok());
        Ok(passwords
            .map(|it| LoginHash::new(text_of(username.expose()), text_of(it.expose())))
            .collect())
    }
}

pub(super) fn require_one_of(accepted: &[LoginHash], headers: &HeaderMap) -> Result<(), Refusal> {
    let offered =
        headers.get(header::AUTHORIZATION).and_then(|it| LoginHash::of_header(it.as_bytes()));
    offered.filter(|it| accepted.contains(it)).map(drop).ok_or(Refusal::Unauthorized)
}

/// Drops what `echo` or an editor adds to a file, and nobody means as part of a password.
fn text_of(value: &[u8]) -> &[u8] {
    value.strip_prefix("\u{feff}".as_bytes()).unwrap_or(value).trim_ascii()
}

/// The last is optional, and lets clients change over one by one.
const KEYS: [&str; 3] = ["username", "password", "previousPassword"];
const POLL_INTERVAL: Duration = Duration::from_millis(250);
