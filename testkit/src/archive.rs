//! Builds and compresses tar archives.

use std::io::Write;

use tar::{Builder, EntryType, Header};

/// Builds a tar archive. Names of up to 100 bytes are written unchanged, even with `./` or `..`.
/// `name -> target` is a symlink, `name => target` a hard link, and `name/` a directory.
pub fn tar(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    for (name, contents) in entries {
        let (kind, name, target) = match (name.split_once(" -> "), name.split_once(" => ")) {
            (Some((name, target)), _) => (EntryType::Symlink, name, target),
            (_, Some((name, target))) => (EntryType::Link, name, target),
            _ if name.ends_with('/') => (EntryType::Directory, *name, ""),
            _ => (EntryType::Regular, *name, ""),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        header.set_link_name_literal(target).unwrap();
        if name.len() > 100 {
            builder.append_data(&mut header, name, *contents).unwrap();
            continue;
        }
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_cksum();
        builder.append(&header, *contents).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}
