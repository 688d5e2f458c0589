//! Streaming validation, mostly compared with wasmparser's validation of the whole module.

use std::io::{self, Read};

use larder_cache::Error;
use larder_testkit::{
    fuzz,
    wasm::{leb, padded, plugin, section, wat},
};
use wasmparser::{Validator, WasmFeatures};

use crate::Fixture;

const HEADER: &[u8] = b"\0asm\x01\0\0\0";
const COMPONENT_HEADER: &[u8] = b"\0asm\x0d\0\x01\0";

const EVERY_SECTION: &str = r#"
    (type $t (func (param i32) (result i32)))
    (import "env" "base" (global $base i32))
    (table 2 funcref) (memory 1) (memory $second 1) (tag $oops)
    (global $g (mut i64) (i64.const 7))
    (export "double" (func $double)) (start $init)
    (elem (i32.const 0) $double $init)
    (func $double (type $t) (i32.add (local.get 0) (local.get 0)))
    (func $init (data.drop $passive) (drop (v128.const i64x2 1 2)))
    (data (i32.const 11) "\0b\00active")
    (data $passive "passive")
    (data (memory $second) (offset (i32.add (global.get $base) (i32.const 4))) "")
    (@custom "note" "anything")"#;

const SUMMED_OFFSET: &str = r#"(data (offset (i32.add (i32.const 1) (i32.const 2))) "a")"#;

fn samples() -> [Vec<u8>; 5] {
    let component = format!(
        r#"(component (core module {EVERY_SECTION}) (component (core module (func)) (type (record (field "a" u8))))
             (import "f" (func $f)) (export "g" (func $f)))"#
    );
    let tail_call = "(module (func $f (result i32) (return_call $f)) (func (drop (call $f))))";
    [
        plugin("v1"),
        wat(tail_call),
        wat(&format!("(module (memory 1) (func) {SUMMED_OFFSET})")),
        wat(&format!("(module {EVERY_SECTION})")),
        wat(&component),
    ]
}

/// A reader that returns only a few bytes at a time.
struct ShortReads<'a>(&'a [u8], fastrand::Rng);

impl Read for ShortReads<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.1.usize(1..100).min(buffer.len());
        self.0.read(&mut buffer[..count])
    }
}

#[track_caller]
fn assert_agrees(fixture: &Fixture, bytes: &[u8], seed: u64) -> bool {
    let whole = Validator::new_with_features(WasmFeatures::all()).validate_all(bytes).map(drop);
    let streamed = fixture.store.stage(ShortReads(bytes, fastrand::Rng::with_seed(seed)));
    assert_eq!(streamed.is_ok(), whole.is_ok(), "{streamed:?}, {whole:?}, {bytes:02x?}");
    assert!(matches!(streamed, Ok(_) | Err(Error::Invalid { .. })), "{streamed:?}");
    whole.is_ok()
}

#[test]
fn streaming_agrees_with_whole_validation_on_every_prefix() {
    let fixture = Fixture::new(|_| {});
    for sample in samples() {
        assert!(assert_agrees(&fixture, &sample, 0));
        for length in 0..sample.len() {
            assert_agrees(&fixture, &sample[..length], length as u64);
        }
    }
    assert!(fixture.files_in("tmp").is_empty());
}

#[test]
fn fuzz_streaming_agrees_with_whole_validation() {
    let (fixture, samples) = (Fixture::new(|_| {}), samples());
    let mut outcomes = [0, 0];
    for mut case in fuzz::cases(6000) {
        let sample = case.pick(&samples);
        let bytes = case.mutate(&sample, &["\x01", "\x04", "\x0a", "\x0b", "\x0c"]);
        outcomes[usize::from(assert_agrees(&fixture, &bytes, case.u64(..)))] += 1;
    }
    assert!(outcomes.iter().all(|count| *count > 100), "{outcomes:?}");
}

#[test]
fn the_first_invalid_function_is_reported_whichever_thread_finds_it() {
    const NOP: u8 = 0x01;
    const ADD: u8 = 0x6a;
    // The functions fill many batches, and the one at index 60 is too large for a batch.
    let module = |invalid: &[usize]| {
        let bodies = (0..120).flat_map(|index| {
            let last = if invalid.contains(&index) { ADD } else { NOP };
            let nops = vec![NOP; if index == 60 { 600_000 } else { 10_000 }];
            let body = [&[0][..], &nops, &[last, 0x0b]].concat();
            [leb(body.len()), body].concat()
        });
        let functions = section(3, &[&[120][..], &[0; 120]].concat());
        let code = section(10, &[120].into_iter().chain(bodies).collect::<Vec<_>>());
        [HEADER, &section(1, b"\x01\x60\0\0"), &functions, &code].concat()
    };
    let fixture = Fixture::new(|_| {});
    assert!(fixture.store.stage(&module(&[])[..]).is_ok());
    for invalid in [&[0][..], &[119], &[60], &[9, 10, 100], &[59, 60], &[60, 61]] {
        let bytes = module(invalid);
        let expected = Validator::new().validate_all(&bytes).map(drop).unwrap_err().offset();
        // The extra byte is a broken section. That later error must not be reported instead.
        let error = fixture.store.stage(&[&bytes[..], &[99]].concat()[..]).unwrap_err();
        assert!(matches!(error, Error::Invalid { offset, .. } if offset == expected), "{error}");
    }
}

#[test]
fn the_offset_of_an_error_counts_skipped_sections() {
    let broken = wat("(module (func i32.add))");
    let bytes = [HEADER, &section(0, &[0; 300_000]), &broken[8..]].concat();
    let expected = Validator::new().validate_all(&bytes).map(drop).unwrap_err();
    let error = Fixture::new(|_| {}).store.stage(&bytes[..]).unwrap_err();
    assert!(
        matches!(&error, Error::Invalid { offset, .. } if *offset == expected.offset()),
        "{error}"
    );
}

#[test]
fn data_and_custom_sections_may_exceed_what_is_ever_buffered() {
    let segment = [&[1, 1][..], &leb(17 << 20), &vec![7; 17 << 20]].concat();
    let bytes = [HEADER, &section(11, &segment), &section(0, &vec![0; 17 << 20])].concat();
    assert_eq!(Fixture::new(|_| {}).put("big", &bytes).unwrap().size, bytes.len() as u64);
}

#[test]
fn a_section_that_must_be_buffered_has_a_limit() {
    let bytes = [HEADER, &section(1, &vec![0; 17 << 20])].concat();
    assert!(matches!(Fixture::new(|_| {}).put("types", &bytes), Err(Error::PartTooLarge { .. })));
}

#[test]
fn nesting_has_a_limit() {
    let nested = |depth| {
        (0..depth).fold(COMPONENT_HEADER.to_vec(), |inner, _| {
            [COMPONENT_HEADER, &section(4, &inner)].concat()
        })
    };
    let fixture = Fixture::new(|_| {});
    fixture.put("deep", &nested(100)).unwrap();
    assert!(fixture.put("deeper", &nested(101)).unwrap_err().to_string().contains("nest"));
}

#[test]
fn the_size_limit_is_exact_and_ends_an_endless_stream() {
    let module = padded("v1", 5000);
    let fixture = Fixture::new(|limits| limits.max_module_size = module.len() as u64);
    fixture.put("fits", &module).unwrap();
    assert!(matches!(fixture.put("over", &padded("v1", 5001)), Err(Error::TooLarge { .. })));
    assert!(matches!(
        fixture.store.stage(HEADER.chain(io::repeat(0))),
        Err(Error::TooLarge { .. })
    ));
}
