//! The xDS version string: the hash of a filter, and then `;<hash of a name>=<label>` for each
//! plugin that Envoy runs once it has accepted the filter.
//!
//! A label identifies a version of a plugin. Envoy reports the version string when it reconnects,
//! so even a sidecar that has lost its state learns what Envoy runs.

use std::collections::HashMap;

use larder_cache::Digest;
use larder_plugins::{Publication, VersionLabel};

/// The version string of one publication: its hash and its own label.
pub(super) fn of(publication: &Publication) -> String {
    let label = publication.label.iter().map(|label| (&publication.name, label));
    filter_hash(publication) + &format_labels(label)
}

pub(super) fn filter_hash(publication: &Publication) -> String {
    publication.filter.digest.hex()[..16].to_owned()
}

/// Formats the part of a version string that follows the hash, from names and their labels.
pub(super) fn format_labels<'a>(
    labels: impl Iterator<Item = (&'a String, &'a VersionLabel)>,
) -> String {
    labels.map(|(name, label)| format!(";{}={label}", name_hash(name))).collect()
}

/// The labels found in version strings, by the hash of each plugin's name.
pub(super) struct Labels<'a>(HashMap<&'a str, &'a str>);

impl<'a> Labels<'a> {
    pub(super) fn parse(versions: impl IntoIterator<Item = &'a str>) -> Self {
        let entries = versions.into_iter().flat_map(|it| it.split(';').skip(1));
        Self(entries.filter_map(|entry| entry.split_once('=')).take(MAX_LABELS).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<VersionLabel> {
        self.0.get(name_hash(name).as_str())?.parse().ok()
    }
}

fn name_hash(name: &str) -> String {
    Digest::of(name).hex()[..8].to_owned()
}

/// This exceeds the number of names that a stream may subscribe to.
const MAX_LABELS: usize = 20_000;

#[cfg(test)]
mod tests {
    use larder_plugins::FilterSlot;
    use larder_testkit::{fuzz, sha256};

    use super::*;
    use crate::filter::encode;

    #[test]
    fn labels_are_found_by_name_and_fuzz_never_panics() {
        let label = |word: &str| {
            format!("{}.0123456789ab.ba9876543210.", sha256(word)).parse::<VersionLabel>().unwrap()
        };
        let label_of = |text: &str, name: &str| Labels::parse([text]).get(name);
        let mut publication =
            Publication::new("auth", encode::stand_in("auth", FilterSlot::default()));
        assert_eq!(of(&publication), "d813a2bc93891ddd");
        publication.label = Some(label("new"));
        let others = format_labels([(&"limit".to_owned(), &label("limit"))].into_iter());
        let text = format!("theirs;v=1/{}{others}", of(&publication));
        let found = ["auth", "limit", "other"].map(|name| label_of(&text, name));
        assert!(found == [Some(label("new")), Some(label("limit")), None], "{text}");

        for mut case in fuzz::cases(2000) {
            let damaged = case.mutate(text.as_bytes(), &[";", "=", ".", "é"]);
            let found = label_of(&String::from_utf8_lossy(&damaged), "auth");
            assert!(found.is_none_or(|label| label.to_string().parse() == Ok(label)));
        }
    }
}
