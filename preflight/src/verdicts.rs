//! Findings on disk, one file each. Any of them may be deleted at any time.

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

use crate::{Limits, Plugin, Target, child::Finding};

/// Hashes all that a verdict depends on, except for the program and the module. The settings may
/// be megabytes, so it works in pieces and copies none.
pub(crate) async fn hash_settings(
    target: &Target,
    plugin: &Plugin,
    limits: Limits,
) -> io::Result<Sha256> {
    let (rest, configurations) = plugin.split();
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

/// Where the finding of one trial belongs. All of its methods block.
pub(crate) struct Slot {
    dir: PathBuf,
    key: [u8; 32],
}

impl Slot {
    /// The program is part of the key, so that another build judges afresh.
    pub(crate) fn new(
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

    pub(crate) fn read(&self) -> Option<Finding> {
        let path = self.path();
        let finding: Finding = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        let age = fs::metadata(&path).and_then(|file| file.modified()).ok()?.elapsed();
        (!finding.limited || age.is_ok_and(|age| age < LIMITED_LASTS)).then_some(finding)
    }

    /// Only the owner can read it, since a plugin may log its configuration. A missing parent of
    /// the directory is an error, since only the caller knows which permissions that needs.
    pub(crate) fn write(&self, finding: &Finding) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            other => other?,
        }
        let mut file = NamedTempFile::with_suffix_in(".json", &self.dir)?;
        file.write_all(&serde_json::to_vec(finding)?)?;
        file.persist(self.path())?;
        // Keys are evenly spread, so this needs no counter, which short-lived processes would lose.
        if self.key[0].is_multiple_of(WRITES_PER_PRUNING) { self.prune() } else { Ok(()) }
    }

    fn prune(&self) -> io::Result<()> {
        let mut files: Vec<_> = (fs::read_dir(&self.dir)?.flatten())
            .filter(|entry| entry.path().extension().is_some_and(|suffix| suffix == "json"))
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
            .collect();
        files.sort();
        files.iter().rev().skip(KEPT).try_for_each(|(_, path)| fs::remove_file(path))
    }

    fn path(&self) -> PathBuf {
        self.dir.join(hex::encode(self.key) + ".json")
    }
}

/// For each of 1,000 plugins: its version, its fallback, and two earlier versions.
const KEPT: usize = 4096;
const WRITES_PER_PRUNING: u8 = 128;
const LIMITED_LASTS: Duration = Duration::from_secs(3600);
const HASHED_AT_ONCE: usize = 64 << 10;

#[cfg(test)]
mod tests {
    use std::{fs::File, time::SystemTime};

    use super::*;
    use crate::{Report, Stage, Verdict};

    fn finding(limited: bool) -> Finding {
        Finding { report: Report::new(Verdict::Inconclusive, Stage::Start, ""), limited }
    }

    #[test]
    fn the_oldest_go_now_and_then_and_a_limit_is_believed_for_an_hour() {
        let dir = tempfile::tempdir().unwrap();
        let slot = |number: usize| {
            let mut key = [1; 32];
            key[24..].copy_from_slice(&(number as u64).to_le_bytes());
            Slot { dir: dir.path().into(), key }
        };
        (0..KEPT).for_each(|number| slot(number).write(&finding(number < 4)).unwrap());
        for (number, seconds) in [9000, 8000, 3700, 3500, 3700].into_iter().enumerate() {
            let file = File::open(slot(number).path()).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(seconds)).unwrap();
        }
        assert_eq!([2, 3, 4].map(|number| slot(number).read().is_some()), [false, true, true]);

        let oldest = || [0, 1, 2].map(|number| slot(number).path().exists());
        slot(KEPT).write(&finding(false)).unwrap();
        assert_eq!(oldest(), [true; 3]);
        Slot { key: [0; 32], ..slot(0) }.write(&finding(false)).unwrap();
        assert_eq!(oldest(), [false, false, true]);
    }

    #[test]
    fn a_missing_parent_is_not_created() {
        let dir = tempfile::tempdir().unwrap();
        let parent = dir.path().join("state");
        let slot = Slot { dir: parent.join("trials"), key: [1; 32] };
        assert!(slot.write(&finding(false)).is_err() && !parent.exists());
        fs::create_dir(parent).unwrap();
        slot.write(&finding(false)).unwrap();
        assert_eq!(fs::metadata(&slot.dir).unwrap().mode() & 0o077, 0);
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
