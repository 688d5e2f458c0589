//! What a plugin must export: its marker, allocator, memory and callbacks.

use wasmparser::types::EntityType;

use super::{
    Module,
    abi::{ALLOCATORS, Function, MARKER_PREFIX},
    printable_name, signature,
};
use crate::types::Target;

/// Describes a module that has no known ABI marker, with a guess at what it was built for.
pub(super) fn missing_marker_problem(module: &Module<'_>) -> String {
    let imports_from = |wanted| module.imports.iter().any(|(from, ..)| *from == wanted);
    let has_callbacks = module.functions().any(|(name, _)| name.starts_with("proxy_on_"));
    let no_marker = format!("it exports no function {MARKER_PREFIX}0_1_0, 0_2_0 or 0_2_1");
    if let Some(marker) = module.markers().next() {
        let version = printable_name(&marker[MARKER_PREFIX.len()..].replace('_', "."));
        format!("it declares ABI {version}, which is unknown: build it for 0.1.0, 0.2.0 or 0.2.1")
    } else if has_callbacks {
        format!(
            "it has no ABI marker ({no_marker}): update its SDK, or have the linker export that"
        )
    } else if imports_from("http_handler") {
        format!("this is an http-wasm plugin ({no_marker}): port it to a proxy-wasm SDK")
    } else if module.has_function("_start") {
        format!(
            "this is a WASI command, not a plugin ({no_marker}): build a library with a proxy-wasm SDK, \
             with crate-type cdylib in Rust or -buildmode=c-shared in Go"
        )
    } else {
        format!("this is not a proxy-wasm plugin ({no_marker}): build it with a proxy-wasm SDK")
    }
}

pub(super) fn problems(module: &Module<'_>, target: &Target) -> Vec<String> {
    let mut problems = Vec::new();
    let allocator = ALLOCATORS.into_iter().find(|name| module.has_function(name));
    if allocator.is_none() {
        problems.push("it has no allocator: export malloc or proxy_on_memory_allocate".into());
    }
    if lacks_a_needed_memory(module) {
        problems.push(
            "it neither exports nor imports a memory, so its first call to the host would crash \
             the proxy: export its memory"
                .into(),
        );
    }

    // The host checks the signatures of only those exports that it would call.
    let is_reactor = module.has_function("_initialize");
    let is_looked_up = |name: &str| match name {
        "_start" => !is_reactor,
        "main" | "__main_void" => is_reactor,
        _ => !ALLOCATORS.contains(&name) || allocator == Some(name),
    };
    for (name, function) in module.functions().filter(|(name, _)| is_looked_up(name)) {
        let rows: Vec<_> = Function::of_plugin(name)
            .filter(|row| module.abi.is_none_or(|abi| row.is_in(abi)))
            .filter(|row| target.is_envoy() || !row.is_envoy_specific())
            .filter(|row| target.has(row.available_since()) == Some(true))
            .collect();
        if let Some(expected) = rows.last()
            && let found = signature(function)
            && rows.iter().all(|row| row.signature != found)
        {
            let abi = module.abi.map(|abi| format!(" in ABI {abi}")).unwrap_or_default();
            problems.push(format!(
                "its export {name} has the signature {found}, but must have {}{abi}: correct it, \
                 or update its SDK",
                expected.signature
            ));
        }
    }
    problems
}

fn lacks_a_needed_memory(module: &Module<'_>) -> bool {
    let imported = module.imports.iter().map(|(.., entity)| entity);
    let mut visible_to_host = imported.chain(module.exports.iter().map(|(_, entity)| entity));
    !visible_to_host.any(|entity| matches!(entity, EntityType::Memory(_)))
        && module.imports.iter().any(|(from, name, _)| {
            Function::of_host(from, name).is_some_and(Function::takes_a_pointer)
        })
}
