//! Finds valid WebAssembly that Envoy cannot load. The rules come from trying Envoy, and are the
//! same from Envoy 1.36 with V8 13.8 to Envoy 1.40 with V8 14.6.

use wasmparser::{AbstractHeapType, HeapType, RefType, ValType, WasmFeatures, types::EntityType};

use super::{
    Findings, Module,
    abi::{MAX_MEMORY, MAX_TABLE},
    printable_name,
    summary::ModuleSummary,
    validate_declarations,
};
use crate::types::Since;

pub(super) const IN_ENVOY: WasmFeatures =
    WasmFeatures::WASM3.union(WasmFeatures::LEGACY_EXCEPTIONS);

const MAX_BRANCHES: u32 = 65_520;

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

pub(super) fn check(module: &Module<'_>, summary: &ModuleSummary, findings: &mut Findings<'_>) {
    check_proposals(summary, findings);
    size_problems(module, summary)
        .into_iter()
        .for_each(|problem| findings.require(Since::Never, |_| problem));
    // These crash Envoy, so they are refused even for a version that was not measured.
    findings.problems.extend(unsupported_type_problems(module));
    if summary.has_corrupt_names {
        findings.require(Since::Never, |host| {
            format!("its name section is corrupt, which {host} refuses: strip or rebuild it")
        });
    }
}

fn check_proposals(summary: &ModuleSummary, findings: &mut Findings<'_>) {
    let code = &summary.instructions;
    let is_valid_with = |features| validate_declarations(&summary.declarations, features).is_ok();
    let fits_envoy = is_valid_with(IN_ENVOY);
    let used = NOT_IN_ENVOY.iter().filter(|(feature, _)| {
        code.features.contains(*feature)
            || !(fits_envoy || is_valid_with(WasmFeatures::all() - *feature))
    });
    let used: Vec<_> = used.collect();
    for (_, name) in &used {
        findings.require(Since::Never, |host| {
            format!("it uses the Wasm feature {name}, which {host} lacks: compile it without that")
        });
    }
    if let Some(reason) = code.undecodable.as_ref().filter(|_| used.is_empty()) {
        findings.require(Since::Never, |host| {
            format!(
                "it holds an instruction that is too new for {host} ({}): compile it without \
                 experimental features",
                printable_name(reason)
            )
        });
    }
    if code.features.contains(WasmFeatures::EXCEPTIONS | WasmFeatures::LEGACY_EXCEPTIONS) {
        findings.require(Since::Never, |host| {
            format!(
                "it mixes legacy and standard exception handling, which {host} refuses: compile \
                 all of it in one style"
            )
        });
    }
}

fn size_problems(module: &Module<'_>, summary: &ModuleSummary) -> Vec<String> {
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
            summary.instructions.widest_branch > MAX_BRANCHES,
            "a br_table is above Envoy's limit of 65,520 targets: split that switch",
        ),
    ];
    rules.into_iter().filter(|(broken, _)| *broken).map(|(_, problem)| problem.into()).collect()
}

/// Finds imports and exports whose types V8's C API cannot describe, which makes V8 abort.
fn unsupported_type_problems(module: &Module<'_>) -> Vec<String> {
    let reference = |ty: RefType| {
        use AbstractHeapType::{Extern, Func};
        matches!(ty.heap_type(), HeapType::Abstract { ty: Func | Extern, shared: false })
    };
    let value = |ty: &ValType| *ty != ValType::V128 && ty.as_reference_type().is_none_or(reference);
    let is_supported = |entity: &EntityType| match entity {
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
        .filter(|(_, _, entity)| !is_supported(entity))
        .map(|(direction, name, _)| {
            format!(
                "its {direction} {} is an exception tag or has a vector or GC type, which crashes Envoy: \
                 do not {direction} it",
                printable_name(name)
            )
        })
        .collect()
}
