//! Reads and parses the configuration file, and names the file in each error.

use std::{fmt::Display, fs::File, io::Read, path::Path};

use serde::de::DeserializeOwned;

use super::yaml;
use crate::error::UsageError;

pub(super) fn parse<T: DeserializeOwned + Default + Send>(
    path: &Path,
    text: &str,
) -> Result<T, UsageError> {
    yaml::parse(text).map_err(|problem| UsageError(format!("{}: {problem}", path.display())))
}

pub(super) fn read(path: &Path) -> Result<String, UsageError> {
    let invalid = |problem: &dyn Display| UsageError(format!("{}: {problem}", path.display()));
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes));
    if read.map_err(|error| invalid(&error))? as u64 > MAX_FILE_SIZE {
        return Err(invalid(&"it is larger than the limit of 4 MiB"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let lines =
            error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n');
        invalid(&format_args!("line {}: this is not UTF-8; save the file as UTF-8", lines.count()))
    })
}

const MAX_FILE_SIZE: u64 = 4 << 20;
