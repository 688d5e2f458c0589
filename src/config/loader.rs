//! Keeps the flags and the file's first text, so that the configuration can be reloaded.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
    sync::Arc,
};

use larder_plugins::DynamicConfig;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

use super::{
    Address, Config, Flags, ServeFlags, discovery::Announcement, file, tests_files::TestsFiles,
    yaml::Json,
};
use crate::error::UsageError;

#[derive(Clone)]
pub(crate) struct Loader {
    pub(super) flags: Flags,
    pub(super) serve: ServeFlags,
    /// The contents of the file when the process started.
    pub(crate) text: String,
    pub(crate) tests_files: TestsFiles,
    /// The values that `serve` started with, for the keys that cannot be reloaded.
    startup_settings: StartupSettings,
    /// While this is kept, commands can find the sidecar's address from the path of its file.
    _announcement: Option<Arc<Announcement>>,
}

impl Loader {
    /// This blocks.
    pub(super) fn open(flags: &Flags, serve: ServeFlags) -> Result<Self, UsageError> {
        let (flags, startup_settings) = (flags.clone(), StartupSettings::default());
        let mut loader = Self {
            flags,
            serve,
            text: String::new(),
            tests_files: TestsFiles::default(),
            startup_settings,
            _announcement: None,
        };
        loader.text = loader.read()?;
        Ok(loader)
    }

    /// Prepares a sidecar for edits of its file. Commands that can no longer parse the file are
    /// told the address `announced`. This blocks.
    pub(super) fn prepare_for_reloads(
        &mut self,
        announced: Option<&Address>,
    ) -> Result<(), UsageError> {
        self.startup_settings = self.parse_startup_settings(&self.text)?;
        if let (Some(file), Some(address)) = (&self.flags.config, announced) {
            // If this fails, commands merely need `--listen` after a bad edit.
            self._announcement = Announcement::start(file, address).ok().map(Arc::new);
        }
        Ok(())
    }

    /// Returns false if there is no file, or if it can be read only once, as a pipe can. This
    /// blocks.
    pub(crate) fn is_reloadable(&self) -> bool {
        self.flags.config.as_deref().is_some_and(Path::is_file)
    }

    /// This blocks.
    pub(crate) fn read(&self) -> Result<String, UsageError> {
        Ok(self.flags.config.as_deref().map(file::read).transpose()?.unwrap_or_default())
    }

    /// Parses a later version of the file. Returns the settings that can be reloaded, and the
    /// changed keys that need a restart.
    pub(crate) fn reparse(&self, text: &str) -> Result<(DynamicConfig, Vec<String>), UsageError> {
        let config = Config::resolve(Self { text: text.to_owned(), ..self.clone() })?;
        let (before, now) = (&self.startup_settings.0, self.parse_startup_settings(text)?.0);
        let changed: BTreeSet<_> = (before.keys().chain(now.keys()))
            .filter(|key| before.get(*key) != now.get(*key))
            .cloned()
            .collect();
        Ok((config.dynamic, changed.into_iter().collect()))
    }

    fn parse_startup_settings(&self, text: &str) -> Result<StartupSettings, UsageError> {
        let parsed = self.flags.config.as_deref().map(|path| file::parse(path, text));
        Ok(parsed.transpose()?.unwrap_or_default())
    }
}

/// The top-level keys that are set and cannot be reloaded, with their values as JSON.
#[derive(Clone, Default)]
struct StartupSettings(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for StartupSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for StartupSettings {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("settings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            if RELOADABLE_KEYS.contains(&key.as_str()) {
                entries.next_value::<IgnoredAny>()?;
            } else if let Some(value) = entries.next_value::<Option<Json>>()? {
                self.0.insert(key, value.text);
            }
        }
        Ok(self)
    }
}

const RELOADABLE_KEYS: [&str; 3] = ["plugins", "denyDigests", "signatures"];

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};
    use larder_testkit::fuzz;

    use super::*;

    const FILE: &str = r#"cacheDir: cache
envoy: {xdsListen: "unix:xds.sock"}
envoyVersion: "1.36"
credentials: {secretsDir: secrets}
gate: {listen: ":7880", loginSecret: login}
denyDigests: [0123456789ab]
plugins:
  - name: auth
    url: oci://registry.example/auth
    semver: ">=1.2, <2"
    pluginConfig: {limit: 10}
    pluginConfigFrom: [{secret: keys, key: jwks, targetPath: a.b}]
    match: [{hosts: ["*.example.com"], methods: [GET]}]
    rollout: {watch: 10m, steps: [{percent: 5, for: 2m}]}
    tests:
      - name: a token passes
        request: {path: /api, headers: {authorization: good}, body: [a, b]}
        calls: [{cluster: authz, error: timeout}]
        properties: {source.port: 1}
        expect: {status: 200, body: {matches: "^v[0-9]+"}}
"#;

    #[test]
    fn fuzz_a_damaged_file_is_read_or_refused_with_a_reason() {
        let command = Flags::augment_args(Command::new("larder"));
        let matches = command.get_matches_from(["larder", "--config", "/dev/null"]);
        let flags = Flags::from_arg_matches(&matches).unwrap();
        let loader = Loader::open(&flags, ServeFlags::default()).unwrap();
        assert_eq!(loader.reparse(FILE).map(|it| it.0.plugins.len()).map_err(|it| it.0), Ok(1));
        let words =
            ["0", "-1", "99999999999999999999", "null", "[]", "{}", "*", "é", "\n", "&a ", "h"];
        for mut case in fuzz::cases(1500) {
            if let Err(UsageError(reason)) = loader.reparse(&case.mutate_text(FILE, &words)) {
                assert!((10..4000).contains(&reason.len()), "{reason}");
            }
        }
    }
}
