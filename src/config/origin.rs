//! Where the configuration came from, so that it can be read again.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde_json::Value;

use super::{Config, Flags, Invalid, ServeFlags, file};
use crate::plugins::Wishes;

#[derive(Clone)]
pub(crate) struct Origin {
    pub(super) flags: Flags,
    pub(super) serve: ServeFlags,
    /// The file as it was at the start.
    pub(crate) text: String,
}

impl Origin {
    /// Not without a file, or with one that can be read only once, such as a pipe. This blocks.
    pub(crate) fn can_be_followed(&self) -> bool {
        self.flags.config.as_deref().is_some_and(Path::is_file)
    }

    /// This blocks.
    pub(crate) fn read(&self) -> Result<String, Invalid> {
        Ok(self.flags.config.as_deref().map(file::read).transpose()?.unwrap_or_default())
    }

    /// What a later `text` asks for, and which of its changes need a restart.
    pub(crate) fn reinterpret(&self, text: &str) -> Result<(Wishes, Vec<String>), Invalid> {
        let config = Config::of(Self { text: text.to_owned(), ..self.clone() })?;
        let keys = |text| -> BTreeMap<String, Value> {
            serde_saphyr::from_str::<Option<_>>(text).ok().flatten().unwrap_or_default()
        };
        let (before, now) = (keys(&self.text), keys(text));
        let value = |keys: &'_ BTreeMap<_, Value>, key| keys.get(key).cloned().unwrap_or_default();
        let changed: BTreeSet<_> = (before.keys().chain(now.keys()))
            .filter(|key| {
                !LIVE.contains(&key.as_str()) && value(&before, *key) != value(&now, *key)
            })
            .cloned()
            .collect();
        Ok((config.wishes, changed.into_iter().collect()))
    }
}

const LIVE: [&str; 3] = ["plugins", "denyDigests", "signatures"];
