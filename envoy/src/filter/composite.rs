//! Wraps a plugin's filter in Envoy's composite filter, to carry out its [`Routing`].
//!
//! A composite filter picks one action for each request, and each action here is one filter. Its
//! `filter_chain` is never used, since Envoy skips the rest of such a chain after a pause. A Wasm
//! filter that is unchanged keeps its VMs, whatever is wrapped around it.

use bytes::Bytes;
use larder_plugins::{Publication, Routing, VersionTag};
use serde_json::Value;

use super::{encode, predicate::share_of, scope};
use crate::proto::tree::{Field, Tree};

/// Encodes the filter with all of its routing, as a `TypedExtensionConfig`.
pub(crate) fn encode(publication: &Publication) -> Bytes {
    let Routing { canary, reloads, rules } = &publication.routing;
    let run = |version: &Publication| run(publication, version, reloads.is_some());
    let (scope, main) = (scope::predicate(rules), || run(publication));
    let on_match = match canary {
        Some(canary) => {
            let split = only_if(share_of(RANDOM_KEY, canary.percent), main());
            Tree::of(1, "matcher", split.and(3, "on_no_match", run(&canary.baseline)))
        }
        None if scope.is_some() || reloads.is_some() => main(),
        None => return publication.filter.bytes.clone(),
    };
    let matcher = match scope {
        Some(predicate) => only_if(predicate, on_match),
        None => always(on_match),
    };
    Tree::extension(&publication.name, composite(matcher)).encode().into()
}

/// The filter's `typed_config` for a file. An Envoy that reads files sends no reports, so only the
/// scope applies.
pub(crate) fn to_json(publication: &Publication) -> Value {
    match scope::predicate(&publication.routing.rules) {
        Some(predicate) => composite(only_if(predicate, run(publication, publication, false))),
        None => filter_of(publication),
    }
    .into_json()
}

/// What a composite filter did with a request, as the access log names it.
#[derive(Debug, PartialEq)]
pub(crate) enum Action {
    Ran(VersionTag),
    Skipped(VersionTag),
}

impl Action {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        match name.split_once('/')? {
            (RAN, tag) => tag.parse().ok().map(Self::Ran),
            (SKIPPED, tag) => tag.parse().ok().map(Self::Skipped),
            _ => None,
        }
    }
}

/// The action that runs `version`, which is the publication itself or its baseline.
///
/// Envoy records an action's name only if it made a filter, and it makes none for a crashed plugin
/// that fails open. With `shows_skips`, an outer composite filter records its name first, and that
/// name stays unless the plugin's action overwrites it.
fn run(publication: &Publication, version: &Publication, shows_skips: bool) -> Tree {
    let name = |word| match publication.tag_of(version) {
        Some(tag) => format!("{word}/{tag}"),
        None => "stand-in".to_owned(),
    };
    let plugin = execute(&name(RAN), filter_of(version));
    if shows_skips { execute(&name(SKIPPED), composite(always(plugin))) } else { plugin }
}

fn filter_of(version: &Publication) -> Field {
    Field::Encoded(encode::typed_config(version.filter.bytes.clone()), encode::to_json)
}

/// An `OnMatch` that hands the request to one filter.
fn execute(name: &str, filter: Field) -> Tree {
    let action = Tree::of(1, "typed_config", Tree::extension(name, filter));
    Tree::of(2, "action", Tree::extension("execute", Field::Typed(EXECUTE_FILTER, action)))
}

fn only_if(predicate: Tree, on_match: Tree) -> Tree {
    let entry = Tree::of(1, "predicate", predicate).and(2, "on_match", on_match);
    Tree::of(1, "matcher_list", Tree::of(1, "matchers", Field::List(vec![entry])))
}

fn always(on_match: Tree) -> Tree {
    Tree::of(3, "on_no_match", on_match)
}

fn composite(matcher: Tree) -> Field {
    let filter = Tree::extension("composite", Field::Typed(COMPOSITE, Tree::default()));
    let fields = Tree::of(2, "extension_config", filter).and(3, "xds_matcher", matcher);
    Field::Typed(TYPE_URL, fields)
}

pub(crate) const TYPE_URL: &str =
    "type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher";
/// The key in the filter state under which Envoy's own configuration puts a random value for each
/// request. `x-request-id` would not do, since a client may choose it.
pub(crate) const RANDOM_KEY: &str = "larder.random";
const COMPOSITE: &str = "type.googleapis.com/envoy.extensions.filters.http.composite.v3.Composite";
const EXECUTE_FILTER: &str =
    "type.googleapis.com/envoy.extensions.filters.http.composite.v3.ExecuteFilterAction";
const RAN: &str = "ran";
const SKIPPED: &str = "skipped";
