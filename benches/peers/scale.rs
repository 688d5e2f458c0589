use larder_testkit::wasm::{leb, section};

const FUNCTION: u8 = 3;
const CODE: u8 = 10;
const DATA: u8 = 11;

/// A valid module with ten times the functions and ten times the data.
pub(crate) fn tenfold(module: &[u8]) -> Vec<u8> {
    let (header, mut rest) = module.split_at(8);
    let mut scaled = header.to_vec();
    while let Some((&id, tail)) = rest.split_first() {
        let (length, tail) = number(tail);
        let contents;
        (contents, rest) = tail.split_at(length);
        let (count, items) = number(contents);
        scaled.extend(section(
            id,
            &match id {
                FUNCTION | CODE => [leb(count * 10), items.repeat(10)].concat(),
                // One more segment, a passive one, since their number has a limit.
                DATA => {
                    [leb(count + 1), items.to_vec(), vec![1], leb(items.len() * 9), items.repeat(9)]
                        .concat()
                }
                _ => contents.to_vec(),
            },
        ));
    }
    scaled
}

fn number(bytes: &[u8]) -> (usize, &[u8]) {
    let (digits, rest) = bytes.split_at(1 + bytes.iter().take_while(|byte| **byte >= 0x80).count());
    (digits.iter().rev().fold(0, |number, digit| number << 7 | usize::from(digit & 0x7f)), rest)
}
