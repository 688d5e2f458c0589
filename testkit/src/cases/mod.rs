//! Modules for every rule of preflight, each with its expected verdict.

mod abi_table;
mod behaviour;
mod interface;
mod pauses;
mod versions;
mod vm_settings;
mod workers;

pub use self::{
    abi_table::{abi_functions, call, callbacks, restricted_calls},
    behaviour::behaviours,
    interface::interface_rules,
    versions::{EnvoyMinor, NEWEST, OLDER, version_differences},
    workers::{WAIT_FOR_BOTH_WORKERS, later_vms, races},
};
use crate::wasm::wat;

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub module: Vec<u8>,
    /// `pass`, or a verdict and a stage, such as `fail start`.
    pub expected: &'static str,
    /// Text that the report's reason must contain.
    pub words: String,
    pub setup: Setup,
}

/// How Envoy is configured for a case, and what its client should see.
#[derive(Clone, Default)]
pub struct Setup {
    pub configuration: &'static str,
    pub variable: Option<(&'static str, &'static str)>,
    pub vm_configuration: &'static str,
    pub vm_id: &'static str,
    pub allows_stop_iteration: bool,
    pub is_network: bool,
    /// How many workers Envoy has besides its first.
    pub more_workers: u8,
    /// The plugin pauses the traffic, so the client never gets the whole response.
    pub pauses: bool,
}

impl Case {
    /// A case whose module is built from `parts` by [`complete`].
    pub fn new(name: &str, parts: &str, expected: &'static str, words: &str) -> Self {
        Self::of(name, complete(parts), expected, words)
    }

    pub fn of(name: &str, module: Vec<u8>, expected: &'static str, words: &str) -> Self {
        Self { name: name.into(), module, expected, words: words.into(), setup: Setup::default() }
    }

    pub fn with(self, setup: Setup) -> Self {
        Self { setup, ..self }
    }
}

/// Builds a plugin from WAT fields. Adds the imports that the fields call as `$name`, and a memory,
/// an ABI marker and an allocator unless the fields mention one.
pub fn complete(parts: &str) -> Vec<u8> {
    let unless =
        |mention: &str, field: &'static str| if parts.contains(mention) { "" } else { field };
    wat(&format!(
        "(module {} {parts} {} {} {})",
        abi_table::imports_called_in(parts),
        unless("(memory ", r#"(memory (export "memory") 1)"#),
        unless("proxy_abi_version", r#"(func (export "proxy_abi_version_0_2_1"))"#),
        unless("alloc\"", r#"(func (export "malloc") (param i32) (result i32) i32.const 4096)"#),
    ))
}

/// The WAT of a callback of ABI 0.2.1 that runs `body` and then returns success or `Continue`.
pub fn on(callback: &str, body: &str) -> String {
    let name =
        if callback.starts_with('_') { callback.into() } else { format!("proxy_on_{callback}") };
    let row = callbacks().filter(|row| row.name == name).last().unwrap();
    let result = match callback {
        _ if row.results.is_empty() => "",
        "vm_start" | "configure" | "done" => "(i32.const 1)",
        _ => "(i32.const 0)",
    };
    format!(r#"(func ${callback} (export "{name}") {} {body} {result})"#, row.signature())
}

/// WAT that makes a host call, and traps unless it returns `status`.
fn expect(status: u32, text: &str) -> String {
    format!("(if (i32.ne {} (i32.const {status})) (then unreachable))", call(text))
}

/// WAT that traps unless the memory holds `byte` at `address`.
fn byte_is(address: u32, byte: u8) -> String {
    format!(
        "(if (i32.ne (i32.load8_u (i32.const {address})) (i32.const {byte})) (then unreachable))"
    )
}

const PASS: &str = "pass";
const FAIL_INTERFACE: &str = "fail interface";
