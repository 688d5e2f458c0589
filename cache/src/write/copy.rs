//! Writes marked copies of modules.

use std::{
    fs::File,
    io::{self, Write},
};

use crate::{
    Digest, Error,
    disk::temp,
    error::DiskResult,
    store::{MarkedCopy, Module, Store, copy::custom_section},
};

impl Store {
    /// Writes a copy of `module` with that mark. The copy stays for as long as some
    /// [`hold`](Self::hold) lists the mark, so list it there first.
    pub fn write_copy(&self, module: &Module, mark: &Digest) -> Result<MarkedCopy, Error> {
        let keep = [module.digest];
        let writer = self.writer(&keep).without_waiting();
        let file = writer.retry(module.size, || {
            let mut file = temp::create(&self.paths)?;
            let mut original = File::open(&module.path).context("read", &module.path)?;
            io::copy(&mut original, file.as_file_mut())
                .and_then(|_| file.as_file().write_all(&custom_section(mark)))
                .and_then(|()| file.as_file().sync_all())
                .context("write", file.path())?;
            Ok(file)
        })?;
        writer.rename(file, &self.copy_path(&module.digest, mark))?;
        writer.keep_reserve();
        self.find_copy(&module.digest, mark)?.ok_or_else(changed_meanwhile)
    }

    /// Returns the bytes that [`write_copy`](Self::write_copy) would write, for when the cache
    /// cannot be written.
    pub fn read_with_mark(&self, module: &Module, mark: &Digest) -> Result<Vec<u8>, Error> {
        let mut bytes = self.read(&module.digest, 0..module.size)?.ok_or_else(changed_meanwhile)?;
        bytes.extend(custom_section(mark));
        Ok(bytes)
    }
}

fn changed_meanwhile() -> Error {
    Error::Read(io::Error::other("it was damaged or removed while it was being copied"))
}
