//! Where the configuration came from, so that it can be read again.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
    sync::Arc,
};

use larder_plugins::DynamicConfig;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::{Address, Config, Flags, ServeFlags, discovery::Announcement, file, yaml::Json};
use crate::error::UsageError;

#[derive(Clone)]
pub(crate) struct Loader {
    pub(super) flags: Flags,
    pub(super) serve: ServeFlags,
    /// The file as it was at the start.
    pub(crate) text: String,
    /// What `serve` started with.
    fixed: FixedSettings,
    /// Commands can find the sidecar by its file for as long as this is kept.
    _announcement: Option<Arc<Announcement>>,
}

impl Loader {
    /// This blocks.
    pub(super) fn open(flags: &Flags, serve: ServeFlags) -> Result<Self, UsageError> {
        let (flags, fixed) = (flags.clone(), FixedSettings::default());
        let mut loader = Self { flags, serve, text: String::new(), fixed, _announcement: None };
        loader.text = loader.read()?;
        Ok(loader)
    }

    /// Gets a sidecar ready for edits of its file. Commands that can no longer read the file are
    /// told the address `announced`. This blocks.
    pub(super) fn prepare_to_follow(
        &mut self,
        announced: Option<&Address>,
    ) -> Result<(), UsageError> {
        self.fixed = self.fixed_settings(&self.text)?;
        if let (Some(file), Some(address)) = (&self.flags.config, announced) {
            // A failure costs only that commands need `--listen` after a bad edit.
            self._announcement = Announcement::start(file, address).ok().map(Arc::new);
        }
        Ok(())
    }

    /// Not without a file, or with one that can be read only once, such as a pipe. This blocks.
    pub(crate) fn can_be_followed(&self) -> bool {
        self.flags.config.as_deref().is_some_and(Path::is_file)
    }

    /// This blocks.
    pub(crate) fn read(&self) -> Result<String, UsageError> {
        Ok(self.flags.config.as_deref().map(file::read).transpose()?.unwrap_or_default())
    }

    /// What a later `text` asks for, and which of its changes need a restart.
    pub(crate) fn reinterpret(
        &self,
        text: &str,
    ) -> Result<(DynamicConfig, Vec<String>), UsageError> {
        let config = Config::of(Self { text: text.to_owned(), ..self.clone() })?;
        let (before, now) = (&self.fixed.0, self.fixed_settings(text)?.0);
        let changed: BTreeSet<_> = (before.keys().chain(now.keys()))
            .filter(|key| before.get(*key) != now.get(*key))
            .cloned()
            .collect();
        Ok((config.dynamic, changed.into_iter().collect()))
    }

    fn fixed_settings(&self, text: &str) -> Result<FixedSettings, UsageError> {
        let parsed = self.flags.config.as_deref().map(|path| file::parse(path, text));
        Ok(parsed.transpose()?.unwrap_or_default())
    }
}

/// The keys that are set and only take effect at a start, with their values as JSON.
#[derive(Clone, Default)]
struct FixedSettings(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for FixedSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for FixedSettings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("settings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            if LIVE.contains(&key.as_str()) {
                entries.next_value::<IgnoredAny>()?;
            } else if let Some(value) = entries.next_value::<Option<Json>>()? {
                self.0.insert(key, value.text);
            }
        }
        Ok(self)
    }
}

const LIVE: [&str; 3] = ["plugins", "denyDigests", "signatures"];
