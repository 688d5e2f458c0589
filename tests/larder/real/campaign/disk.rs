//! A small file system that can be filled and made read-only, without root.

use std::{io, thread, time::SystemTime};

use larder_testkit::{files, process::run};

use super::*;

const NAMESPACE_ENV_VAR: &str = "CAMPAIGN_NAMESPACE";

pub(super) fn is_in_own_namespace() -> bool {
    env::var_os(NAMESPACE_ENV_VAR).is_some()
}

/// Runs the calling test again, in a mount namespace of its own.
pub(super) fn rerun_in_own_namespace() {
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount"])
        .arg(env::current_exe().unwrap())
        .env(NAMESPACE_ENV_VAR, "");
    // The harness names each thread after its test.
    command.args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()]);
    let output = command.output().unwrap();
    print!("{}", String::from_utf8_lossy(&output.stdout));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"));
}

pub(super) struct Disk {
    root: PathBuf,
    is_read_only: bool,
}

impl Disk {
    pub(super) fn mount(root: PathBuf) -> Self {
        fs::create_dir(&root).unwrap();
        run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=48m", "none"]).arg(&root));
        Self { root, is_read_only: false }
    }

    pub(super) fn cache(&self) -> PathBuf {
        self.root.join("cache")
    }

    pub(super) fn cache_files(&self, name: &str) -> Vec<PathBuf> {
        files(&self.cache().join("v1").join(name))
    }

    pub(super) fn module(&self, sha256: &str) -> PathBuf {
        self.cache().join(format!("v1/modules/{sha256}.wasm"))
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Fills the disk but for `spare` bytes, so that a write can fail at any step.
    pub(super) fn fill(&self, spare: u64) {
        let mut filler = fs::File::create(self.root.join("ballast")).unwrap();
        let full = io::copy(&mut io::repeat(0), &mut filler).unwrap_err();
        assert_eq!(full.kind(), io::ErrorKind::StorageFull);
        filler.set_len(filler.metadata().unwrap().len().saturating_sub(spare)).unwrap();
    }

    /// Makes the cache read-only. A mount with files open for writing cannot be remounted, so a
    /// read-only bind mount is laid over it.
    pub(super) fn make_read_only(&mut self) {
        if !std::mem::replace(&mut self.is_read_only, true) {
            let store = self.cache().join("v1");
            run(Command::new("mount").args(["-o", "bind,ro"]).args([&store, &store]));
        }
    }

    pub(super) fn restore(&mut self) {
        if std::mem::take(&mut self.is_read_only) {
            run(Command::new("umount").arg("--lazy").arg(self.cache().join("v1")));
        }
        let _ = fs::remove_file(self.root.join("ballast"));
    }

    /// Changes every file's mtime. To a program that compares those with the clock, the clock has
    /// jumped.
    pub(super) fn shift_times(&self, shift: impl Fn(SystemTime) -> SystemTime) {
        for path in files(&self.root) {
            let _ = fs::File::open(path)
                .and_then(|file| file.set_modified(shift(file.metadata()?.modified()?)));
        }
    }

    /// The number of files and their bytes. Stored trial results take longer than a soak test to
    /// reach their limit, so they are left out and checked against that limit instead.
    pub(super) fn usage(&self) -> [u64; 2] {
        let trials = self.cache().join("state/v1/trials");
        let (verdicts, rest): (Vec<_>, Vec<_>) =
            files(&self.root).into_iter().partition(|path| path.starts_with(&trials));
        // About one write in 128 prunes them to 4,096.
        // A round that deletes `stateDir` may leave none.
        assert!(verdicts.len() <= 4096 + 2048, "{} stored verdicts", verdicts.len());
        let found: Vec<_> = rest.iter().flat_map(fs::metadata).collect();
        [found.len() as u64, found.iter().map(fs::Metadata::len).sum()]
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.root).status();
    }
}
