//! Reads the files that hold plugins' tests, and notices when one changes.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use larder_preflight::PluginTests;
use parking_lot::Mutex;

use super::file;
use crate::error::UsageError;

/// This blocks.
pub(crate) fn read_tests(path: &Path) -> Result<PluginTests, UsageError> {
    let tests: PluginTests = file::parse(path, &file::read(path)?)?;
    // An empty file may be half written, and would let every release pass.
    if tests.is_empty() {
        return Err(UsageError(format!("{}: it holds no tests", path.display())));
    }
    Ok(tests)
}

/// The tests files that the configuration last named. Clones share them. All methods block.
#[derive(Clone, Default)]
pub(crate) struct TestsFiles(Arc<Mutex<BTreeMap<PathBuf, ReadFile>>>);

struct ReadFile {
    stat: FileStat,
    /// `None` if the file was not valid.
    tests: Option<PluginTests>,
}

/// The inode, the size and the time of the last change, or `None` for a missing file.
pub(crate) type FileStat = Option<(u64, u64, i64, i64)>;

impl TestsFiles {
    /// Call this before the configuration is parsed again.
    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }

    /// Reads a file once, however many plugins name it.
    pub(super) fn read(&self, path: PathBuf) -> Result<PluginTests, UsageError> {
        if let Some(tests) = self.0.lock().get(&path).and_then(|file| file.tests.clone()) {
            return Ok(tests);
        }
        let (stat, result) = (stat(&path), read_tests(&path));
        self.0.lock().insert(path, ReadFile { stat, tests: result.as_ref().ok().cloned() });
        result
    }

    /// The present state of the files that have changed since they were read.
    pub(crate) fn changes(&self) -> Vec<FileStat> {
        let files = self.0.lock();
        files
            .iter()
            .filter_map(|(path, file)| Some(stat(path)).filter(|now| *now != file.stat))
            .collect()
    }
}

fn stat(path: &Path) -> FileStat {
    fs::metadata(path).ok().map(|it| (it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
}
