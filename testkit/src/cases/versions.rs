//! Cases whose result depends on the version of Envoy.

use super::{Case, FAIL_INTERFACE, PASS, abi_table, expect, on};

/// Envoy's minor version, such as 36 for Envoy 1.36.
pub type EnvoyMinor = u32;

/// The version of the program `envoy` on the `PATH`.
pub const NEWEST: EnvoyMinor = 40;
/// The versions of the programs `envoy-1.36` and so on.
pub const OLDER: [EnvoyMinor; 3] = [36, 37, 39];

pub fn version_differences(envoy: EnvoyMinor) -> Vec<Case> {
    let since = |first, name: &str, parts: &str, (new, old), words: &str| {
        let expected = if envoy >= first { new } else { old };
        Case::new(name, parts, expected, if expected == PASS { "" } else { words })
    };
    let version = format!("Envoy 1.{envoy}");
    let mut cases = Vec::new();
    for row in abi_table::imports() {
        if let Some(first) = row.version_of("since") {
            let words = format!("{}, which {version} lacks: run Envoy 1.{first}", row.name);
            cases.push(since(
                first,
                row.name,
                &on("tick", &row.call_with_zeros()),
                (PASS, FAIL_INTERFACE),
                &words,
            ));
        }
        for (place, wrap, refusal) in abi_table::PLACES {
            if let Some(first) = row.version_of(place) {
                let name = format!("{} in the {place}", row.name);
                let mut case =
                    since(first, &name, &wrap(&row.call_with_zeros()), (PASS, refusal), &version);
                case.setup.configuration = "x";
                cases.push(case);
            }
        }
    }
    let main_void =
        |rest: &str| on("_initialize", "") + &format!(r#"(func (export "__main_void") {rest})"#);
    let poll = "poll_oneoff 0 64 1 128";
    cases.extend([
        since(
            39,
            "trap in __main_void",
            &main_void("(result i32) unreachable"),
            ("fail start", PASS),
            "trapped",
        ),
        since(39, "mistyped __main_void", &main_void(""), (FAIL_INTERFACE, PASS), "signature"),
        since(39, "poll", &on("configure", &expect(0, poll)), (PASS, "fail configure"), "trapped"),
        since(
            39,
            "no poll",
            &on("configure", &expect(52, poll)),
            ("fail configure", PASS),
            "trapped",
        ),
    ]);
    cases
}
