//! Removes the marked copies of modules that no hold lists.

use std::{fs, path::Path};

use crate::{
    Digest, Error,
    disk::{paths::files_in, temp},
    error::DiskResult,
    store::Store,
};

impl Store {
    /// Removes the copy of `module` with that mark, unless some hold lists the mark.
    /// It does not take the cache's lock.
    pub fn remove_copy_unless_held(&self, module: &Digest, mark: &Digest) -> Result<(), Error> {
        let (path, is_held) =
            (self.copy_path(module, mark), || Ok(self.holds()?.contains_key(mark)));
        if fs::exists(&path).context("examine", &path)? && !is_held()? {
            temp::remove_unless(&self.paths, &path, |_| is_held())?;
        }
        Ok(())
    }

    pub(super) fn remove_unheld_copies(&self) -> Result<(), Error> {
        let holds = self.unexpired_holds()?;
        let digests_in = |path: &Path| {
            let (module, mark) =
                path.file_name()?.to_str()?.strip_suffix(".wasm")?.split_once('-')?;
            module.parse::<Digest>().ok().zip(mark.parse::<Digest>().ok())
        };
        (files_in(&self.paths.copies)?.iter().filter_map(|path| digests_in(path)))
            .filter(|(_, mark)| !holds.contains_key(mark))
            .try_for_each(|(module, mark)| self.remove_copy_unless_held(&module, &mark))
    }
}
