//! Reads a tar stream as an image layer, looking for modules and whiteouts.

use std::{
    cell::Cell,
    io::{self, Read},
};

use larder_cache::{ArchiveEntry, Digest, Packaging, Staged};
use tar::{Archive, EntryType};

use super::{
    BodyConsumer, Layer, LayerReader,
    layer::{LimitedReader, stream_error},
    search::Candidate,
};
use crate::error::{Code, Error, printable};

pub(super) fn read(
    reader: &LayerReader,
    bytes: &mut dyn Read,
    layer: &mut Layer,
) -> Result<(), Error> {
    // `tar` holds long names and extended headers in memory, whatever their size.
    let left = Cell::new(MAX_HEADERS);
    let limit_error = too_large(format!("an entry has more than {MAX_HEADERS} bytes of headers"));
    let mut archive = Archive::new(LimitedReader { bytes, left: &left, limit_error });
    for entry in archive.entries().map_err(stream_error)? {
        let mut entry = entry.map_err(stream_error)?;
        left.set(u64::MAX);
        let remaining = layer.budget.entries.checked_sub(1);
        layer.budget.entries =
            remaining.ok_or_else(|| too_large("there are more than 250,000 entries".into()))?;
        if entry.path_bytes().len() > MAX_PATH {
            return Err(too_large(format!("an entry's name is longer than {MAX_PATH} bytes")));
        }
        reader.check_size(entry.size())?;
        let path = normalised_path(&String::from_utf8_lossy(&entry.path_bytes()));
        let module = visit(reader, &path, &mut entry, layer)?;
        record_if_first(&mut layer.packaging, &path, module);
        // Let `tar` skip a sparse file, since reading its holes would escape the size limits.
        if entry.header().entry_type() != EntryType::GNUSparse {
            io::copy(&mut entry, &mut io::sink()).map_err(stream_error)?;
            left.set(MAX_HEADERS);
        } else {
            left.set(
                MAX_HEADERS.saturating_add(entry.header().entry_size().map_err(stream_error)?),
            );
        }
    }
    Ok(())
}

/// Returns the entry's digest, if it was staged as a module.
fn visit(
    reader: &LayerReader,
    path: &str,
    entry: &mut tar::Entry<'_, impl Read>,
    layer: &mut Layer,
) -> Result<Option<Digest>, Error> {
    let mut module = None;
    let (dir, name) = path.rsplit_once('/').unwrap_or(("", path));
    let kind = entry.header().entry_type();
    // macOS adds a `._` twin to files with extended attributes.
    let is_module = name.ends_with(".wasm") && !name.starts_with("._");

    layer.whiteouts.add_directory(if kind.is_dir() { path } else { dir });
    if name == ".wh..wh..opq" {
        layer.whiteouts.hide(dir);
    } else if let Some(deleted) = name.strip_prefix(".wh.") {
        layer.whiteouts.hide(&normalised_path(&format!("{dir}/{deleted}")));
    } else if !(kind.is_dir() || kind.is_pax_global_extensions() || path.is_empty()) {
        layer.whiteouts.hide(path);
        if reader.above.hides(path) {
            return Ok(None);
        }
        let link =
            entry.link_name_bytes().map(|target| String::from_utf8_lossy(&target).into_owned());
        let candidate = match (kind, link) {
            _ if !is_module => None,
            (EntryType::Symlink, Some(target)) if !target.starts_with('/') => {
                Some(Candidate::Link(normalised_path(&format!("{dir}/{target}"))))
            }
            (EntryType::Symlink | EntryType::Link, Some(target)) => {
                Some(Candidate::Link(normalised_path(&target)))
            }
            (EntryType::Regular | EntryType::Continuous, _) if layer.found.wants(path) => {
                let staged = reader.stage(entry)?;
                module = staged.as_ref().ok().map(Staged::digest);
                Some(Candidate::File(staged))
            }
            (EntryType::Regular | EntryType::Continuous, _) => Some(Candidate::Unread),
            _ => None,
        };
        match candidate {
            Some(candidate) => layer.found.add_candidate(path, candidate),
            None => layer.found.add_other(path),
        }
    }
    Ok(module)
}

fn record_if_first(packaging: &mut Packaging, path: &str, module: Option<Digest>) {
    let describe = || {
        let mut entry = ArchiveEntry::default();
        (entry.path, entry.module) = (printable(&format!("/{path}"), 120), module);
        entry
    };
    packaging.first_entry.get_or_insert_with(describe);
    if path.rsplit('/').next() == Some("plugin.wasm") {
        packaging.first_plugin_wasm.get_or_insert_with(describe);
    }
}

/// The path without `.`, `..` or a leading slash.
pub(crate) fn normalised_path(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

fn too_large(problem: String) -> Error {
    Error::new(Code::TooLarge, format!("unpacking: {problem}; publish the module alone"))
}

const MAX_HEADERS: u64 = 1 << 20;
const MAX_PATH: usize = 4096;
