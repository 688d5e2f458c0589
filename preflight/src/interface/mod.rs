//! The interface check: finds out from a module's imports, exports and features, without running
//! it, whether the proxy would load it.

pub(crate) mod abi;
mod exports;
mod features;
mod findings;
mod higress;
mod imports;
mod instructions;
mod summary;

use std::{fs::File, io, path::Path};

use wasmparser::{
    CompositeInnerType, FuncType, Parser, Validator, WasmFeatures,
    types::{EntityType, TypesRef},
};

use self::{
    abi::{Abi, MARKER_PREFIX, Signature},
    findings::Findings,
    summary::ModuleSummary,
};
use crate::types::{Target, printable};

/// What [`Target::check`] found.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The version of proxy-wasm that the module declares.
    pub abi: Option<Abi>,
    /// Every reason why the module does not fit the proxy, each with advice. Empty if it fits.
    pub problems: Vec<String>,
    /// What an earlier Envoy refuses, where the target's version was not measured.
    pub warnings: Vec<String>,
}

impl Interface {
    fn refusal(problem: String) -> Self {
        Self { abi: None, problems: vec![problem], warnings: Vec::new() }
    }
}

impl Target {
    /// Checks a module that is valid WebAssembly, in memory that does not grow with its code or
    /// data. This blocks.
    pub fn check(&self, module: &Path) -> io::Result<Interface> {
        let refusal = Interface::refusal;
        match ModuleSummary::read(File::open(module)?, self.is_envoy()) {
            Ok(None) => Ok(refusal(COMPONENT.into())),
            Ok(Some(summary)) => Ok(self.check_summary(&summary).unwrap_or_else(|error| {
                refusal(format!("it cannot be parsed: {}", printable(error.message(), 200)))
            })),
            Err(error) if summary::is_malformed(&error) => {
                Ok(refusal(format!("it cannot be parsed: {error}")))
            }
            Err(error) => Err(error),
        }
    }

    fn check_summary(&self, summary: &ModuleSummary) -> wasmparser::Result<Interface> {
        let validator = validate_declarations(&summary.declarations, WasmFeatures::all())?;
        let Some(types) = validator.types(0) else {
            return Ok(Interface::refusal(COMPONENT.into()));
        };
        let mut module = Module::new(types);
        let mut findings = Findings::new(self);
        findings.problems = higress::take_higress_parts(&mut module, self);
        if module.abi.is_none() {
            findings.problems.push(exports::missing_marker_problem(&module));
        }
        findings.problems.extend(exports::problems(&module, self));
        imports::check(&module, &mut findings);
        if self.is_envoy() {
            features::check(&module, summary, &mut findings);
        }
        let [problems, warnings] = [findings.problems, findings.warnings].map(truncate_list);
        Ok(Interface { abi: module.abi, problems, warnings })
    }
}

/// A module's imports and exports, with their types.
struct Module<'a> {
    types: TypesRef<'a>,
    imports: Vec<(&'a str, &'a str, EntityType)>,
    exports: Vec<(&'a str, EntityType)>,
    abi: Option<Abi>,
}

impl<'a> Module<'a> {
    fn new(types: TypesRef<'a>) -> Self {
        let imports = types.core_imports().into_iter().flatten().collect();
        let exports = types.core_exports().into_iter().flatten().collect();
        let mut module = Self { types, imports, exports, abi: None };
        // Like Envoy, use the first known marker.
        let abi = module.markers().find_map(Abi::from_marker);
        module.abi = abi;
        module
    }

    fn markers(&self) -> impl Iterator<Item = &'a str> {
        self.functions().map(|(name, _)| name).filter(|name| name.starts_with(MARKER_PREFIX))
    }

    fn functions(&self) -> impl Iterator<Item = (&'a str, &FuncType)> {
        self.exports.iter().filter_map(|(name, entity)| Some((*name, self.function(entity)?)))
    }

    fn has_function(&self, name: &str) -> bool {
        self.functions().any(|(exported, _)| exported == name)
    }

    fn function(&self, entity: &EntityType) -> Option<&FuncType> {
        let (EntityType::Func(id) | EntityType::FuncExact(id)) = entity else { return None };
        match &self.types.get(*id)?.composite_type.inner {
            CompositeInnerType::Func(function) => Some(function),
            _ => None,
        }
    }
}

/// Validates the declarations of a [`ModuleSummary`]. The validator then knows their types.
fn validate_declarations(bytes: &[u8], features: WasmFeatures) -> wasmparser::Result<Validator> {
    let (mut validator, mut parser) = (Validator::new_with_features(features), Parser::new(0));
    parser.set_features(features);
    let mut rest = bytes;
    // The end is never parsed, since the functions' bodies are missing.
    while !rest.is_empty()
        && let wasmparser::Chunk::Parsed { consumed, payload } = parser.parse(rest, true)?
    {
        validator.payload(&payload)?;
        rest = &rest[consumed..];
    }
    Ok(validator)
}

fn signature(function: &FuncType) -> Signature {
    Signature::new(function.params(), function.results())
}

fn truncate_list(mut list: Vec<String>) -> Vec<String> {
    if list.len() > MAX_LISTED {
        let more = list.split_off(MAX_LISTED).len();
        list.push(format!("and {more} more"));
    }
    list
}

fn printable_name(name: &str) -> String {
    printable(name, 100)
}

const COMPONENT: &str = "this is a component, and proxies load only core modules: build the plugin \
    with a proxy-wasm SDK for wasm32-wasip1 or wasm32-unknown-unknown, not wasip2";
/// The longest list in a message. The ABI has fewer functions than this.
const MAX_LISTED: usize = 200;

#[cfg(test)]
mod tests {
    use larder_testkit::{fuzz, wasm::echoing};

    use super::*;

    #[test]
    fn fuzz_a_damaged_module_is_checked_without_a_panic_or_a_control_character() {
        let (file, module, mut fits) = (tempfile::NamedTempFile::new().unwrap(), echoing('1'), 0);
        for mut case in fuzz::cases(500) {
            std::fs::write(&file, case.mutate(&module, &["env", "memory", "\n", "\x1b"])).unwrap();
            let Interface { problems, warnings, .. } =
                Target::default().check(file.path()).unwrap();
            fits += usize::from(problems.is_empty());
            let text = [problems, warnings].concat().concat();
            assert!(!text.contains(char::is_control), "{text:?}");
        }
        assert!(fits > 0, "{fits}");
    }
}
