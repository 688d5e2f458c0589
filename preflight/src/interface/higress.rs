//! What Higress's proxy offers beyond Envoy: an ABI marker of its own, and more host functions.

use super::{
    Module,
    abi::{Abi, MARKER_PREFIX, Signature},
    signature,
};
use crate::types::{Host, Target};

/// Checks the Higress-specific parts of a module and takes them out of `module`, so that the rest
/// can be checked as for Envoy.
pub(super) fn take_higress_parts(module: &mut Module<'_>, target: &Target) -> Vec<String> {
    if target.host != Host::Higress {
        return Vec::new();
    }
    // 0.2.100 gives callbacks more results to choose from, and has the signatures of 0.2.1.
    let is_higress_marker = |marker: &str| marker.strip_prefix(MARKER_PREFIX) == Some("0_2_100");
    let abi = module.markers().find_map(|it| {
        if is_higress_marker(it) { Some(Abi::V0_2_1) } else { Abi::from_marker(it) }
    });
    module.abi = abi;

    let mut problems = Vec::new();
    let mut check = |name: &str, found: Signature, parameters: usize, results: usize| {
        let expected = Signature::new(vec!["i32"; parameters], vec!["i32"; results]);
        if found != expected {
            problems.push(format!(
                "its {name} has the signature {found}, but Higress has {expected}: update its SDK"
            ));
        }
    };
    for (name, function) in module.functions().filter(|(name, _)| *name == REDIS_CALLBACK) {
        check(name, signature(function), 4, 0);
    }
    let mut imports = std::mem::take(&mut module.imports);
    imports.retain(|(from, name, entity)| {
        let row = HOST_FUNCTIONS.iter().find(|(own, _)| *from == "env" && own == name);
        let own = row.zip(module.function(entity));
        if let Some(((_, parameters), function)) = own {
            check(name, signature(function), *parameters, 1);
        }
        own.is_none()
    });
    module.imports = imports;
    problems
}

/// The name of each function and its number of `i32` parameters. Each returns one `i32`.
const HOST_FUNCTIONS: [(&str, usize); 5] = [
    ("proxy_get_upstream_hosts", 2),
    ("proxy_inject_encoded_data_to_filter_chain", 3),
    ("proxy_redis_call", 5),
    ("proxy_redis_init", 7),
    ("proxy_set_upstream_override_host", 2),
];
const REDIS_CALLBACK: &str = "proxy_on_redis_call_response";
