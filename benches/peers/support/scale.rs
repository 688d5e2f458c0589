//! Larger modules, made from real ones.

use larder_testkit::wasm::{leb, section};

const FUNCTION: u8 = 3;
const CODE: u8 = 10;
const DATA: u8 = 11;

/// The same module with another digest.
pub(crate) fn numbered(module: &[u8], number: usize) -> Vec<u8> {
    [module, &section(0, format!("\x01n{number}").as_bytes())].concat()
}

pub(crate) fn to_size(module: &[u8], size: usize) -> Vec<u8> {
    let step = times(module, 2).len() - module.len();
    times(module, 1 + (size - module.len()).div_ceil(step))
}

/// A valid module with `factor` times the functions and the data.
pub(crate) fn times(module: &[u8], factor: usize) -> Vec<u8> {
    let (header, mut rest) = module.split_at(8);
    let mut scaled = header.to_vec();
    while let Some((&id, tail)) = rest.split_first() {
        let (length, tail) = read_leb128(tail);
        let contents;
        (contents, rest) = tail.split_at(length);
        let (count, items) = read_leb128(contents);
        scaled.extend(section(
            id,
            &match id {
                FUNCTION | CODE => [leb(count * factor), items.repeat(factor)].concat(),
                // Add the data as one passive segment, since the number of segments is limited.
                DATA => {
                    let more = items.repeat(factor - 1);
                    [leb(count + 1), items.to_vec(), vec![1], leb(more.len()), more].concat()
                }
                _ => contents.to_vec(),
            },
        ));
    }
    scaled
}

fn read_leb128(bytes: &[u8]) -> (usize, &[u8]) {
    let (digits, rest) = bytes.split_at(1 + bytes.iter().take_while(|byte| **byte >= 0x80).count());
    (digits.iter().rev().fold(0, |number, digit| number << 7 | usize::from(digit & 0x7f)), rest)
}
