//! Strips the contents from a data section, so that the section is small enough to validate.

use wasmparser::{BinaryReader, ConstExpr};

use super::{DATA, Frame, Input, MAX_PART, from_parser_error, peek_number};
use crate::Error;

/// A segment's header is mostly its offset expression, which is one or two instructions in
/// practice.
const MAX_SEGMENT_HEADER: usize = 16 << 10;

/// Reads a data section, and returns the same section with every segment emptied.
/// What a segment holds has no bearing on validity.
pub(super) fn without_contents(input: &mut Input<'_>, section: &Frame) -> Result<Vec<u8>, Error> {
    input.take(section.header)?;
    let (count, width) = peek_number(input, 0, section.end)?;
    let mut body = input.take(width)?.to_vec();
    for _ in 0..count {
        let start = input.position();
        let reader = BinaryReader::new(input.peek(MAX_SEGMENT_HEADER, section.end)?, start);
        let header = segment_header(reader).map_err(from_parser_error)?;
        body.extend_from_slice(input.take(header)?);
        body.push(0);
        if body.len() as u64 > MAX_PART {
            return Err(Error::PartTooLarge { part: "the list of data segments", limit: MAX_PART });
        }
        let contents = Frame::peek(input, 0, section.end)?;
        input.skip_to(contents.end)?;
    }
    section.expect_end(input)?;

    // The id, and the length as LEB128 padded to five bytes.
    let length = [0, 7, 14, 21].map(|shift| (body.len() >> shift) as u8 | 0x80);
    Ok([&[DATA][..], &length, &[0], &body].concat())
}

/// The size of a segment's header, up to the length of the segment's contents.
fn segment_header(mut reader: BinaryReader<'_>) -> wasmparser::Result<usize> {
    const ACTIVE: u32 = 0;
    const ACTIVE_IN_MEMORY: u32 = 2;
    let flags = reader.read_var_u32()?;
    if flags == ACTIVE_IN_MEMORY {
        reader.read_var_u32()?;
    }
    if matches!(flags, ACTIVE | ACTIVE_IN_MEMORY) {
        reader.read::<ConstExpr<'_>>()?;
    }
    Ok(reader.current_position())
}
