//! Copies of modules that differ from them only by a custom section.
//!
//! A runtime may reuse what it has loaded when it is given the same bytes again. It treats a copy
//! with another mark as other code.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use crate::{
    Digest, Error, Hasher, Module, Store, error::DiskResult, layout::files_in, lock::StoreLock,
    stamp::Stamp, temp,
};

/// A file that holds a module, followed by a custom section with a mark.
#[derive(Clone, PartialEq, Eq)]
pub struct MarkedCopy {
    path: PathBuf,
    stamp: Stamp,
}

impl MarkedCopy {
    /// The absolute path of the read-only file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the file is still the one that was checked. This blocks.
    pub fn is_intact(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|found| Stamp::from(&found) == self.stamp)
    }
}

impl Store {
    /// The copy of `module` with that mark, if there is one and its bytes are right.
    pub fn find_copy(&self, module: &Digest, mark: &Digest) -> Result<Option<MarkedCopy>, Error> {
        let path = self.copy_path(module, mark);
        let check = || {
            let (mut file, section) = (File::open(&path)?, custom_section(mark));
            let stamp = Stamp::from(&file.metadata()?);
            let (mut hasher, mut rest) = (Hasher::default(), Vec::new());
            let module_size = stamp.size.saturating_sub(section.len() as u64);
            io::copy(&mut (&mut file).take(module_size), &mut hasher)?;
            file.read_to_end(&mut rest)?;
            Ok((hasher.finish() == *module && rest == section).then_some(stamp))
        };
        let stamp = check().if_present("read", &path)?.flatten();
        Ok(stamp.map(|stamp| MarkedCopy { path, stamp }))
    }

    /// Writes a copy of `module` with that mark. The copy stays for as long as some
    /// [`hold`](Self::hold) lists the mark, so list it there first.
    pub fn write_copy(&self, module: &Module, mark: &Digest) -> Result<MarkedCopy, Error> {
        let (path, mut draft) = (self.copy_path(&module.digest, mark), temp::create(&self.layout)?);
        let mut original = File::open(&module.path).doing("read", &module.path)?;
        io::copy(&mut original, draft.as_file_mut())
            .and_then(|_| draft.write_all(&custom_section(mark)))
            .and_then(|()| draft.as_file().sync_all())
            .doing("write", draft.path())?;
        temp::rename(draft, &path)?;
        self.find_copy(&module.digest, mark)?.ok_or_else(changed_meanwhile)
    }

    /// The bytes that [`write_copy`](Self::write_copy) would write, for when it cannot.
    pub fn read_with_mark(&self, module: &Module, mark: &Digest) -> Result<Vec<u8>, Error> {
        let mut bytes = self.read(&module.digest, 0..module.size)?.ok_or_else(changed_meanwhile)?;
        bytes.extend(custom_section(mark));
        Ok(bytes)
    }

    /// Removes the copies whose marks no hold lists.
    pub fn remove_unheld_copies(&self) -> Result<(), Error> {
        self.remove_unheld_copies_locked(&self.lock()?)
    }

    pub(crate) fn remove_unheld_copies_locked(&self, _: &StoreLock<'_>) -> Result<(), Error> {
        let held = self.held()?;
        for path in files_in(&self.layout.copies)? {
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".wasm"));
            let mark = name.and_then(|name| name.split_once('-')?.1.parse::<Digest>().ok());
            if mark.is_some_and(|mark| !held.contains(&mark)) {
                fs::remove_file(&path).if_present("remove", &path)?;
            }
        }
        Ok(())
    }

    fn copy_path(&self, module: &Digest, mark: &Digest) -> PathBuf {
        self.layout.copies.join(format!("{}-{}.wasm", module.hex(), mark.hex()))
    }
}

/// Section 0, its size, and then its name and the mark. Both lengths fit in one byte.
fn custom_section(mark: &Digest) -> Vec<u8> {
    const NAME: &[u8] = b"larder";
    let contents = [&[NAME.len() as u8], NAME, mark.hex().as_bytes()].concat();
    [&[0, contents.len() as u8], &contents[..]].concat()
}

fn changed_meanwhile() -> Error {
    Error::Read(io::Error::other("it was damaged or removed while it was being copied"))
}
