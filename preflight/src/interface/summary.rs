//! Reads what the interface check needs from a module, one section or function at a time.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read, Seek},
};

use wasmparser::Parser;

use super::instructions::Instructions;

#[derive(Default)]
pub(super) struct ModuleSummary {
    /// The module without its code, data and custom sections.
    pub(super) declarations: Vec<u8>,
    pub(super) instructions: Instructions,
    pub(super) has_corrupt_names: bool,
}

impl ModuleSummary {
    /// Returns `None` for a component. The code and the name section are read only if `for_envoy`
    /// is set.
    pub(super) fn read(file: File, for_envoy: bool) -> io::Result<Option<Self>> {
        let mut input = BufReader::with_capacity(64 << 10, file);
        let mut summary = Self::default();
        append(&mut input, 8, &mut summary.declarations)?;
        if Parser::is_component(&summary.declarations) {
            return Ok(None);
        }
        let mut wants_names = for_envoy;
        while let Some(&id) = input.fill_buf()?.first() {
            input.consume(1);
            let size = read_leb128(&mut input)?;
            let mut section = input.by_ref().take(size);
            match id {
                TYPE..=EXPORT | TAG => {
                    summary.declarations.push(id);
                    // A length may be padded to five bytes.
                    let more = |index| if index < 4 { 0x80 } else { 0 };
                    let length =
                        (0..5).map(|index| (size >> (7 * index)) as u8 & 0x7f | more(index));
                    summary.declarations.extend(length);
                    append(&mut section, size, &mut summary.declarations)?;
                }
                CODE if for_envoy => read_code(&mut section, &mut summary.instructions)?,
                CUSTOM if wants_names && is_named(&mut section, b"name")? => {
                    wants_names = false;
                    summary.has_corrupt_names = match read_names(&mut section) {
                        Err(error) if is_malformed(&error) => true,
                        other => other.map(|()| false)?,
                    };
                }
                _ => {}
            }
            let unread = section.limit().cast_signed();
            Seek::seek_relative(&mut input, unread)?;
        }
        Ok(Some(summary))
    }
}

pub(super) fn is_malformed(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof)
}

fn read_code(section: &mut impl Read, instructions: &mut Instructions) -> io::Result<()> {
    let mut body = Vec::new();
    for _ in 0..read_leb128(section)? {
        let size = read_leb128(section)?;
        body.clear();
        append(section, size, &mut body)?;
        instructions.scan(&body);
    }
    Ok(())
}

fn is_named(section: &mut impl Read, wanted: &[u8]) -> io::Result<bool> {
    let (size, mut name) = (read_leb128(section)?, Vec::new());
    if size == wanted.len() as u64 {
        append(section, size, &mut name)?;
    }
    Ok(name == wanted)
}

/// Parses the name section as Envoy does. Envoy refuses a module if this fails.
fn read_names(section: &mut impl BufRead) -> io::Result<()> {
    const FUNCTION_NAMES: u8 = 1;
    while let Some(&id) = section.fill_buf()?.first() {
        section.consume(1);
        let size = read_leb128(section)?;
        if id != FUNCTION_NAMES {
            skip(section, size)?;
            continue;
        }
        let mut names = section.take(size);
        for _ in 0..read_leb128(&mut names)? {
            let (_index, length) = (read_leb128(&mut names)?, read_leb128(&mut names)?);
            skip(&mut names, length)?;
        }
        if names.limit() > 0 {
            return Err(ErrorKind::InvalidData.into());
        }
    }
    Ok(())
}

fn append(input: &mut impl Read, size: u64, bytes: &mut Vec<u8>) -> io::Result<()> {
    if bytes.len() as u64 + size > MAX_BUFFERED {
        let reason = "its declarations, or one of its functions, are over the limit of 16 MiB";
        return Err(io::Error::new(ErrorKind::InvalidData, reason));
    }
    let start = bytes.len();
    bytes.resize(start + size as usize, 0);
    input.read_exact(&mut bytes[start..])
}

fn skip(input: &mut impl Read, size: u64) -> io::Result<()> {
    let skipped = io::copy(&mut input.take(size), &mut io::sink())?;
    if skipped == size { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

fn read_leb128(input: &mut impl Read) -> io::Result<u64> {
    let mut number = 0;
    for shift in [0, 7, 14, 21, 28] {
        let mut byte = [0];
        input.read_exact(&mut byte)?;
        number |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(number);
        }
    }
    Err(ErrorKind::InvalidData.into())
}

const CUSTOM: u8 = 0;
const TYPE: u8 = 1;
const EXPORT: u8 = 7;
const CODE: u8 = 10;
const TAG: u8 = 13;

const MAX_BUFFERED: u64 = 16 << 20;
