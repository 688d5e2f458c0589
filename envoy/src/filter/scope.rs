//! Turns a plugin's `match` into a predicate.
//!
//! Envoy may be set up to normalise nothing, while the upstream decodes and resolves what it gets.
//! So the predicate also holds for each spelling that an upstream could take for a match.

use larder_plugins::MatchRule;

use super::predicate::{Header, all, any, not};
use crate::proto::tree::Tree;

/// Returns `None` if every request matches.
pub(super) fn predicate(rules: &[MatchRule]) -> Option<Tree> {
    let of_rule = |MatchRule { hosts, path_prefix, methods }: &MatchRule| {
        let parts = [
            (!hosts.is_empty()).then(|| any_host(hosts)),
            (path_prefix.len() > 1).then(|| path(path_prefix)),
            (!methods.is_empty()).then(|| any_method(methods)),
        ];
        parts.iter().any(Option::is_some).then(|| all(parts.into_iter().flatten()))
    };
    let predicates: Vec<_> = rules.iter().map(of_rule).collect::<Option<_>>()?;
    (!predicates.is_empty()).then(|| any(predicates))
}

fn any_host(hosts: &[String]) -> Tree {
    let listed = hosts.iter().flat_map(|host| match host.strip_prefix('*') {
        Some(suffix) => [HOST.ends_with(suffix), HOST.contains(&format!("{suffix}:"))],
        None => [HOST.is(host), HOST.starts_with(&format!("{host}:"))],
    });
    // A final dot, an escape or a user name could hide a listed host.
    any(listed.chain([not(HOST.matches(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*(:[0-9]*)?"))]))
}

fn path(prefix: &str) -> Tree {
    // The path follows the prefix for a while, and then has something that an upstream may decode or
    // drop: an escape, a parameter, a second slash, or a dot at the end of a segment.
    let departures = prefix.char_indices().skip(1).flat_map(|(index, next)| {
        let start = &prefix[..index];
        let odd = [("%", true), (";", true), ("/", start.ends_with('/')), ("./", next == '/')];
        let odd = odd.into_iter().filter(|(_, is_possible)| *is_possible);
        odd.map(move |(odd, _)| PATH.starts_with(&format!("{start}{odd}")))
    });
    any([
        PATH.starts_with(prefix),
        not(PATH.matches("/.*")),
        // These can lead anywhere from anywhere: a segment `.` or `..`, a backslash, and an escape
        // that is or hides a dot.
        PATH.matches(r"[^?]*(/|%2f|%5c)\.\.?([/;?#%].*)?"),
        PATH.matches(r"[^?]*(\\|%2e|%25(2e|2f|5c|25|%)|%c[01]|%e0%80|%u).*"),
        // The first condition spares an ordinary request the long list.
        all([PATH.matches(r"[^?]*([%;]|//|\./).*"), any(departures)]),
    ])
}

fn any_method(methods: &[String]) -> Tree {
    // Servers answer HEAD with their code for GET, and some take the method from these headers.
    let head = methods.iter().any(|method| method == "GET").then_some("HEAD");
    let listed = methods.iter().map(String::as_str).chain(head).map(|it| Header(":method").is(it));
    let overrides = ["x-http-method-override", "x-http-method", "x-method-override"];
    any(listed.chain(overrides.map(|name| Header(name).is_present())))
}

const HOST: Header = Header(":authority");
const PATH: Header = Header(":path");
