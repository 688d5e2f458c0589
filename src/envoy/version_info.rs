//! The xDS version string: the hash of a resource, and then `;<hash of a name>=<label>` for each
//! plugin that Envoy runs once it has taken the resource.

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
    let labels = own.into_iter().chain(others).take(MAX_LABELS);
    labels.fold(resource.version.clone(), |text, (name, label)| {
        format!("{text};{}{label}", key(name))
    })
}

pub(super) fn label_of(version_info: &str, name: &str) -> Option<VersionLabel> {
    let key = key(name);
    let mut entries = version_info.rsplit(';').take(MAX_LABELS);
    entries.find_map(|entry| entry.strip_prefix(&key)?.parse().ok())
}

fn key(name: &str) -> String {
    format!("{}=", &Digest::of(name).hex()[..8])
}

/// Each response repeats them all.
const MAX_LABELS: usize = 64;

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
