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
    Digest, Error, Hasher, Module, Store, error::DiskResult, layout::files_in, stamp::Stamp, temp,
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
        let keep = [module.digest];
        let writer = self.writer(&keep).without_waiting();
        let draft = writer.retry(module.size, || {
            let mut draft = temp::create(&self.layout)?;
            let mut original = File::open(&module.path).doing("read", &module.path)?;
            io::copy(&mut original, draft.as_file_mut())
                .and_then(|_| draft.as_file().write_all(&custom_section(mark)))
                .and_then(|()| draft.as_file().sync_all())
                .doing("write", draft.path())?;
            Ok(draft)
        })?;
        writer.rename(draft, &self.copy_path(&module.digest, mark))?;
        writer.keep_reserve();
        self.find_copy(&module.digest, mark)?.ok_or_else(changed_meanwhile)
    }

    /// The bytes that [`write_copy`](Self::write_copy) would write, for when it cannot.
    pub fn read_with_mark(&self, module: &Module, mark: &Digest) -> Result<Vec<u8>, Error> {
        let mut bytes = self.read(&module.digest, 0..module.size)?.ok_or_else(changed_meanwhile)?;
        bytes.extend(custom_section(mark));
        Ok(bytes)
    }

    /// Removes the copy of `module` with that mark, unless some hold lists the mark.
    /// It does not take the cache's lock.
    pub fn remove_copy_unless_held(&self, module: &Digest, mark: &Digest) -> Result<(), Error> {
        let (path, is_held) =
            (self.copy_path(module, mark), || Ok(self.holds()?.contains_key(mark)));
        if fs::exists(&path).doing("examine", &path)? && !is_held()? {
            temp::remove_unless(&self.layout, &path, is_held)?;
        }
        Ok(())
    }

    pub(crate) fn remove_unheld_copies(&self) -> Result<(), Error> {
        let holds = self.live_holds()?;
        let digests_in = |path: &Path| {
            let (module, mark) =
                path.file_name()?.to_str()?.strip_suffix(".wasm")?.split_once('-')?;
            module.parse::<Digest>().ok().zip(mark.parse::<Digest>().ok())
        };
        (files_in(&self.layout.copies)?.iter().filter_map(|path| digests_in(path)))
            .filter(|(_, mark)| !holds.contains_key(mark))
            .try_for_each(|(module, mark)| self.remove_copy_unless_held(&module, &mark))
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
