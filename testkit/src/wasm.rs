//! Modules to test with.

use crate::cases::{call, complete, on};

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

/// A plugin that logs the first 8 bytes of its configuration, and puts them into the header
/// `x-plugin` after `release`. It refuses a configuration that starts with `!`, and traps if its VM
/// is configured twice.
pub fn echoing(release: char) -> Vec<u8> {
    let configure = format!(
        "(if (global.get $is_configured) (then unreachable)) (global.set $is_configured (i32.const 1))
         (drop {}) (i64.store (i32.const 17) (i64.load (i32.const 4096))) (drop {})
         (if (i32.eq (i32.load8_u (i32.const 17)) (i32.const 33)) (then (return (i32.const 0))))",
        call("proxy_get_buffer_bytes 7 0 8 200 204"),
        call("proxy_log 0 17 8"),
    );
    complete(&format!(
        r#"(global $is_configured (mut i32) (i32.const 0))
           (data (i32.const 0) "x-plugin") (data (i32.const 16) "{release}") {} {}"#,
        on("configure", &configure),
        on(
            "response_headers",
            &format!("(drop {})", call("proxy_add_header_map_value 2 0 8 16 9"))
        ),
    ))
}

/// What is wrong with a [`guard`]. Each fault needs a request that no trial sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// These four need the request header `x-break-<name>`.
    TrapsOnRequest,
    TrapsOnResponse,
    TrapsInTimer,
    Spins,
    /// It answers 403 if `authorization` is as short as a user's is in tests.
    LocksUsersOut,
}

/// A plugin that answers 401 unless a request has `authorization`, and adds the response header
/// `x-<name>: <label>`. The first 8 bytes of a configuration go into `x-key`. It traps if its VM is
/// configured twice.
pub fn guard(name: &str, label: &str, fault: Fault) -> Vec<u8> {
    let has = |header: String| {
        format!("(i32.eqz {})", call(&format!("proxy_get_header_map_value 0 {header} 200 204")))
    };
    let refuse = |status: u16| {
        format!(
            "(drop {}) (return (i32.const 1))",
            call(&format!("proxy_send_local_response {status} 0 0 0 0 0 0 -1"))
        )
    };
    let only = |own: Fault, condition: &str, code: &str| match own == fault {
        true => format!("(if {condition} (then {code}))"),
        false => String::new(),
    };
    let is_broken = "(global.get $is_broken)";
    let configure = "(if (global.get $is_configured) (then unreachable)) (global.set $is_configured (i32.const 1))".to_owned()
        + &format!("(if (local.get 1) (then (drop {}) (i64.store (i32.const 56) (i64.load (i32.const 4096)))))", call("proxy_get_buffer_bytes 7 0 8 200 204"))
        + &only(Fault::TrapsInTimer, "(i32.const 1)", &format!("(drop {})", call("proxy_set_tick_period_milliseconds 20")));
    let request = [
        format!(
            "(if {} (then (global.set $is_broken (i32.const 1))))",
            has(format!("16 {}", name.len() + 8))
        ),
        only(Fault::TrapsOnRequest, is_broken, "unreachable"),
        only(Fault::Spins, is_broken, "(loop $again (br $again))"),
        format!("(if (i32.eqz {}) (then {}))", has("0 13".into()), refuse(401)),
        only(
            Fault::LocksUsersOut,
            "(i32.lt_u (i32.load (i32.const 204)) (i32.const 9))",
            &refuse(403),
        ),
    ];
    let add_header =
        format!("proxy_add_header_map_value 2 64 {} 128 {}", name.len() + 2, label.len());
    let response = only(Fault::TrapsOnResponse, is_broken, "unreachable")
        + &format!("(drop {})", call(&add_header))
        + &format!(
            "(if (i32.load (i32.const 56)) (then (drop {})))",
            call("proxy_add_header_map_value 2 48 5 56 8")
        );
    complete(&format!(
        r#"(global $is_configured (mut i32) (i32.const 0)) (global $is_broken (mut i32) (i32.const 0))
           (data (i32.const 0) "authorization") (data (i32.const 16) "x-break-{name}")
           (data (i32.const 48) "x-key") (data (i32.const 64) "x-{name}") (data (i32.const 128) "{label}") {} {} {} {}"#,
        on("configure", &configure),
        on("request_headers", &request.concat()),
        on("response_headers", &response),
        on("tick", &only(Fault::TrapsInTimer, is_broken, "unreachable")),
    ))
}

/// A plugin that traps on a response with no `content-type`, as a plugin's own refusal may be.
pub fn traps_on_refusals() -> Vec<u8> {
    let check =
        format!("(if {} (then unreachable))", call("proxy_get_header_map_value 2 0 12 200 204"));
    complete(&format!(r#"(data (i32.const 0) "content-type") {}"#, on("response_headers", &check)))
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
