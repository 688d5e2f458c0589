//! What a plugin may import.

use std::collections::BTreeMap;

use wasmparser::types::EntityType;

use super::{
    Findings, Module,
    abi::{Function, is_wasi},
    printable_name, signature, truncate_list,
};
use crate::types::{EnvoyVersion, Since, Target};

pub(super) fn check(module: &Module<'_>, findings: &mut Findings<'_>) {
    let target = findings.target;
    let mut missing: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (from, name, entity) in &module.imports {
        // Hosts differ on the rarer parts of WASI.
        if target.has_extra_import(from, name) || (!target.is_envoy() && is_wasi(from)) {
            continue;
        }
        let import = format!("{}.{}", printable_name(from), printable_name(name));
        if matches!(entity, EntityType::Global(_)) {
            findings.problems.push(format!(
                "it imports the global {import}, and {target} offers none: link it statically"
            ));
        }
        let Some(found) = module.function(entity).map(signature) else { continue };
        let row = Function::of_host(from, name);
        let Some(row) = row.filter(|row| target.is_envoy() || !row.is_envoy_specific()) else {
            missing.entry(MissingReason::of_unknown(from, name)).or_default().push(import);
            continue;
        };
        let wrong_signature = |host: &Target| {
            format!(
                "its import {import} has the signature {found}, but {host} has {}: {}",
                row.signature,
                if is_wasi(from) { "remove the code that needs it" } else { "correct it" }
            )
        };
        match (module.abi, row.available_since()) {
            (Some(abi), _) if !row.is_in(abi) => findings.problems.push(format!(
                "it declares ABI {abi}, but its import {import} belongs to {}: build all of it \
                 with one SDK, or see extraImports for a patched proxy",
                row.abis.replace(' ', " and ")
            )),
            (_, Since::Version(first)) if target.has(row.available_since()) == Some(false) => {
                missing.entry(MissingReason::AddedIn(first)).or_default().push(import);
            }
            // A few of Envoy's signatures differ from WASI's, which a later version may correct.
            _ if row.signature != found && is_wasi(from) => {
                findings.require(Since::Never, wrong_signature)
            }
            _ if row.signature != found => findings.problems.push(wrong_signature(target)),
            _ if target.is_envoy() && has_derived_type(module, entity) => {
                findings.problems.push(format!(
                    "its import {import} has a subtyped or recursive type: give it a plain one"
                ))
            }
            (_, Since::Version(first)) => {
                missing.entry(MissingReason::AddedIn(first)).or_default().push(import);
            }
            _ => {}
        }
    }
    for (reason, imports) in missing {
        reason.report(&truncate_list(imports).join(", "), findings);
    }
    if target.is_envoy() {
        memory_and_table_problems(module)
            .into_iter()
            .for_each(|problem| findings.require(Since::Never, |_| problem));
    }
}

/// Why a proxy may lack an imported function. Imports with the same reason share one message.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum MissingReason {
    /// The function is no part of proxy-wasm or WASI. The text is advice for the plugin's author.
    NotInAbi(&'static str),
    /// The function is named like one of proxy-wasm or WASI, so a later Envoy may have it.
    Unknown,
    /// The function exists from this measured version of Envoy on.
    AddedIn(EnvoyVersion),
}

impl MissingReason {
    fn of_unknown(from: &str, name: &str) -> Self {
        let is_of_the_abi =
            from == "env" && ["proxy_", "envoy_"].iter().any(|p| name.starts_with(p));
        if is_of_the_abi || is_wasi(from) {
            Self::Unknown
        } else {
            Self::NotInAbi(advice(from, name))
        }
    }

    fn report(self, imports: &str, findings: &mut Findings<'_>) {
        let describe = |host: &Target, advice: &str| {
            format!("it imports {imports}, which {host} lacks: {advice}")
        };
        match self {
            Self::NotInAbi(advice) => findings.problems.push(describe(findings.target, advice)),
            Self::Unknown => findings.require(Since::Never, |host| describe(host, NEEDS_A_PATCH)),
            Self::AddedIn(first) => findings.require(Since::Version(first), |host| {
                describe(
                    host,
                    &format!("run Envoy {first} or later, or remove the code that needs this"),
                )
            }),
        }
    }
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
        _ => NEEDS_A_PATCH,
    }
}

/// Whether a function has a subtyped or recursive type. Such a type never equals a host function's,
/// even with the same parameters and results.
fn has_derived_type(module: &Module<'_>, entity: &EntityType) -> bool {
    let EntityType::Func(id) = *entity else { return false };
    let types = module.types;
    types.rec_group_elements(types.rec_group_id_of(id)).len() > 1
        || types.get(id).is_some_and(|ty| !ty.is_final || types.supertype_of(id).is_some())
}

/// Envoy creates at most one memory and one table for imports, neither shared nor 64-bit.
fn memory_and_table_problems(module: &Module<'_>) -> Vec<String> {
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

const NEEDS_A_PATCH: &str = "this needs a patched proxy, see extraImports";
