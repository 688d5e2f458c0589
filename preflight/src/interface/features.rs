//! Valid WebAssembly that Envoy cannot load. All of it was found by trying Envoy, and is the same
//! from 1.36 with V8 13.8 to 1.40 with V8 14.6.

use wasmparser::{AbstractHeapType, HeapType, RefType, ValType, WasmFeatures, types::EntityType};

use super::{Findings, Module, declarations, outline::Outline, shown};
use crate::{
    abi::{MAX_MEMORY, MAX_TABLE},
    envoy_version::Since,
};

pub(super) const IN_ENVOY: WasmFeatures =
    WasmFeatures::WASM3.union(WasmFeatures::LEGACY_EXCEPTIONS);

pub(super) const MAX_BRANCHES: u32 = 65_520;

const NOT_IN_ENVOY: [(WasmFeatures, &str); 8] = [
    (WasmFeatures::WIDE_ARITHMETIC, "wide-arithmetic"),
    (WasmFeatures::CUSTOM_PAGE_SIZES, "custom-page-sizes"),
    (WasmFeatures::STACK_SWITCHING, "stack-switching"),
    (WasmFeatures::SHARED_EVERYTHING_THREADS, "shared-everything-threads"),
    (WasmFeatures::MEMORY_CONTROL, "memory-control"),
    (WasmFeatures::CUSTOM_DESCRIPTORS, "custom-descriptors"),
    (WasmFeatures::COMPACT_IMPORTS, "compact-imports"),
    (WasmFeatures::ACQUIRE_RELEASE_ATOMICS, "acquire-release-atomics"),
];

pub(super) fn check(module: &Module<'_>, outline: &Outline, findings: &mut Findings<'_>) {
    proposals(outline, findings);
    sizes(module, outline).into_iter().for_each(|problem| findings.need(Since::Never, |_| problem));
    // Envoy does not reject such a module but aborts, so no version is left to find out for itself.
    findings.problems.extend(crossings(module));
    if outline.has_corrupt_names {
        findings.need(Since::Never, |host| {
            format!("its name section is corrupt, which {host} refuses: strip or rebuild it")
        });
    }
}

fn proposals(outline: &Outline, findings: &mut Findings<'_>) {
    let code = &outline.instructions;
    let fits = |features| declarations(&outline.declarations, features).is_ok();
    let is_plain = fits(IN_ENVOY);
    let used = NOT_IN_ENVOY.iter().filter(|(feature, _)| {
        code.features.contains(*feature) || !(is_plain || fits(WasmFeatures::all() - *feature))
    });
    let used: Vec<_> = used.collect();
    for (_, name) in &used {
        findings.need(Since::Never, |host| {
            format!("it uses the Wasm feature {name}, which {host} lacks: compile it without that")
        });
    }
    if let Some(reason) = code.undecodable.as_ref().filter(|_| used.is_empty()) {
        findings.need(Since::Never, |host| {
            format!(
                "it holds an instruction that is too new for {host} ({}): compile it without \
                 experimental features",
                shown(reason)
            )
        });
    }
    if code.features.contains(WasmFeatures::EXCEPTIONS | WasmFeatures::LEGACY_EXCEPTIONS) {
        findings.need(Since::Never, |host| {
            format!(
                "it mixes legacy and standard exception handling, which {host} refuses: compile \
                 all of it in one style"
            )
        });
    }
}

fn sizes(module: &Module<'_>, outline: &Outline) -> Vec<String> {
    const PAGE: u64 = 64 << 10;
    const MAX_DECLARED_PAGES: u64 = (16 << 30) / PAGE;
    let types = module.types;
    let memories = || (0..types.memory_count()).map(|index| types.memory_at(index));
    let mut tables = (0..types.table_count()).map(|index| types.table_at(index));
    let rules = [
        (
            memories().any(|memory| memory.initial > MAX_MEMORY / PAGE),
            "its memory starts above Envoy's limit of 1 GiB: link it with a smaller initial memory",
        ),
        (
            memories().any(|memory| memory.maximum > Some(MAX_DECLARED_PAGES)),
            "its memory's maximum is above Envoy's limit of 16 GiB: link it with a smaller one",
        ),
        (
            tables.any(|table| table.initial > MAX_TABLE),
            "a table starts above Envoy's limit of 10,000,000 entries: make it smaller",
        ),
        (
            outline.instructions.widest_branch > MAX_BRANCHES,
            "a br_table is above Envoy's limit of 65,520 targets: split that switch",
        ),
    ];
    rules.into_iter().filter(|(broken, _)| *broken).map(|(_, problem)| problem.into()).collect()
}

/// V8's C API aborts on an import or export whose type it cannot describe.
fn crossings(module: &Module<'_>) -> Vec<String> {
    let reference = |ty: RefType| {
        use AbstractHeapType::{Extern, Func};
        matches!(ty.heap_type(), HeapType::Abstract { ty: Func | Extern, shared: false })
    };
    let value = |ty: &ValType| *ty != ValType::V128 && ty.as_reference_type().is_none_or(reference);
    let can_cross = |entity: &EntityType| match entity {
        EntityType::Tag(_) => false,
        EntityType::Table(table) => reference(table.element_type),
        EntityType::Global(global) => value(&global.content_type),
        _ => module
            .function(entity)
            .is_none_or(|ty| ty.params().iter().chain(ty.results()).all(value)),
    };
    let imports = module.imports.iter().map(|(_, name, entity)| ("import", name, entity));
    let exports = module.exports.iter().map(|(name, entity)| ("export", name, entity));
    imports
        .chain(exports)
        .filter(|(_, _, entity)| !can_cross(entity))
        .map(|(way, name, _)| {
            format!(
                "its {way} {} is an exception tag or has a vector or GC type, which crashes Envoy: \
                 do not {way} it",
                shown(name)
            )
        })
        .collect()
}
