//! Validates a module or component as it streams in, in memory that does not grow with its size.
//!
//! wasmparser wants each section whole, and data and debug sections can be most of a module. So
//! this code splits the stream into sections itself. It gives wasmparser the code one function at a
//! time, and data segments without their contents. It skips custom sections, which do not affect
//! validity.

mod data;
mod functions;
mod input;

use wasmparser::{BinaryReader, Chunk, Parser, ValidPayload, Validator, WasmFeatures};

use self::{
    functions::Functions,
    input::{Fill, Input},
};
use crate::Error;

/// Accepts every Wasm feature, since proxies differ in which ones they support.
pub(crate) fn validate<'a>(fill: &'a mut Fill<'a>) -> Result<(), Error> {
    let mut input = Input::new(fill);
    functions::validate(|functions| {
        let validator = Validator::new_with_features(WasmFeatures::all());
        module_or_component(
            &mut input,
            &mut ItemValidator { validator, functions },
            END_OF_STREAM,
            0,
        )
    })
}

/// Validates one module or component, which ends at the offset `end`.
fn module_or_component(
    input: &mut Input<'_>,
    validator: &mut ItemValidator<'_, '_, '_>,
    end: u64,
    depth: usize,
) -> Result<(), Error> {
    let start = input.position();
    if depth > MAX_NESTING {
        return Err(invalid(format!("components nest more than {MAX_NESTING} deep"), start));
    }
    let mut parser = Parser::new(start);
    let header = input.peek(8, end)?;
    let is_component = Parser::is_component(header);
    if !header.starts_with(b"\0asm") {
        return Err(invalid("it does not start with the Wasm magic number", start));
    }
    validator.feed(&mut parser, header, start)?;
    input.take(8)?;

    while let Some(&id) = input.peek(1, end)?.first() {
        let section = Frame::peek(input, 1, end)?;
        match id {
            CUSTOM => custom_section(input, &section)?,
            CODE if !is_component => code_section(input, validator, &mut parser, &section)?,
            DATA if !is_component => {
                validator.feed(
                    &mut parser,
                    &data::without_contents(input, &section)?,
                    section.start,
                )?;
            }
            NESTED_MODULE | NESTED_COMPONENT if is_component => {
                validator.feed(&mut parser, input.take(section.header)?, section.start)?;
                module_or_component(input, validator, section.end, depth + 1)?;
            }
            _ => validator.feed(&mut parser, section.take(input, "a section")?, section.start)?,
        }
    }
    if end != END_OF_STREAM {
        input.skip_to(end)?;
    }
    validator.feed(&mut parser, &[], input.position())
}

fn custom_section(input: &mut Input<'_>, section: &Frame) -> Result<(), Error> {
    input.take(section.header)?;
    let name = Frame::peek(input, 0, section.end)?;
    BinaryReader::new(name.take(input, "a section's name")?, name.start)
        .read_string()
        .map_err(from_parser_error)?;
    input.skip_to(section.end)
}

fn code_section(
    input: &mut Input<'_>,
    validator: &mut ItemValidator<'_, '_, '_>,
    parser: &mut Parser,
    section: &Frame,
) -> Result<(), Error> {
    let (count, header) = peek_number(input, section.header, section.end)?;
    validator.feed(parser, input.take(header)?, section.start)?;
    for _ in 0..count {
        let function = Frame::peek(input, 0, section.end)?;
        validator.feed(parser, function.take(input, "a function")?, function.start)?;
    }
    section.expect_end(input)
}

/// Something that declares its own length: a section, a function, a name, a segment's contents.
struct Frame {
    start: u64,
    /// The size of the header, which ends with the length.
    header: usize,
    end: u64,
}

impl Frame {
    /// Reads the header without consuming it. The length comes after `skip` bytes.
    fn peek(input: &mut Input<'_>, skip: usize, outer_end: u64) -> Result<Self, Error> {
        let start = input.position();
        let (length, header) = peek_number(input, skip, outer_end)?;
        let end = start + header as u64 + u64::from(length);
        if end > outer_end {
            return Err(invalid("a part runs past the end of its section", start));
        }
        Ok(Self { start, header, end })
    }

    fn take<'a>(&self, input: &'a mut Input<'_>, part: &'static str) -> Result<&'a [u8], Error> {
        match self.end - self.start {
            size @ ..=MAX_PART => input.take(size as usize),
            _ => {
                // Bytes that are not Wasm often declare a huge length. Reading on reports them as
                // truncated.
                input.skip_to(self.start + MAX_PART)?;
                Err(Error::PartTooLarge { part, limit: MAX_PART })
            }
        }
    }

    fn expect_end(&self, input: &Input<'_>) -> Result<(), Error> {
        if input.position() != self.end {
            return Err(invalid("a section has bytes after its last item", input.position()));
        }
        Ok(())
    }
}

/// Reads the LEB128 number after `skip` bytes, without consuming anything. Also returns how many
/// bytes ahead the number ends.
fn peek_number(input: &mut Input<'_>, skip: usize, end: u64) -> Result<(u32, usize), Error> {
    let start = input.position();
    let mut reader = BinaryReader::new(input.peek(skip + 5, end)?, start);
    reader.read_bytes(skip).map_err(from_parser_error)?;
    Ok((reader.read_var_u32().map_err(from_parser_error)?, reader.current_position()))
}

struct ItemValidator<'a, 'scope, 'env> {
    validator: Validator,
    functions: &'a mut Functions<'scope, 'env>,
}

impl ItemValidator<'_, '_, '_> {
    /// Validates one whole item, which starts at `position` in the stream. An empty item means the
    /// end of the module.
    fn feed(&mut self, parser: &mut Parser, item: &[u8], position: u64) -> Result<(), Error> {
        // The parser's offsets do not count the bytes that were skipped.
        let skipped = position.wrapping_sub(parser.offset());
        let at_stream_offset = |error: wasmparser::Error| {
            invalid(error.message(), error.offset().wrapping_add(skipped))
        };
        // With `eof` set, the parser fails on an incomplete item and never asks for more bytes.
        let Chunk::Parsed { payload, .. } = parser.parse(item, true).map_err(at_stream_offset)?
        else {
            return Ok(());
        };
        if let ValidPayload::Func(function, body) =
            self.validator.payload(&payload).map_err(at_stream_offset)?
        {
            self.functions.add(
                function,
                body.as_bytes(),
                body.range().start.wrapping_add(skipped),
            )?;
        }
        Ok(())
    }
}

fn invalid(reason: impl Into<String>, offset: u64) -> Error {
    Error::Invalid { reason: reason.into(), offset }
}

fn from_parser_error(error: wasmparser::Error) -> Error {
    invalid(error.message(), error.offset())
}

const CUSTOM: u8 = 0;
const NESTED_MODULE: u8 = 1;
const NESTED_COMPONENT: u8 = 4;
const CODE: u8 = 10;
const DATA: u8 = 11;

const END_OF_STREAM: u64 = u64::MAX;
const MAX_NESTING: usize = 100;
/// Twice the largest function that any engine accepts.
const MAX_PART: u64 = 16 << 20;
