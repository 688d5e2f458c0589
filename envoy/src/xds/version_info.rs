//! The xDS version string: the hash of a resource, and then `;<hash of a name>=<label>` for each
//! plugin that Envoy runs once it has taken the resource.

use std::collections::HashMap;

use larder_cache::Digest;

use super::Resource;
use crate::plugins::VersionLabel;

/// `others` are what else Envoy runs, where one version string stands for a whole stream.
pub(super) fn of<'a>(
    resource: &'a Resource,
    others: impl IntoIterator<Item = (&'a String, &'a VersionLabel)>,
) -> String {
    let own = resource.label.as_ref().map(|label| (&resource.name, label));
    let others = others.into_iter().filter(|(name, _)| **name != resource.name);
    resource.version.clone() + &entries(own.into_iter().chain(others))
}

/// What follows the hash.
pub(super) fn entries<'a>(labels: impl Iterator<Item = (&'a String, &'a VersionLabel)>) -> String {
    let entries: Vec<_> = labels.map(|(name, label)| format!(";{}={label}", key(name))).collect();
    entries.concat()
}

pub(super) fn label_of(version_info: &str, name: &str) -> Option<VersionLabel> {
    Labels::parse([version_info]).get(name)
}

/// The labels in some version strings, by the hash of their names.
pub(super) struct Labels<'a>(HashMap<&'a str, &'a str>);

impl<'a> Labels<'a> {
    pub(super) fn parse(versions: impl IntoIterator<Item = &'a str>) -> Self {
        let entries = versions.into_iter().flat_map(|it| it.split(';').skip(1));
        Self(entries.filter_map(|entry| entry.split_once('=')).take(MAX_LABELS).collect())
    }

    pub(super) fn get(&self, name: &str) -> Option<VersionLabel> {
        self.0.get(key(name).as_str())?.parse().ok()
    }
}

fn key(name: &str) -> String {
    Digest::of(name).hex()[..8].to_owned()
}

/// More than a stream can have names.
const MAX_LABELS: usize = 20_000;

#[cfg(test)]
mod tests {
    use larder_testkit::{fuzz, sha256};

    use super::*;
    use crate::plugins::Slot;

    #[test]
    fn labels_are_found_by_name_and_fuzz_never_panics() {
        let label = |word: &str| {
            format!("{}.0123456789ab.ba9876543210.", sha256(word)).parse::<VersionLabel>().unwrap()
        };
        let mut resource = Resource::stand_in("auth", Slot::default());
        assert_eq!(of(&resource, []), "d813a2bc93891ddd");
        resource.label = Some(label("new"));
        let (names, labels) = (["auth", "limit"].map(String::from), [label("old"), label("limit")]);
        let text = format!("theirs;v=1/{}", of(&resource, names.iter().zip(&labels)));
        let found = ["auth", "limit", "other"].map(|name| label_of(&text, name));
        assert!(found == [Some(label("new")), Some(label("limit")), None], "{text}");

        for mut case in fuzz::cases(2000) {
            let damaged = case.mutate(text.as_bytes(), &[";", "=", ".", "é"]);
            let found = label_of(&String::from_utf8_lossy(&damaged), "auth");
            assert!(found.is_none_or(|label| label.to_string().parse() == Ok(label)));
        }
    }
}
