//! Compares and writes JSON files that may be large, without holding their text in memory.

use std::{
    fs::File,
    io::{self, BufWriter},
    path::Path,
};

use larder_cache::Hasher;
use serde::Serialize;

/// Whether the file has exactly what [`write`] would write.
pub(crate) fn has_contents(path: &Path, value: &impl Serialize) -> bool {
    let (mut found, mut wanted) = (Hasher::default(), Hasher::default());
    File::open(path).and_then(|mut file| io::copy(&mut file, &mut found)).is_ok()
        && serde_json::to_writer_pretty(&mut wanted, value).is_ok()
        && found.finish() == wanted.finish()
}

/// Writes the value, and syncs the file to disk.
pub(crate) fn write(file: File, value: &impl Serialize) -> io::Result<()> {
    let mut writer = BufWriter::new(file);
    serde_json::to_writer_pretty(&mut writer, value)?;
    writer.into_inner()?.sync_all()
}
