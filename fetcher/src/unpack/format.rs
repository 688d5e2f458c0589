//! Detects a format by its first bytes, and undoes compression.

use std::io::{self, BufRead, BufReader, Cursor, Read};

pub(super) enum Format {
    Wasm,
    Tar,
    /// Anything else, described so that it can follow "it is" in a message.
    Other(&'static str),
}

pub(super) struct Content<'a> {
    pub(super) format: Format,
    /// The compressions that were undone, outermost first.
    pub(super) compression: Vec<String>,
    pub(super) bytes: Box<dyn Read + 'a>,
}

pub(super) fn open<'a>(mut bytes: Box<dyn Read + 'a>) -> io::Result<Content<'a>> {
    let mut compression = Vec::new();
    loop {
        let depth = compression.len();
        let mut head = Vec::with_capacity(TAR_BLOCK);
        bytes.by_ref().take(TAR_BLOCK as u64).read_to_end(&mut head)?;
        let whole = Cursor::new(head.clone()).chain(bytes);
        bytes = match head[..] {
            [0x1f, 0x8b, ..] if depth < MAX_COMPRESSIONS => {
                compression.push("gzip".into());
                Box::new(Gunzip::new(BufReader::with_capacity(64 << 10, whole)))
            }
            // The second pattern is a zstd skippable frame, which may come first.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]
                if depth < MAX_COMPRESSIONS =>
            {
                compression.push("zstd".into());
                Box::new(zstd::Decoder::new(whole)?)
            }
            _ => {
                return Ok(Content { format: format(&head), compression, bytes: Box::new(whole) });
            }
        };
    }
}

pub(crate) fn is_html(bytes: &[u8]) -> bool {
    let head = String::from_utf8_lossy(&bytes[..bytes.len().min(TAR_BLOCK)]).to_ascii_lowercase();
    head.trim_start_matches('\u{feff}').trim_start().starts_with('<')
        && ["html", "<head", "<body", "<title", "<form", "<script", "<meta", "<h1"]
            .iter()
            .any(|tag| head.contains(tag))
}

fn format(head: &[u8]) -> Format {
    match head {
        [0, b'a', b's', b'm', ..] => Format::Wasm,
        _ if is_tar(head) => Format::Tar,
        _ if is_html(head) => Format::Other("an HTML page, perhaps a login page"),
        [] => Format::Other("empty"),
        [b'{' | b'[', ..] => Format::Other("JSON"),
        [b'<', ..] => Format::Other("XML"),
        [b'P', b'K', ..] => Format::Other("a zip archive"),
        [b'(', ..] | [b';', b';', ..] => Format::Other("WebAssembly text"),
        _ if head.starts_with(b"version https://git-lfs") => Format::Other("a Git LFS pointer"),
        _ => Format::Other("data of another kind"),
    }
}

/// Old archives have no magic number, but all have a checksum.
fn is_tar(head: &[u8]) -> bool {
    head.len() == TAR_BLOCK && {
        let mut header = tar::Header::from_byte_slice(head).clone();
        let stated = header.cksum().ok();
        header.set_cksum();
        stated.is_some() && stated == header.cksum().ok()
    }
}

/// Reads every member of a gzip stream, and ignores the zeros that `tar` pads it with on a pipe.
struct Gunzip<R>(Option<flate2::bufread::GzDecoder<R>>);

impl<R: BufRead> Gunzip<R> {
    fn new(bytes: R) -> Self {
        Self(Some(flate2::bufread::GzDecoder::new(bytes)))
    }
}

impl<R: BufRead> Read for Gunzip<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = self.0.as_mut().filter(|_| !buffer.is_empty()) {
            match member.read(buffer)? {
                0 if matches!(member.get_mut().fill_buf()?, [] | [0, ..]) => self.0 = None,
                0 => {
                    self.0 = self
                        .0
                        .take()
                        .map(|ended| flate2::bufread::GzDecoder::new(ended.into_inner()))
                }
                count => return Ok(count),
            }
        }
        Ok(0)
    }
}

const TAR_BLOCK: usize = 512;
/// A server may compress a `.tar.gz` once more.
const MAX_COMPRESSIONS: usize = 2;
