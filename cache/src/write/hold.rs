//! Writes and renews holds, which keep the modules of one owner from eviction.

use std::{
    fs::{self, File},
    time::SystemTime,
};

use crate::{
    Digest, Error,
    disk::{lease, uptime},
    store::{Store, hold::SPARE_PREFIX},
};

impl Store {
    /// Keeps modules from eviction by any process, replacing what `owner` held before. The hold
    /// outlives this process, and expires unless the call is repeated within a week. An empty hold
    /// removes its file.
    ///
    /// `required` lists modules and the marks of copies, which are never evicted. `spare` lists
    /// modules, newest first, which survive sweeps and pruning. When a write needs room, spare
    /// modules are evicted after all modules that are not held, oldest first.
    ///
    /// This never waits for a stopped process, and does not rewrite an unchanged hold. A module may
    /// have been evicted just before the call, so look the module up afterwards.
    pub fn hold(&self, owner: &Digest, required: &[Digest], spare: &[Digest]) -> Result<(), Error> {
        let modules = [required, spare].concat();
        if modules.is_empty() {
            // On a read-only volume, removing fails even for a file that is not there.
            if self.paths.holds.metadata(owner)?.is_some() {
                self.paths.holds.remove(owner)?;
            }
            return Ok(());
        }
        let lines: String = (required.iter().map(|digest| format!("{digest}\n")))
            .chain(spare.iter().map(|digest| format!("{SPARE_PREFIX}{digest}\n")))
            .collect();
        let path = self.paths.holds.path(owner);
        let text = format!("{}\n{lines}", uptime::reading());
        let is_same = fs::read(&path)
            .is_ok_and(|found| found.get(uptime::WIDTH..) == text.as_bytes().get(uptime::WIDTH..));
        // An expired hold is rewritten and not just touched, because readers notice a new hold by
        // the directory's mtime.
        let renew = || {
            matches!(self.is_hold_expired(owner), Ok(false))
                && File::options().write(true).open(&path).and_then(|it| uptime::write(&it)).is_ok()
        };
        if !is_same || self.hold_needs_renewal(owner) && !renew() {
            let writer = self.writer(required).without_waiting();
            let file = writer.write_temp(text.as_bytes())?;
            // The kernel's own timestamps are too coarse to tell two quick writes apart.
            let _ = file.as_file().set_modified(SystemTime::now());
            writer.rename(file, &path)?;
            self.paths.holds.sync()?;
        }
        modules.iter().for_each(|module| lease::clear_pending(&self.paths, module));
        Ok(())
    }
}
