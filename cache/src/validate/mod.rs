//! Full validation of a module or component, in memory that does not grow with it.
//!
//! wasmparser wants each section whole, and data and debug sections can be
//! most of a module. So the framing is done here. Code is fed to it one
//! function at a time, data segments without their contents, and custom
//! sections, which have no bearing on validity, not at all.

mod data;
mod functions;
mod input;

use wasmparser::{BinaryReader, Chunk, Parser, Payload, ValidPayload, Validator, WasmFeatures};

use self::{
    functions::{Functions, PLAIN},
    input::{Fill, Input},
};
use crate::Error;

/// Accepts every feature, since which ones a proxy supports is the proxy's matter. Returns whether
/// the code is plain, which comes free here and would otherwise take a second pass.
pub(crate) fn validate<'a>(fill: &'a mut Fill<'a>) -> Result<bool, Error> {
    let mut input = Input::new(fill);
    functions::validate(|functions| {
        let validator = Validator::new_with_features(WasmFeatures::all());
        let plain = Some(Validator::new_with_features(PLAIN));
        binary(&mut input, &mut Checker { validator, plain, functions }, TO_THE_END, 0)
    })
}

/// One module or component, which ends at `end`.
fn binary(
    input: &mut Input<'_>,
    checker: &mut Checker<'_, '_, '_>,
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
    checker.feed(&mut parser, header, start)?;
    input.take(8)?;

    while let Some(&id) = input.peek(1, end)?.first() {
        let section = Frame::peek(input, 1, end)?;
        match id {
            CUSTOM => custom_section(input, &section)?,
            CODE if !is_component => code_section(input, checker, &mut parser, &section)?,
            DATA if !is_component => {
                checker.feed(
                    &mut parser,
                    &data::without_contents(input, &section)?,
                    section.start,
                )?;
            }
            NESTED_MODULE | NESTED_COMPONENT if is_component => {
                checker.feed(&mut parser, input.take(section.header)?, section.start)?;
                binary(input, checker, section.end, depth + 1)?;
            }
            _ => checker.feed(&mut parser, section.take(input, "a section")?, section.start)?,
        }
    }
    if end != TO_THE_END {
        input.skip_to(end)?;
    }
    checker.feed(&mut parser, &[], input.position())
}

fn custom_section(input: &mut Input<'_>, section: &Frame) -> Result<(), Error> {
    input.take(section.header)?;
    let name = Frame::peek(input, 0, section.end)?;
    BinaryReader::new(name.take(input, "a section's name")?, name.start)
        .read_string()
        .map_err(malformed)?;
    input.skip_to(section.end)
}

fn code_section(
    input: &mut Input<'_>,
    checker: &mut Checker<'_, '_, '_>,
    parser: &mut Parser,
    section: &Frame,
) -> Result<(), Error> {
    let (count, header) = peek_number(input, section.header, section.end)?;
    checker.feed(parser, input.take(header)?, section.start)?;
    for _ in 0..count {
        let function = Frame::peek(input, 0, section.end)?;
        checker.feed(parser, function.take(input, "a function")?, function.start)?;
    }
    section.expect_end(input)
}

/// Something that declares its own length: a section, a function, a name, a segment's contents.
struct Frame {
    start: u64,
    /// The bytes up to and including the length.
    header: usize,
    end: u64,
}

impl Frame {
    /// The length stands `lead` bytes ahead.
    fn peek(input: &mut Input<'_>, lead: usize, outer_end: u64) -> Result<Self, Error> {
        let start = input.position();
        let (length, header) = peek_number(input, lead, outer_end)?;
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
                // Garbage often claims such a length, and then the stream ends first.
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

/// The LEB128 number that stands `lead` bytes ahead, and how far ahead it ends.
fn peek_number(input: &mut Input<'_>, lead: usize, end: u64) -> Result<(u32, usize), Error> {
    let start = input.position();
    let mut reader = BinaryReader::new(input.peek(lead + 5, end)?, start);
    reader.read_bytes(lead).map_err(malformed)?;
    Ok((reader.read_var_u32().map_err(malformed)?, reader.current_position()))
}

struct Checker<'a, 'scope, 'env> {
    validator: Validator,
    /// Follows the declarations while they are plain. Only then is what is valid as plain code
    /// sure to be valid with every feature.
    plain: Option<Validator>,
    functions: &'a mut Functions<'scope, 'env>,
}

impl Checker<'_, '_, '_> {
    /// Validates one whole item, which stands at `position` in the stream. No bytes mean the end.
    fn feed(&mut self, parser: &mut Parser, item: &[u8], position: u64) -> Result<(), Error> {
        // The parser's offsets lag by what it was not shown.
        let lag = position.wrapping_sub(parser.offset());
        let placed =
            |error: wasmparser::Error| invalid(error.message(), error.offset().wrapping_add(lag));
        // Told that no more bytes come, the parser fails rather than ask for them.
        let Chunk::Parsed { payload, .. } = parser.parse(item, true).map_err(placed)? else {
            return Ok(());
        };
        if matches!(payload, Payload::CodeSectionStart { .. }) {
            self.plain = None;
        }
        if self.plain.take_if(|plain| plain.payload(&payload).is_err()).is_some() {
            self.functions.expect_any_feature();
        }
        if let ValidPayload::Func(function, body) =
            self.validator.payload(&payload).map_err(placed)?
        {
            self.functions.add(function, body.as_bytes(), body.range().start.wrapping_add(lag))?;
        }
        Ok(())
    }
}

fn invalid(reason: impl Into<String>, offset: u64) -> Error {
    Error::Invalid { reason: reason.into(), offset }
}

fn malformed(error: wasmparser::Error) -> Error {
    invalid(error.message(), error.offset())
}

const CUSTOM: u8 = 0;
const NESTED_MODULE: u8 = 1;
const NESTED_COMPONENT: u8 = 4;
const CODE: u8 = 10;
const DATA: u8 = 11;

const TO_THE_END: u64 = u64::MAX;
const MAX_NESTING: usize = 100;
/// Twice the largest function that any engine accepts.
const MAX_PART: u64 = 16 << 20;
