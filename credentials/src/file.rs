//! Reads small files of credentials, with a limit on their size.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use crate::{Error, error::Problem};

/// Four times the size that Kubernetes allows a Secret.
const MAX_FILE_SIZE: u64 = 4 << 20;

pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Err(io::Error::other("it is larger than the limit of 4 MiB"));
    }
    Ok(bytes)
}

/// Reads a file and parses its text, naming the file in any error.
pub(crate) fn load<T>(
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, Problem>,
) -> Result<T, Error> {
    let bytes = read(path).map_err(|cause| Error::Read { path: path.to_owned(), cause })?;
    let parsed = str::from_utf8(&bytes).map_err(|_| "is not UTF-8".into()).and_then(parse);
    parsed.map_err(|problem| Error::malformed(path.display(), problem))
}
