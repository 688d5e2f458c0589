use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use crate::Error;

/// Kubernetes allows a Secret a quarter of this.
const MAX_FILE_SIZE: u64 = 4 << 20;

/// Reads a file and parses its text, naming the file in any error.
pub(crate) fn load<T>(
    path: &Path,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, Error> {
    let text = File::open(path)
        .and_then(|file| io::read_to_string(file.take(MAX_FILE_SIZE + 1)))
        .map_err(|cause| Error::Read { path: path.to_owned(), cause })?;
    let parsed = if text.len() as u64 > MAX_FILE_SIZE {
        Err("is larger than the limit of 4 MiB".to_owned())
    } else {
        parse(&text)
    };
    parsed.map_err(|problem| Error::Malformed { what: path.display().to_string(), problem })
}
