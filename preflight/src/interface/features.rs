//! Valid WebAssembly that Envoy cannot load. All of it was found by trying Envoy 1.40 with V8 14.6.

use wasmparser::{AbstractHeapType, HeapType, RefType, ValType, WasmFeatures, types::EntityType};

use super::{Module, declarations, outline::Outline, shown};
use crate::abi::{MAX_MEMORY, MAX_TABLE};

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

pub(super) fn problems(module: &Module<'_>, outline: &Outline) -> Vec<String> {
    let mut problems = proposals(outline);
    problems.extend(sizes(module, outline));
    problems.extend(crossings(module));
    if outline.has_corrupt_names {
        problems
            .push("its name section is corrupt, which Envoy refuses: strip or rebuild it".into());
    }
    problems
}

fn proposals(outline: &Outline) -> Vec<String> {
    let code = &outline.instructions;
    let fits = |features| declarations(&outline.declarations, features).is_ok();
    let is_plain = fits(IN_ENVOY);
    let used = NOT_IN_ENVOY.iter().filter(|(feature, _)| {
        code.features.contains(*feature) || !(is_plain || fits(WasmFeatures::all() - *feature))
    });
    let mut problems: Vec<_> = used
        .map(|(_, name)| {
            format!("it uses the Wasm feature {name}, which Envoy lacks: compile it without that")
        })
        .collect();
    if let Some(reason) = code.undecodable.as_ref().filter(|_| problems.is_empty()) {
        problems.push(format!(
            "it holds an instruction that is too new for Envoy ({}): compile it without \
             experimental features",
            shown(reason)
        ));
    }
    if code.features.contains(WasmFeatures::EXCEPTIONS | WasmFeatures::LEGACY_EXCEPTIONS) {
        problems.push(
            "it mixes legacy and standard exception handling, which Envoy refuses: compile all of \
             it in one style"
                .into(),
        );
    }
    problems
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
