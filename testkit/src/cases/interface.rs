//! Cases for the rules of the interface check, other than those about single ABI functions.

use super::{Case, FAIL_INTERFACE, PASS, abi_table::marker, call, complete, on};
use crate::wasm::{section, wat};

pub fn interface_rules() -> Vec<Case> {
    [markers_and_imports(), memories_and_tables(), features(), name_sections()].concat()
}

fn accepted(name: &str, parts: &str) -> Case {
    Case::new(name, parts, PASS, "")
}

fn refused(name: &str, parts: &str, words: &str) -> Case {
    Case::new(name, parts, FAIL_INTERFACE, words)
}

fn markers_and_imports() -> Vec<Case> {
    const NO_MARKER: &str = "(; proxy_abi_version ;)";
    const MALLOC: &str = r#"(func (export "malloc") (param i32) (result i32) i32.const 8)"#;
    let old_import = r#"(import "env" "proxy_continue_request" (func (result i32)))"#;
    let import = |from: &str, name: &str| format!(r#"(import "{from}" "{name}" (func))"#);
    vec![
        Case::of("component", wat("(component)"), FAIL_INTERFACE, "this is a component"),
        Case::of("empty", wat("(module)"), FAIL_INTERFACE, "not a proxy-wasm plugin"),
        refused("command", &(on("_start", "") + NO_MARKER), "this is a WASI command, not a plugin"),
        refused("unmarked", &(on("tick", "") + NO_MARKER), "no ABI marker"),
        refused("http-wasm", &(import("http_handler", "log") + NO_MARKER), "http-wasm"),
        refused("future ABI", &marker("0.3.0"), "ABI 0.3.0, which is unknown"),
        refused(
            "marker as a global",
            r#"(global (export "proxy_abi_version_0_2_1") i32 (i32.const 0))"#,
            "exports no function",
        ),
        accepted("marker of any type", r#"(func (export "proxy_abi_version_0_2_0") (param f32))"#),
        accepted("unknown marker first", &(marker("0.3.0") + &marker("0.2.1"))),
        accepted("first marker counts", &[old_import, &marker("0.1.0"), &marker("0.2.1")].concat()),
        refused(
            "second marker does not",
            &[old_import, &marker("0.2.1"), &marker("0.1.0")].concat(),
            "belongs to 0.1.0",
        ),
        refused("no allocator", r#"(; malloc" ;)"#, "no allocator"),
        accepted(
            "other allocator",
            r#"(; malloc" ;) (func (export "proxy_on_memory_allocate") (param i32) (result i32) i32.const 8)"#,
        ),
        accepted(
            "unused allocator",
            &format!(r#"{MALLOC} (func (export "proxy_on_memory_allocate"))"#),
        ),
        accepted(
            "unused _start",
            &(on("_initialize", "") + r#"(func (export "_start") (param i32))"#),
        ),
        accepted("unused main", r#"(func (export "main")) (func (export "__main_void"))"#),
        accepted("callback as a global", r#"(global (export "proxy_on_tick") i32 (i32.const 0))"#),
        refused(
            "patched import",
            &import("env", "proxy_redis_call"),
            "needs a patched proxy, see extraImports",
        ),
        refused(
            "right name, wrong module",
            r#"(import "wasi" "sched_yield" (func (result i32)))"#,
            "wasi.sched_yield",
        ),
        refused("wasm-bindgen", &import("__wbindgen_placeholder__", "x"), "JavaScript"),
        refused("GOOS=js", &import("gojs", "runtime.wasmExit"), "GOOS=wasip1"),
        refused("global import", r#"(import "env" "base" (global i32))"#, "the global env.base"),
        refused(
            "subtyped import",
            r#"(type (sub (func (result i32)))) (import "env" "proxy_done" (func (type 0)))"#,
            "subtyped",
        ),
    ]
}

fn memories_and_tables() -> Vec<Case> {
    let logs = on("vm_start", &(call("proxy_log 2 0 1") + " drop"));
    let imported = |what: &[&str]| -> String {
        what.iter()
            .enumerate()
            .map(|(index, what)| format!(r#"(import "any" "n{index}" ({what}))"#))
            .collect()
    };
    let exported = |ty: &str| format!(r#"(memory (export "m") {ty})"#);
    vec![
        refused("hidden memory", &format!("(memory 1) {logs}"), "neither exports nor imports"),
        accepted(
            "hidden memory that is not needed",
            &format!("(memory 1) {}", on("tick", &(call("proxy_done") + " drop"))),
        ),
        accepted("imported memory", &(imported(&["memory 1"]) + &logs)),
        accepted("64-bit memory", &(exported("i64 1") + &logs)),
        accepted("two memories", &(exported("1") + "(memory 1)" + &logs)),
        Case::new(
            "shared memory",
            &(exported("1 1 shared") + &logs),
            "inconclusive start",
            "trial lacks",
        ),
        refused("imported shared memory", &imported(&["memory 1 1 shared"]), "--import-memory"),
        refused("imported 64-bit memory", &imported(&["memory i64 1"]), "--import-memory"),
        refused("two imported memories", &imported(&["memory 1", "memory 1"]), "--import-memory"),
        Case::new(
            "memory of 1 GiB",
            &exported("16384"),
            "inconclusive start",
            "trialLimits.memory",
        ),
        refused("memory over 1 GiB", &exported("16385"), "1 GiB"),
        accepted("maximum of 16 GiB", &exported("i64 1 262144")),
        refused("maximum over 16 GiB", &exported("i64 1 262145"), "16 GiB"),
        accepted("imported table", &imported(&["table 1 funcref"])),
        refused("imported 64-bit table", &imported(&["table i64 1 funcref"]), "--import-table"),
        refused(
            "two imported tables",
            &imported(&["table 1 funcref", "table 1 funcref"]),
            "--import-table",
        ),
        refused("huge table", "(table 10000001 funcref)", "10,000,000"),
    ]
}

fn features() -> Vec<Case> {
    const LEGACY: &str = "(tag $old) (func try throw $old catch $old end)";
    const STANDARD: &str = "(tag $new) (func (block $b (try_table (catch $new $b) (throw $new))))";
    let branches = |count| format!("(func (br_table {} 0 (i32.const 0)))", "0 ".repeat(count));
    vec![
        accepted("SIMD", "(func (drop (i32x4.splat (i32.const 1))))"),
        accepted(
            "relaxed SIMD",
            "(func (param v128) (drop (i32x4.relaxed_trunc_f32x4_s (local.get 0))))",
        ),
        accepted("tail calls", "(func $again (return_call $again))"),
        accepted("atomics", &on("request_headers", "(drop (i32.atomic.load (i32.const 0)))")),
        accepted(
            "GC",
            &format!("(type $s (struct)) {}", on("configure", "(drop (struct.new $s))")),
        ),
        accepted("extended constants", "(global i32 (i32.add (i32.const 1) (i32.const 1)))"),
        accepted("exceptions", STANDARD),
        Case::new("legacy exceptions", LEGACY, "inconclusive start", "cannot compile"),
        // In one function, since Envoy now and then overlooks a mix that is spread over two.
        refused("both kinds of exceptions", "(func try catch_all end (try_table))", "one style"),
        refused(
            "wide arithmetic",
            "(func (param i64) (i64.mul_wide_s (local.get 0) (local.get 0)) drop drop)",
            "wide-arithmetic",
        ),
        refused("page sizes", r#"(memory (export "m") 1 (pagesize 1))"#, "custom-page-sizes"),
        refused("continuations", "(type $f (func)) (type (cont $f))", "stack-switching"),
        refused(
            "shared globals",
            "(global (shared i32) (i32.const 0))",
            "shared-everything-threads",
        ),
        refused("discard", "(func (memory.discard (i32.const 0) (i32.const 0)))", "memory-control"),
        refused(
            "exact types",
            "(type $s (struct)) (func (param (ref null (exact $s))))",
            "custom-descriptors",
        ),
        refused(
            "compact imports",
            r#"(import "env" (item "proxy_done" (func (result i32))))"#,
            "compact-imports",
        ),
        refused(
            "orderings",
            "(func (drop (i32.atomic.load acqrel (i32.const 0))))",
            "acquire-release-atomics",
        ),
        refused("ordered fence", "(func (atomic.fence acqrel))", "too new"),
        accepted("widest branch", &branches(65_520)),
        refused("too wide a branch", &branches(65_521), "65,520"),
        accepted(
            "plain references",
            r#"(func (export "f") (param externref (ref func))) (table (export "t") 1 externref)"#,
        ),
        refused("exported tag", r#"(tag (export "t"))"#, "export t is"),
        refused("imported tag", r#"(import "env" "t" (tag))"#, "import t is"),
        refused("exported vector", r#"(func (export "f") (param v128))"#, "crashes Envoy"),
        refused(
            "exported typed function",
            r#"(type $t (func)) (func (export "f") (param (ref $t)))"#,
            "crashes Envoy",
        ),
        refused(
            "exported GC global",
            r#"(global (export "g") anyref (ref.null any))"#,
            "crashes Envoy",
        ),
        refused("exported GC table", r#"(table (export "t") 1 anyref)"#, "crashes Envoy"),
    ]
}

fn name_sections() -> Vec<Case> {
    let case = |name, contents: &[u8], expected, words| {
        let module = [complete(""), section(0, &[b"\x04name", contents].concat())].concat();
        Case::of(name, module, expected, words)
    };
    vec![
        case("no names", b"", PASS, ""),
        case("odd names", b"\x02\x02\xff\xff\x01\x04\x01\x00\x01\xff", PASS, ""),
        case("cut names", b"\x01\x7f", FAIL_INTERFACE, "name section"),
        case("names with a tail", b"\x01\x03\x00\x00\x00", FAIL_INTERFACE, "name section"),
    ]
}
