//! Modules to test with.

/// A proxy-wasm plugin that sets the response header `x-plugin` to `label`.
pub fn plugin(label: &str) -> Vec<u8> {
    let length = label.len();
    wat(&format!(
        r#"(module
          (import "env" "proxy_add_header_map_value" (func $add (param i32 i32 i32 i32 i32) (result i32)))
          (memory (export "memory") 1)
          (data (i32.const 0) "x-plugin{label}")
          (func (export "proxy_abi_version_0_2_1"))
          (func (export "malloc") (param i32) (result i32) i32.const 1024)
          (func (export "proxy_on_context_create") (param i32 i32))
          (func (export "proxy_on_response_headers") (param i32 i32 i32) (result i32)
            (drop (call $add (i32.const 2) (i32.const 0) (i32.const 8) (i32.const 8) (i32.const {length})))
            i32.const 0))"#
    ))
}

/// A plugin with `size` more bytes, which do not compress.
pub fn padded(label: &str, size: usize) -> Vec<u8> {
    let mut contents = b"\x03pad".to_vec();
    contents.resize(4 + size, 0);
    fastrand::Rng::with_seed(size as u64).fill(&mut contents[4..]);
    [plugin(label), section(0, &contents)].concat()
}

pub fn wat(text: &str) -> Vec<u8> {
    wat::parse_str(text).unwrap()
}

pub fn section(id: u8, contents: &[u8]) -> Vec<u8> {
    [&[id][..], &leb(contents.len()), contents].concat()
}

pub fn leb(mut number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}
