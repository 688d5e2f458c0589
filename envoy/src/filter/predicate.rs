//! The conditions of Envoy's matching API, each as a `Predicate` message.

use crate::proto::tree::{Field, Tree};

pub(super) fn any(predicates: impl IntoIterator<Item = Tree>) -> Tree {
    combine(2, "or_matcher", predicates)
}

pub(super) fn all(predicates: impl IntoIterator<Item = Tree>) -> Tree {
    combine(3, "and_matcher", predicates)
}

pub(super) fn not(predicate: Tree) -> Tree {
    Tree::of(4, "not_matcher", predicate)
}

/// Envoy refuses a list of one.
fn combine(tag: u32, name: &'static str, predicates: impl IntoIterator<Item = Tree>) -> Tree {
    match <[Tree; 1]>::try_from(Vec::from_iter(predicates)) {
        Ok([only]) => only,
        Err(several) => Tree::of(tag, name, Tree::of(1, "predicate", Field::List(several))),
    }
}

/// A header of the request. Every condition on it ignores case, and is false if it is absent.
#[derive(Clone, Copy)]
pub(super) struct Header(pub(super) &'static str);

impl Header {
    pub(super) fn is(self, text: &str) -> Tree {
        self.has_text(Tree::of(1, "exact", text))
    }

    pub(super) fn starts_with(self, text: &str) -> Tree {
        self.has_text(Tree::of(2, "prefix", text))
    }

    pub(super) fn ends_with(self, text: &str) -> Tree {
        self.has_text(Tree::of(3, "suffix", text))
    }

    pub(super) fn contains(self, text: &str) -> Tree {
        self.has_text(Tree::of(7, "contains", text))
    }

    /// The pattern must match the whole value, and never matches one that is not UTF-8. Envoy
    /// refuses a pattern whose program has more than 100 instructions.
    pub(super) fn matches(self, pattern: &str) -> Tree {
        let pattern = format!("(?i){pattern}");
        let regex = Tree::of(1, "google_re2", Tree::default()).and(2, "regex", &*pattern);
        self.has(Tree::of(5, "safe_regex", regex))
    }

    /// `\C` is any byte, so this also holds for a value that is not UTF-8.
    pub(super) fn is_present(self) -> Tree {
        self.matches(r"\C*")
    }

    fn has_text(self, matcher: Tree) -> Tree {
        self.has(matcher.and(6, "ignore_case", Field::True))
    }

    fn has(self, matcher: Tree) -> Tree {
        let input = Field::Typed(HEADER_INPUT, Tree::of(1, "header_name", self.0));
        single(input, 2, "value_match", matcher)
    }
}

/// Holds for this share of the values under `key` in the filter state, and not if there is none.
pub(super) fn share_of(key: &str, percent: u8) -> Tree {
    let threshold = Field::Number(100_u32.saturating_sub(percent.into()));
    let hashing = Tree::of(1, "threshold", threshold).and(2, "modulo", Field::Number(100));
    let matcher = Tree::extension("share", Field::Typed(CONSISTENT_HASHING, hashing));
    single(Field::Typed(FILTER_STATE_INPUT, Tree::of(1, "key", key)), 3, "custom_match", matcher)
}

fn single(input: Field, tag: u32, name: &'static str, matcher: Tree) -> Tree {
    let input = Tree::of(1, "input", Tree::extension("input", input));
    Tree::of(1, "single_predicate", input.and(tag, name, matcher))
}

const HEADER_INPUT: &str = "type.googleapis.com/envoy.type.matcher.v3.HttpRequestHeaderMatchInput";
const FILTER_STATE_INPUT: &str =
    "type.googleapis.com/envoy.extensions.matching.common_inputs.network.v3.FilterStateInput";
const CONSISTENT_HASHING: &str = "type.googleapis.com/envoy.extensions.matching.input_matchers.consistent_hashing.v3.ConsistentHashing";
