//! Findings on disk, one file each. Any of them may be deleted at any time. All of this blocks.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::{Limits, Plugin, Target, child::Finding};

/// Where the finding of one trial belongs.
pub(crate) struct Slot {
    dir: PathBuf,
    name: String,
}

impl Slot {
    /// The program is part of the key, so that another build judges afresh.
    pub(crate) fn new(
        dir: &Path,
        program: &Path,
        module: &Path,
        terms: (&Target, &Plugin, Limits),
    ) -> io::Result<Self> {
        let (program, (target, plugin, limits)) = (fs::metadata(program)?, terms);
        let build =
            (env!("CARGO_PKG_VERSION"), program.len(), program.mtime(), program.mtime_nsec());
        let terms = serde_json::to_vec(&(build, target, plugin, limits.memory, limits.timeout))?;
        let mut hasher = Hashing(Sha256::new_with_prefix(Sha256::digest(terms)));
        io::copy(&mut File::open(module)?, &mut hasher)?;
        Ok(Self { dir: dir.to_owned(), name: hex::encode(hasher.0.finalize()) + ".json" })
    }

    pub(crate) fn read(&self) -> Option<Finding> {
        let path = self.dir.join(&self.name);
        let finding: Finding = serde_json::from_slice(&fs::read(&path).ok()?).ok()?;
        let age = fs::metadata(&path).and_then(|file| file.modified()).ok()?.elapsed();
        (!finding.limited || age.is_ok_and(|age| age < LIMITED_LASTS)).then_some(finding)
    }

    /// Only the owner can read it, since a plugin may log its configuration.
    pub(crate) fn write(&self, finding: &Finding) -> io::Result<()> {
        self.dir.parent().map(fs::create_dir_all).transpose()?;
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        let mut file = NamedTempFile::with_suffix_in(".json", &self.dir)?;
        file.write_all(&serde_json::to_vec(finding)?)?;
        file.persist(self.dir.join(&self.name))?;

        let mut files: Vec<_> = (fs::read_dir(&self.dir)?.flatten())
            .filter(|entry| entry.path().extension().is_some_and(|suffix| suffix == "json"))
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
            .collect();
        files.sort();
        files.iter().rev().skip(KEPT).try_for_each(|(_, path)| fs::remove_file(path))
    }
}

struct Hashing(Sha256);

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

const KEPT: usize = 512;
const LIMITED_LASTS: Duration = Duration::from_secs(3600);

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::{Report, Stage, Verdict};

    #[test]
    fn the_oldest_go_and_a_limit_is_believed_for_an_hour() {
        let dir = tempfile::tempdir().unwrap();
        let slot = |number: usize| Slot { dir: dir.path().into(), name: format!("{number}.json") };
        let age = |number, seconds| {
            let file = File::open(dir.path().join(slot(number).name)).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(seconds)).unwrap();
        };
        let report = Report::new(Verdict::Inconclusive, Stage::Start, "");
        for number in 0..=KEPT {
            slot(number).write(&Finding { report: report.clone(), limited: number < 3 }).unwrap();
            age(number, [9000, 3700, 3500, 3700].get(number).copied().unwrap_or_default());
        }
        assert_eq!(
            [0, 1, 2, 3].map(|number| slot(number).read().is_some()),
            [false, false, true, true]
        );
        assert!(!dir.path().join("0.json").exists() && dir.path().join("1.json").exists());
    }
}
