//! Cases for each row of preflight's table of ABI functions.

use super::{Case, EnvoyMinor, FAIL_INTERFACE, PASS, on};

pub struct Row {
    place: &'static str,
    pub name: &'static str,
    pub params: &'static str,
    pub results: &'static str,
    abis: &'static str,
    traits: &'static str,
}

impl Row {
    pub(super) fn signature(&self) -> String {
        format!("(param {}) (result {})", self.params, self.results)
    }

    fn wrong_signature(&self) -> String {
        format!("(param {} f32) (result {})", self.params, self.results)
    }

    fn is_in(&self, abi: &str) -> bool {
        self.abis.is_empty() || self.abis.contains(abi)
    }

    fn latest_abi(&self) -> &'static str {
        ABIS.into_iter().rfind(|abi| self.is_in(abi)).unwrap()
    }

    fn modules(&self) -> &'static [&'static str] {
        if self.place == "wasi" { &["wasi_snapshot_preview1", "wasi_unstable"] } else { &["env"] }
    }

    fn import(&self, module: &str, signature: &str) -> String {
        format!(r#"(import "{module}" "{}" (func {signature}))"#, self.name)
    }

    fn export(&self, signature: &str) -> String {
        let returns_true = ["proxy_on_vm_start", "proxy_on_configure"].contains(&self.name);
        let result =
            format!("(i32.const {})", u8::from(returns_true)).repeat(self.results.len().min(1));
        format!(r#"(func (export "{}") {signature} {result})"#, self.name)
    }

    /// The version of Envoy that a trait names, such as 39 for `since:1.39`.
    pub(super) fn version_of(&self, name: &str) -> Option<EnvoyMinor> {
        let prefix = format!("{name}:1.");
        self.traits.split(' ').find_map(|word| word.strip_prefix(&prefix)?.parse().ok())
    }

    fn exists_in(&self, envoy: EnvoyMinor) -> bool {
        self.version_of("since").is_none_or(|first| envoy >= first)
    }

    fn is_allowed_in(&self, place: &str, envoy: EnvoyMinor) -> bool {
        self.traits.contains(place) && self.version_of(place).is_none_or(|first| envoy >= first)
    }

    pub(super) fn call_with_zeros(&self) -> String {
        let zeros = " 0".repeat(self.params.split_whitespace().count());
        call(&format!("{}{zeros}", self.name))
            + if self.results.is_empty() { " " } else { " drop " }
    }
}

/// For each ABI, a module with all of its functions. For each function, modules that get it wrong.
pub fn abi_functions(envoy: EnvoyMinor) -> Vec<Case> {
    let imports = || imports().filter(|row| row.exists_in(envoy));
    let callbacks = || callbacks().filter(|row| row.exists_in(envoy));
    let mut cases = Vec::new();
    for abi in ABIS {
        let imports = imports().filter(|row| row.is_in(abi)).flat_map(|row| {
            row.modules().iter().map(move |module| row.import(module, &row.signature()))
        });
        let exports =
            callbacks().filter(|row| row.is_in(abi)).map(|row| row.export(&row.signature()));
        let parts: String = imports.chain(exports).chain([marker(abi)]).collect();
        cases.push(Case::new(&format!("all of {abi}"), &parts, PASS, ""));
    }
    for row in imports() {
        for module in row.modules() {
            let parts = row.import(module, &row.wrong_signature()) + &marker(row.latest_abi());
            let words = format!("{module}.{} has the signature", row.name);
            cases.push(Case::new(
                &format!("mistyped {module}.{}", row.name),
                &parts,
                FAIL_INTERFACE,
                &words,
            ));
        }
        for abi in ABIS.into_iter().filter(|abi| !row.is_in(abi)) {
            let parts = row.import("env", &row.signature()) + &marker(abi);
            cases.push(Case::new(
                &format!("{} in {abi}", row.name),
                &parts,
                FAIL_INTERFACE,
                "belongs to",
            ));
        }
    }
    for row in callbacks() {
        let reactor = if row.name.contains("main") { on("_initialize", "") } else { String::new() };
        let parts = row.export(&row.wrong_signature()) + &reactor + &marker(row.latest_abi());
        let parts = parts + if row.name.ends_with("allocate") { r#"(; no malloc" ;)"# } else { "" };
        let words = format!("{} has the signature", row.name);
        cases.push(Case::new(&format!("mistyped {}", row.name), &parts, FAIL_INTERFACE, &words));
        for abi in ABIS.into_iter().filter(|abi| !row.is_in(abi)) {
            let replaced = callbacks().any(|other| other.name == row.name && other.is_in(abi));
            let (signature, expected) = if replaced {
                (row.signature(), FAIL_INTERFACE)
            } else {
                (row.wrong_signature(), PASS)
            };
            let parts = row.export(&signature) + &marker(abi);
            cases.push(Case::new(&format!("{} in {abi}", row.name), &parts, expected, ""));
        }
    }
    cases
}

/// Each import, called from an entry point and from the allocator.
pub fn restricted_calls(envoy: EnvoyMinor) -> Vec<Case> {
    let mut cases = Vec::new();
    for (place, wrap, expected) in PLACES {
        let (allowed, forbidden): (Vec<_>, _) = imports()
            .filter(|row| row.exists_in(envoy))
            .partition(|row| row.is_allowed_in(place, envoy));
        let body: String = allowed.iter().map(Row::call_with_zeros).collect();
        cases.push(Case::new(&format!("all that the {place} may call"), &wrap(&body), PASS, ""));
        for row in forbidden {
            let parts = wrap(&row.call_with_zeros()) + &marker(row.latest_abi());
            cases.push(Case::new(
                &format!("{} in the {place}", row.name),
                &parts,
                expected,
                "Envoy",
            ));
        }
    }
    cases.iter_mut().for_each(|case| case.setup.configuration = "x");
    cases
}

/// A trait of the table, a function that puts code where the trait applies, and the expected result
/// of a call that is forbidden there.
type Place = (&'static str, fn(&str) -> String, &'static str);

pub(super) const PLACES: [Place; 2] =
    [("entry", in_entry_point, "fail start"), ("allocator", in_allocator, "fail configure")];

fn in_entry_point(body: &str) -> String {
    on("_initialize", body)
}

fn in_allocator(body: &str) -> String {
    format!(r#"(func (export "malloc") (param i32) (result i32) {body} i32.const 4096)"#)
        + &on("configure", &(call("proxy_get_buffer_bytes 7 0 1 0 4") + " drop"))
}

/// Turns `proxy_log 2 0 5` into WAT, which leaves the status on the stack.
pub fn call(text: &str) -> String {
    let (name, arguments) = text.split_once(' ').unwrap_or((text, ""));
    let row = imports().find(|row| row.name == name).unwrap();
    let arguments = row.params.split_whitespace().zip(arguments.split_whitespace());
    let arguments: String = arguments.map(|(ty, value)| format!("({ty}.const {value})")).collect();
    format!("(call ${name} {arguments})")
}

pub fn callbacks() -> impl Iterator<Item = Row> {
    table().filter(|row| row.place == "plugin")
}

pub(super) fn imports_called_in(parts: &str) -> String {
    let called = imports().filter(|row| parts.contains(&format!("(call ${} ", row.name)));
    called
        .map(|row| row.import(row.modules()[0], &format!("${} {}", row.name, row.signature())))
        .collect()
}

pub(super) fn marker(abi: &str) -> String {
    format!(r#"(func (export "proxy_abi_version_{}"))"#, abi.replace('.', "_"))
}

pub(super) fn imports() -> impl Iterator<Item = Row> {
    table().filter(|row| row.place != "plugin")
}

/// Reads preflight's own table, which the tests with real Envoy verify.
fn table() -> impl Iterator<Item = Row> {
    let lines = include_str!("../../../preflight/src/interface/abi/functions.txt").lines();
    lines.filter(|line| !line.starts_with('#')).map(|line| {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let [place, name, params, results, abis, traits] = cells[..] else { panic!("{line}") };
        Row { place, name, params, results, abis, traits }
    })
}

const ABIS: [&str; 3] = ["0.1.0", "0.2.0", "0.2.1"];
