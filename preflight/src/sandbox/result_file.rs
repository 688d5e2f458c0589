//! Stores trial results on disk, one file each. Any of the files may be deleted at any time.

use std::{
    fs::{self, DirBuilder},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;
use tokio::task::yield_now;

use super::Limits;
use crate::{
    trial::TrialResult,
    types::{Plugin, Target},
};

/// Hashes everything that a result depends on, except for the program and the module. The
/// configurations may be megabytes, so they are hashed in pieces and not copied.
pub(super) async fn hash_settings(
    target: &Target,
    plugin: &Plugin,
    limits: Limits,
) -> io::Result<Sha256> {
    let (rest, mut configurations) = plugin.split();
    // A weak secret could be guessed from its hash.
    if plugin.secret_revision.is_some() {
        configurations[0] = &[];
    }
    let head = (target, rest, configurations.map(<[u8]>::len), limits.memory, limits.timeout);
    let mut hasher = Sha256::new_with_prefix(serde_json::to_vec(&head)?);
    for bytes in configurations {
        for piece in bytes.chunks(HASHED_AT_ONCE) {
            hasher.update(piece);
            yield_now().await;
        }
    }
    Ok(hasher)
}

/// The file for the result of one trial. All methods block.
pub(super) struct ResultFile {
    dir: PathBuf,
    key: [u8; 32],
}

impl ResultFile {
    /// The program is part of the key, so that another build runs the trial again.
    pub(super) fn new(
        dir: PathBuf,
        program: &Path,
        module: [u8; 32],
        settings: Sha256,
    ) -> io::Result<Self> {
        let program = fs::metadata(program)?;
        let build =
            (env!("CARGO_PKG_VERSION"), program.len(), program.mtime(), program.mtime_nsec());
        let key = settings.chain_update(module).chain_update(serde_json::to_vec(&build)?);
        Ok(Self { dir, key: key.finalize().into() })
    }

    pub(super) fn read(&self) -> Option<TrialResult> {
        let path = self.path();
        let result: TrialResult = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        let age = fs::metadata(&path).and_then(|file| file.modified()).ok()?.elapsed();
        (!result.hit_limit || age.is_ok_and(|age| age < HIT_LIMIT_TTL)).then_some(result)
    }

    /// Only the owner can read the file, since a plugin may log its configuration. A missing parent
    /// of the directory is an error, since only the caller knows which permissions the parent
    /// needs.
    pub(super) fn write(&self, result: &TrialResult) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            other => other?,
        }
        let mut file = NamedTempFile::with_suffix_in(".json", &self.dir)?;
        file.write_all(&serde_json::to_vec(result)?)?;
        file.persist(self.path())?;
        // Prune on a fraction of the keys. A counter of writes would be lost by short-lived
        // processes.
        if self.key[0].is_multiple_of(WRITES_PER_PRUNING) { self.prune() } else { Ok(()) }
    }

    fn prune(&self) -> io::Result<()> {
        let mut files: Vec<_> = (fs::read_dir(&self.dir)?.flatten())
            .filter(|entry| entry.path().extension().is_some_and(|suffix| suffix == "json"))
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
            .collect();
        files.sort();
        files.iter().rev().skip(MAX_FILES).try_for_each(|(_, path)| fs::remove_file(path))
    }

    fn path(&self) -> PathBuf {
        self.dir.join(hex::encode(self.key) + ".json")
    }
}

/// Enough for 1,000 plugins, each with its current version, its fallback and two earlier versions.
const MAX_FILES: usize = 4096;
const WRITES_PER_PRUNING: u8 = 128;
/// How long a result stays valid if its trial ran out of time or memory.
const HIT_LIMIT_TTL: Duration = Duration::from_secs(3600);
const HASHED_AT_ONCE: usize = 64 << 10;

#[cfg(test)]
mod tests {
    use std::{fs::File, time::SystemTime};

    use super::*;
    use crate::types::{Report, Stage, Verdict};

    fn result(hit_limit: bool) -> TrialResult {
        TrialResult { report: Report::new(Verdict::Inconclusive, Stage::Start, ""), hit_limit }
    }

    #[test]
    fn the_oldest_files_are_pruned_and_a_result_that_hit_a_limit_expires() {
        let dir = tempfile::tempdir().unwrap();
        let result_file = |number: usize| {
            let mut key = [1; 32];
            key[24..].copy_from_slice(&(number as u64).to_le_bytes());
            ResultFile { dir: dir.path().into(), key }
        };
        (0..MAX_FILES).for_each(|number| result_file(number).write(&result(number < 4)).unwrap());
        for (number, seconds) in [9000, 8000, 3700, 3500, 3700].into_iter().enumerate() {
            let file = File::open(result_file(number).path()).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(seconds)).unwrap();
        }
        assert_eq!(
            [2, 3, 4].map(|number| result_file(number).read().is_some()),
            [false, true, true]
        );

        let oldest = || [0, 1, 2].map(|number| result_file(number).path().exists());
        result_file(MAX_FILES).write(&result(false)).unwrap();
        assert_eq!(oldest(), [true; 3]);
        ResultFile { key: [0; 32], ..result_file(0) }.write(&result(false)).unwrap();
        assert_eq!(oldest(), [false, false, true]);
    }

    #[test]
    fn the_stored_format_is_stable() {
        let stored = r#"{"report":{"verdict":"inconclusive","stage":"start","reason":"","logs":[],"backtrace":[]},"limited":true}"#;
        assert_eq!(serde_json::to_string(&result(true)).unwrap(), stored);
    }

    #[test]
    fn a_missing_parent_is_not_created() {
        let dir = tempfile::tempdir().unwrap();
        let parent = dir.path().join("state");
        let result_file = ResultFile { dir: parent.join("trials"), key: [1; 32] };
        assert!(result_file.write(&result(false)).is_err() && !parent.exists());
        fs::create_dir(parent).unwrap();
        result_file.write(&result(false)).unwrap();
        assert_eq!(fs::metadata(&result_file.dir).unwrap().mode() & 0o077, 0);
    }

    #[tokio::test]
    async fn the_revision_stands_for_a_secret_configuration_in_the_key() {
        let key = async |configuration: &str, revision: &str| {
            let plugin = Plugin {
                configuration: configuration.into(),
                secret_revision: Some(revision.into()),
                ..Plugin::default()
            };
            hash_settings(&Target::default(), &plugin, Limits::default()).await.unwrap().finalize()
        };
        assert_eq!(key("short", "1").await, key("much longer", "1").await);
        assert_ne!(key("short", "1").await, key("short", "2").await);
    }

    #[tokio::test]
    async fn bytes_that_move_between_the_configurations_change_the_key() {
        let key = async |configuration: &str, vm_configuration: &str| {
            let plugin = Plugin {
                configuration: configuration.into(),
                vm_configuration: vm_configuration.into(),
                ..Plugin::default()
            };
            hash_settings(&Target::default(), &plugin, Limits::default()).await.unwrap().finalize()
        };
        assert_ne!(key("ab", "c").await, key("a", "bc").await);
        assert_ne!(key("ab", "c").await, key("ab", "d").await);
    }
}
