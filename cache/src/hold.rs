//! Modules that a user of the store has in use. Unlike a pin, a hold has an owner, and lapses.

use std::{
    fs::{self, File},
    time::{Duration, SystemTime},
};

use crate::{Digest, Error, Store, error::DiskResult, lease};

/// How a hold lists a module. The greater one gives way first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Held {
    Required,
    /// With the number of newer spare versions in the same hold.
    Spare(usize),
}

impl Store {
    /// Keeps modules in every process, in place of what `owner` held before. The hold outlives this
    /// process, and lapses unless it is repeated within a week. An empty hold removes its file.
    ///
    /// `required` lists modules and the marks of copies, which are never evicted. `spare` lists
    /// modules, newest first. They outlast sweeps and pruning. When a write needs their room they
    /// give way, oldest first and after all modules that are not held.
    ///
    /// This never waits for a stopped process, and rewrites nothing that is unchanged. A module may
    /// have been evicted just before, so look it up afterwards.
    pub fn hold(&self, owner: &Digest, required: &[Digest], spare: &[Digest]) -> Result<(), Error> {
        let modules = [required, spare].concat();
        if modules.is_empty() {
            // On a read-only volume, removing fails even for a file that is not there.
            if self.layout.holds.metadata(owner)?.is_some() {
                self.layout.holds.remove(owner)?;
            }
            return Ok(());
        }
        let lines: String = (required.iter().map(|digest| format!("{digest}\n")))
            .chain(spare.iter().map(|digest| format!("{SPARE}{digest}\n")))
            .collect();
        let path = self.layout.holds.path(owner);
        let is_same = fs::read(&path).is_ok_and(|found| found == lines.as_bytes());
        // A lapsed hold is written anew, since readers watch the directory for new holds.
        let renew = || {
            matches!(self.has_lapsed(owner), Ok(false))
                && File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).is_ok()
        };
        if !is_same || self.is_hold_due(owner) && !renew() {
            let writer = self.writer(&modules).without_waiting();
            let file = writer.write_temp(lines.as_bytes())?;
            // The kernel's own stamps are too coarse to tell two quick writes apart.
            let _ = file.as_file().set_modified(SystemTime::now());
            writer.rename(file, &path)?;
            self.layout.holds.sync()?;
        }
        modules.iter().for_each(|module| lease::clear_pending(&self.layout, module));
        Ok(())
    }

    /// Whether the hold of `owner` is missing, or an hour or more from the clock.
    pub fn is_hold_due(&self, owner: &Digest) -> bool {
        let file = self.layout.holds.metadata(owner).ok().flatten();
        file.and_then(|file| file.modified().ok()).is_none_or(|at| lease::distance(at) >= RENEWAL)
    }

    /// What the hold of `owner` lists, required or spare.
    pub fn held_by(&self, owner: &Digest) -> Result<Vec<Digest>, Error> {
        Ok(self.read_hold(owner)?.into_iter().map(|(digest, _)| digest).collect())
    }

    pub(crate) fn read_hold(&self, owner: &Digest) -> Result<Vec<(Digest, Held)>, Error> {
        let path = self.layout.holds.path(owner);
        let lines = fs::read(&path).if_present("read", &path)?.unwrap_or_default();
        let mut spares = (0..).map(Held::Spare);
        let parse = |line: &str| match line.strip_prefix(SPARE) {
            Some(digest) => digest.parse().ok().zip(spares.next()),
            None => Some((line.parse().ok()?, Held::Required)),
        };
        Ok(String::from_utf8_lossy(&lines).lines().filter_map(parse).collect())
    }

    pub(crate) fn has_lapsed(&self, owner: &Digest) -> Result<bool, Error> {
        Ok(self.layout.holds.metadata(owner)?.as_ref().is_some_and(is_lapsed))
    }
}

/// The owner may be a pod that was deleted long ago.
pub(crate) fn is_lapsed(hold: &fs::Metadata) -> bool {
    hold.modified().is_ok_and(|renewed| renewed.elapsed().is_ok_and(|age| age > LASTS))
}

const SPARE: &str = "spare ";
const RENEWAL: Duration = Duration::from_secs(3600);
const LASTS: Duration = Duration::from_secs(7 * 86_400);
