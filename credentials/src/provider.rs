//! Kubelet's credential provider plugins, which get short-lived passwords from a cloud.

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::{
    process::Command,
    sync::Semaphore,
    time::{Instant, timeout},
};

use crate::{
    Error, Keyring, Login,
    key::Key,
    program,
    provider_config::{self, Entry, GoDuration},
};

/// One plugin, and what it has answered. Clones share that.
#[derive(Clone)]
pub struct Provider(Arc<Plugin>);

struct Plugin {
    program: PathBuf,
    entry: Entry,
    answers: Mutex<HashMap<String, Answer>>,
    /// Held while the plugin runs, since its answer may serve the next pull too.
    turn: Semaphore,
}

#[derive(Clone)]
struct Answer {
    keyring: Result<Keyring, String>,
    expires: Instant,
}

impl Provider {
    /// The plugins of a `CredentialProviderConfig`, whose programs are in `bin_dir`. As for
    /// kubelet, `config` is one file or a directory of them. This blocks.
    pub fn load_all(config: &Path, bin_dir: &Path) -> Result<Vec<Self>, Error> {
        let load = |entry: Entry| {
            let program = Path::new(".").join(bin_dir).join(&entry.name);
            match program.metadata() {
                Ok(_) => Ok(Self(Arc::new(Plugin {
                    program,
                    entry,
                    answers: Mutex::default(),
                    turn: Semaphore::new(1),
                }))),
                Err(cause) => Err(Error::Read { path: bin_dir.join(&entry.name), cause }),
            }
        };
        provider_config::load(config)?.into_iter().map(load).collect()
    }

    /// Whether its `matchImages` cover the repository.
    pub fn covers(&self, registry: &str, repository: &str) -> bool {
        self.0
            .entry
            .match_images
            .iter()
            .any(|pattern| Key::parse(pattern).covers(registry, repository))
    }

    /// The logins for the repository, and until when they may be used.
    /// The plugin runs only if no earlier answer still holds.
    pub async fn logins(
        &self,
        registry: &str,
        repository: &str,
        deadline: Duration,
    ) -> Result<(Vec<Login>, Instant), Error> {
        let answer = self.0.answer(registry, &format!("{registry}/{repository}"), deadline).await;
        let keyring =
            answer.keyring.map_err(|problem| Error::Program { what: self.to_string(), problem })?;
        Ok((keyring.logins(registry, repository), answer.expires))
    }

    /// Says that none of the [`logins`](Self::logins) for the repository worked, or that there
    /// were none. That answer is then kept for a minute more at most, whatever it asked for.
    pub fn note_useless_answer(&self, registry: &str, repository: &str) {
        let mut answers = self.0.answers.lock();
        for key in [&format!("{registry}/{repository}"), registry, ""] {
            if let Some(answer) = answers.get_mut(key) {
                answer.expires = answer.expires.min(Instant::now() + USELESS_ANSWER_LIFETIME);
            }
        }
    }
}

impl Plugin {
    async fn answer(&self, registry: &str, image: &str, deadline: Duration) -> Answer {
        let known = || {
            let mut answers = self.answers.lock();
            answers.retain(|_, answer| answer.expires > Instant::now());
            [image, registry, ""].iter().find_map(|key| answers.get(*key)).cloned()
        };
        if let Some(answer) = known() {
            return answer;
        }
        // A run that hangs on another image holds this one up only briefly.
        let _turn = timeout(LONGEST_TURN, self.turn.acquire()).await;
        if let Some(answer) = known() {
            return answer;
        }
        let (scope, answer) = self.ask(image, deadline).await.unwrap_or_else(|problem| {
            (Scope::Image, Answer { keyring: Err(problem), expires: Instant::now() + FAILURE_REST })
        });
        let key = match scope {
            Scope::Image => image,
            Scope::Registry => registry,
            Scope::Global => "",
        };
        let mut answers = self.answers.lock();
        if answers.len() < MAX_ANSWERS {
            answers.insert(key.to_owned(), answer.clone());
        }
        answer
    }

    async fn ask(&self, image: &str, deadline: Duration) -> Result<(Scope, Answer), String> {
        let Entry { api_version, args, env, default_cache_duration, .. } = &self.entry;
        let request =
            json!({"apiVersion": api_version, "kind": "CredentialProviderRequest", "image": image});
        let mut command = Command::new(&self.program);
        command.args(args.iter().flatten());
        command.envs(
            env.iter()
                .flatten()
                .map(|variable| (&variable.name, variable.value.as_deref().unwrap_or_default())),
        );
        let response: Response =
            program::run(&mut command, &format!("{request}\n"), deadline).await?.json()?;
        if response.kind != "CredentialProviderResponse" || response.api_version != *api_version {
            return Err(format!(
                "did not answer with a CredentialProviderResponse of {api_version}"
            ));
        }
        let expires = Instant::now() + response.cache_duration.unwrap_or(*default_cache_duration).0;
        let keyring = Keyring::from_auths(&response.auth.unwrap_or_default());
        Ok((response.cache_key_type, Answer { keyring: Ok(keyring), expires }))
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the provider {}", self.0.entry.name.escape_debug())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    kind: String,
    api_version: String,
    cache_key_type: Scope,
    cache_duration: Option<GoDuration>,
    auth: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
enum Scope {
    Image,
    Registry,
    Global,
}

const LONGEST_TURN: Duration = Duration::from_millis(1500);
const FAILURE_REST: Duration = Duration::from_millis(500);
const USELESS_ANSWER_LIFETIME: Duration = Duration::from_secs(60);
const MAX_ANSWERS: usize = 1024;
