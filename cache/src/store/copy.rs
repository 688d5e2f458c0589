//! Finds marked copies. A marked copy is a module with one more custom section, which holds a
//! digest called the mark.
//!
//! Envoy may reuse a VM when it is given the same bytes again. It treats a copy with a different
//! mark as different code.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use super::Store;
use crate::{Digest, Error, Hasher, disk::file_stat::FileStat, error::DiskResult};

/// A file that holds a module, followed by a custom section with a mark.
#[derive(Clone, PartialEq, Eq)]
pub struct MarkedCopy {
    path: PathBuf,
    stat: FileStat,
}

impl MarkedCopy {
    /// The absolute path of the read-only file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the file is still the one that was checked. This blocks.
    pub fn is_intact(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|found| FileStat::from(&found) == self.stat)
    }
}

impl Store {
    /// The copy of `module` with that mark, if there is one and its bytes are right.
    pub fn find_copy(&self, module: &Digest, mark: &Digest) -> Result<Option<MarkedCopy>, Error> {
        let path = self.copy_path(module, mark);
        let check = || {
            let (mut file, section) = (File::open(&path)?, custom_section(mark));
            let stat = FileStat::from(&file.metadata()?);
            let (mut hasher, mut rest) = (Hasher::default(), Vec::new());
            let module_size = stat.size.saturating_sub(section.len() as u64);
            io::copy(&mut (&mut file).take(module_size), &mut hasher)?;
            file.read_to_end(&mut rest)?;
            Ok((hasher.finish() == *module && rest == section).then_some(stat))
        };
        let stat = check().if_present("read", &path)?.flatten();
        Ok(stat.map(|stat| MarkedCopy { path, stat }))
    }

    pub(crate) fn copy_path(&self, module: &Digest, mark: &Digest) -> PathBuf {
        self.paths.copies.join(format!("{}-{}.wasm", module.hex(), mark.hex()))
    }
}

/// Encodes the section: the id 0, the size, the name's length, the name and the mark. The size and
/// the length each fit in one byte.
pub(crate) fn custom_section(mark: &Digest) -> Vec<u8> {
    const NAME: &[u8] = b"larder";
    let contents = [&[NAME.len() as u8], NAME, mark.hex().as_bytes()].concat();
    [&[0, contents.len() as u8], &contents[..]].concat()
}
