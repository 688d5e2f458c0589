//! Cases for the rules of the interface check that are not rows of the table.

use super::{Case, PASS, UNFIT, call, complete, on, table::marker};
use crate::wasm::{section, wat};

pub fn shapes() -> Vec<Case> {
    [essentials(), storage(), features(), names()].concat()
}

fn fits(name: &str, parts: &str) -> Case {
    Case::new(name, parts, PASS, "")
}

fn unfit(name: &str, parts: &str, words: &str) -> Case {
    Case::new(name, parts, UNFIT, words)
}

fn essentials() -> Vec<Case> {
    const NO_MARKER: &str = "(; proxy_abi_version ;)";
    const MALLOC: &str = r#"(func (export "malloc") (param i32) (result i32) i32.const 8)"#;
    let old_import = r#"(import "env" "proxy_continue_request" (func (result i32)))"#;
    let import = |from: &str, name: &str| format!(r#"(import "{from}" "{name}" (func))"#);
    vec![
        Case::of("component", wat("(component)"), UNFIT, "this is a component"),
        Case::of("empty", wat("(module)"), UNFIT, "not a proxy-wasm plugin"),
        unfit("command", &(on("_start", "") + NO_MARKER), "this is a WASI command, not a plugin"),
        unfit("unmarked", &(on("tick", "") + NO_MARKER), "no ABI marker"),
        unfit("http-wasm", &(import("http_handler", "log") + NO_MARKER), "http-wasm"),
        unfit("future ABI", &marker("0.3.0"), "ABI 0.3.0, which is unknown"),
        unfit(
            "marker as a global",
            r#"(global (export "proxy_abi_version_0_2_1") i32 (i32.const 0))"#,
            "exports no function",
        ),
        fits("marker of any type", r#"(func (export "proxy_abi_version_0_2_0") (param f32))"#),
        fits("unknown marker first", &(marker("0.3.0") + &marker("0.2.1"))),
        fits("first marker counts", &[old_import, &marker("0.1.0"), &marker("0.2.1")].concat()),
        unfit(
            "second marker does not",
            &[old_import, &marker("0.2.1"), &marker("0.1.0")].concat(),
            "belongs to 0.1.0",
        ),
        unfit("no allocator", r#"(; malloc" ;)"#, "no allocator"),
        fits(
            "other allocator",
            r#"(; malloc" ;) (func (export "proxy_on_memory_allocate") (param i32) (result i32) i32.const 8)"#,
        ),
        fits(
            "unused allocator",
            &format!(r#"{MALLOC} (func (export "proxy_on_memory_allocate"))"#),
        ),
        fits("unused _start", &(on("_initialize", "") + r#"(func (export "_start") (param i32))"#)),
        fits("unused main", r#"(func (export "main")) (func (export "__main_void"))"#),
        fits("callback as a global", r#"(global (export "proxy_on_tick") i32 (i32.const 0))"#),
        unfit(
            "patched import",
            &import("env", "proxy_redis_call"),
            "needs a patched proxy, see extraImports",
        ),
        unfit(
            "right name, wrong module",
            r#"(import "wasi" "sched_yield" (func (result i32)))"#,
            "wasi.sched_yield",
        ),
        unfit("wasm-bindgen", &import("__wbindgen_placeholder__", "x"), "JavaScript"),
        unfit("GOOS=js", &import("gojs", "runtime.wasmExit"), "GOOS=wasip1"),
        unfit("global import", r#"(import "env" "base" (global i32))"#, "the global env.base"),
        unfit(
            "subtyped import",
            r#"(type (sub (func (result i32)))) (import "env" "proxy_done" (func (type 0)))"#,
            "subtyped",
        ),
    ]
}

fn storage() -> Vec<Case> {
    let logs = on("vm_start", &(call("proxy_log 2 0 1") + " drop"));
    let imported = |what: &[&str]| -> String {
        what.iter()
            .enumerate()
            .map(|(index, what)| format!(r#"(import "any" "n{index}" ({what}))"#))
            .collect()
    };
    let exported = |ty: &str| format!(r#"(memory (export "m") {ty})"#);
    vec![
        unfit("hidden memory", &format!("(memory 1) {logs}"), "neither exports nor imports"),
        fits(
            "hidden memory that is not needed",
            &format!("(memory 1) {}", on("tick", &(call("proxy_done") + " drop"))),
        ),
        fits("imported memory", &(imported(&["memory 1"]) + &logs)),
        fits("64-bit memory", &(exported("i64 1") + &logs)),
        fits("two memories", &(exported("1") + "(memory 1)" + &logs)),
        Case::new(
            "shared memory",
            &(exported("1 1 shared") + &logs),
            "inconclusive start",
            "trial lacks",
        ),
        unfit("imported shared memory", &imported(&["memory 1 1 shared"]), "--import-memory"),
        unfit("imported 64-bit memory", &imported(&["memory i64 1"]), "--import-memory"),
        unfit("two imported memories", &imported(&["memory 1", "memory 1"]), "--import-memory"),
        Case::new(
            "memory of 1 GiB",
            &exported("16384"),
            "inconclusive start",
            "trialLimits.memory",
        ),
        unfit("memory over 1 GiB", &exported("16385"), "1 GiB"),
        fits("maximum of 16 GiB", &exported("i64 1 262144")),
        unfit("maximum over 16 GiB", &exported("i64 1 262145"), "16 GiB"),
        fits("imported table", &imported(&["table 1 funcref"])),
        unfit("imported 64-bit table", &imported(&["table i64 1 funcref"]), "--import-table"),
        unfit(
            "two imported tables",
            &imported(&["table 1 funcref", "table 1 funcref"]),
            "--import-table",
        ),
        unfit("huge table", "(table 10000001 funcref)", "10,000,000"),
    ]
}

fn features() -> Vec<Case> {
    const LEGACY: &str = "(tag $old) (func try throw $old catch $old end)";
    const STANDARD: &str = "(tag $new) (func (block $b (try_table (catch $new $b) (throw $new))))";
    let branches = |count| format!("(func (br_table {} 0 (i32.const 0)))", "0 ".repeat(count));
    vec![
        fits("SIMD", "(func (drop (i32x4.splat (i32.const 1))))"),
        fits(
            "relaxed SIMD",
            "(func (param v128) (drop (i32x4.relaxed_trunc_f32x4_s (local.get 0))))",
        ),
        fits("tail calls", "(func $again (return_call $again))"),
        fits("atomics", &on("request_headers", "(drop (i32.atomic.load (i32.const 0)))")),
        fits("GC", &format!("(type $s (struct)) {}", on("configure", "(drop (struct.new $s))"))),
        fits("extended constants", "(global i32 (i32.add (i32.const 1) (i32.const 1)))"),
        fits("exceptions", STANDARD),
        Case::new("legacy exceptions", LEGACY, "inconclusive start", "cannot compile"),
        // In one function, since Envoy now and then overlooks a mix that is spread over two.
        unfit("both kinds of exceptions", "(func try catch_all end (try_table))", "one style"),
        unfit(
            "wide arithmetic",
            "(func (param i64) (i64.mul_wide_s (local.get 0) (local.get 0)) drop drop)",
            "wide-arithmetic",
        ),
        unfit("page sizes", r#"(memory (export "m") 1 (pagesize 1))"#, "custom-page-sizes"),
        unfit("continuations", "(type $f (func)) (type (cont $f))", "stack-switching"),
        unfit("shared globals", "(global (shared i32) (i32.const 0))", "shared-everything-threads"),
        unfit("discard", "(func (memory.discard (i32.const 0) (i32.const 0)))", "memory-control"),
        unfit(
            "exact types",
            "(type $s (struct)) (func (param (ref null (exact $s))))",
            "custom-descriptors",
        ),
        unfit(
            "compact imports",
            r#"(import "env" (item "proxy_done" (func (result i32))))"#,
            "compact-imports",
        ),
        unfit(
            "orderings",
            "(func (drop (i32.atomic.load acqrel (i32.const 0))))",
            "acquire-release-atomics",
        ),
        unfit("ordered fence", "(func (atomic.fence acqrel))", "too new"),
        fits("widest branch", &branches(65_520)),
        unfit("too wide a branch", &branches(65_521), "65,520"),
        fits(
            "plain references",
            r#"(func (export "f") (param externref (ref func))) (table (export "t") 1 externref)"#,
        ),
        unfit("exported tag", r#"(tag (export "t"))"#, "export t is"),
        unfit("imported tag", r#"(import "env" "t" (tag))"#, "import t is"),
        unfit("exported vector", r#"(func (export "f") (param v128))"#, "crashes Envoy"),
        unfit(
            "exported typed function",
            r#"(type $t (func)) (func (export "f") (param (ref $t)))"#,
            "crashes Envoy",
        ),
        unfit(
            "exported GC global",
            r#"(global (export "g") anyref (ref.null any))"#,
            "crashes Envoy",
        ),
        unfit("exported GC table", r#"(table (export "t") 1 anyref)"#, "crashes Envoy"),
    ]
}

fn names() -> Vec<Case> {
    let case = |name, contents: &[u8], expected, words| {
        let module = [complete(""), section(0, &[b"\x04name", contents].concat())].concat();
        Case::of(name, module, expected, words)
    };
    vec![
        case("no names", b"", PASS, ""),
        case("odd names", b"\x02\x02\xff\xff\x01\x04\x01\x00\x01\xff", PASS, ""),
        case("cut names", b"\x01\x7f", UNFIT, "name section"),
        case("names with a tail", b"\x01\x03\x00\x00\x00", UNFIT, "name section"),
    ]
}
