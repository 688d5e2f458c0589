//! What a plugin may import.

use std::collections::BTreeMap;

use wasmparser::types::EntityType;

use super::{MAX_LISTED, Module, shown, signature};
use crate::{
    Target,
    abi::{Function, is_wasi},
};

pub(super) fn problems(module: &Module<'_>, target: &Target) -> Vec<String> {
    let host = target.host;
    let mut problems = Vec::new();
    let mut unknown: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (from, name, entity) in &module.imports {
        // Hosts differ on the rarer parts of WASI.
        if target.has_extra(from, name) || (!target.is_envoy() && is_wasi(from)) {
            continue;
        }
        let import = format!("{}.{}", shown(from), shown(name));
        if matches!(entity, EntityType::Global(_)) {
            problems.push(format!(
                "it imports the global {import}, and {host} offers none: link it statically"
            ));
        }
        let Some(found) = module.function(entity).map(signature) else { continue };
        let row = Function::of_host(from, name);
        match (row.filter(|row| target.is_envoy() || !row.is_envoys_own()), module.abi) {
            (None, _) => unknown.entry(advice(from, name)).or_default().push(import),
            (Some(row), Some(abi)) if !row.is_in(abi) => problems.push(format!(
                "it declares ABI {abi}, but its import {import} belongs to {}: build all of it \
                 with one SDK, or see extraImports for a patched proxy",
                row.abis.replace(' ', " and ")
            )),
            (Some(row), _) if row.signature != found => problems.push(format!(
                "its import {import} has the signature {found}, but {host} has {}: {}",
                row.signature,
                if is_wasi(from) { "remove the code that needs it" } else { "correct it" }
            )),
            _ if target.is_envoy() && is_derived(module, entity) => problems.push(format!(
                "its import {import} has a subtyped or recursive type: give it a plain one"
            )),
            _ => {}
        }
    }
    for (advice, mut imports) in unknown {
        if imports.len() > MAX_LISTED {
            let more = imports.split_off(MAX_LISTED).len();
            imports.push(format!("and {more} more"));
        }
        problems.push(format!("it imports {}, which {host} lacks: {advice}", imports.join(", ")));
    }
    if target.is_envoy() {
        problems.extend(storage(module));
    }
    problems
}

fn advice(from: &str, name: &str) -> &'static str {
    match from {
        "go" | "gojs" => "build it with GOOS=wasip1, not js",
        "wbg" | "__wbindgen_placeholder__" | "__wbindgen_externref_xform__" => {
            "a dependency expects JavaScript, so turn off its js or wasm-bindgen feature, or \
             build for wasm32-wasip1"
        }
        _ if from.starts_with("wasi:") => "build it for WASI preview 1",
        "env" if name == "abort" => "give AssemblyScript the SDK's abort, with --use abort=…",
        "env" if ["emscripten_", "__syscall_", "invoke_"].iter().any(|p| name.starts_with(p)) => {
            "link it with -sSTANDALONE_WASM and drop the code that needs this, or see extraImports \
             for a patched proxy"
        }
        _ => "this needs a patched proxy, see extraImports",
    }
}

/// Such a type never equals a host function's, though it reads the same.
fn is_derived(module: &Module<'_>, entity: &EntityType) -> bool {
    let EntityType::Func(id) = *entity else { return false };
    let types = module.types;
    types.rec_group_elements(types.rec_group_id_of(id)).len() > 1
        || types.get(id).is_some_and(|ty| !ty.is_final || types.supertype_of(id).is_some())
}

/// Envoy makes up one plain memory and one plain table for a module that imports them.
fn storage(module: &Module<'_>) -> Vec<String> {
    let (mut memories, mut tables) = (Vec::new(), Vec::new());
    for (.., entity) in &module.imports {
        match entity {
            EntityType::Memory(memory) => memories.push(!memory.shared && !memory.memory64),
            EntityType::Table(table) => tables.push(!table.table64),
            _ => {}
        }
    }
    [("memory", memories), ("table", tables)]
        .into_iter()
        .filter(|(_, are_plain)| !matches!(are_plain[..], [] | [true]))
        .map(|(kind, _)| {
            format!(
                "it imports a shared or 64-bit {kind}, or several, and Envoy offers one plain one: \
                 link it without --import-{kind}"
            )
        })
        .collect()
}
