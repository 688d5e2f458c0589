//! Parses the path of a request to the gate. A name is only ever compared, and never becomes a path.

use larder_cache::Digest;

use super::refusal::Refusal;

/// The gate's only tag.
pub(super) const TAG: &str = "current";

#[derive(Debug, PartialEq)]
pub(super) enum Route<'a> {
    /// `/v2/`, by which a client learns that this is a registry.
    Base,
    Plugin(&'a str, Content),
}

#[derive(Debug, PartialEq)]
pub(super) enum Content {
    CurrentManifest,
    Manifest(Digest),
    Blob(Digest),
    Tags,
    /// The current module as a plain file.
    File,
}

impl<'a> Route<'a> {
    pub(super) fn parse(path: &'a str) -> Result<Self, Refusal> {
        if let Some(name) = path.strip_prefix("/modules/").and_then(|it| it.strip_suffix(".wasm")) {
            return Ok(Self::Plugin(name, Content::File));
        }
        if ["/v2/", "/v2"].contains(&path) {
            return Ok(Self::Base);
        }
        let mut parts = path.strip_prefix("/v2/").unwrap_or_default().rsplitn(3, '/');
        let [reference, kind, name] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        // Some clients escape the colon.
        let digest = || {
            let hex = ["sha256:", "sha256%3A"].iter().find_map(|it| reference.strip_prefix(it));
            hex?.parse().ok()
        };
        let content = match (kind, reference) {
            ("manifests", TAG) => Content::CurrentManifest,
            ("manifests", _) => Content::Manifest(digest().ok_or(Refusal::UnknownManifest)?),
            ("blobs", _) => Content::Blob(digest().ok_or(Refusal::UnknownBlob)?),
            ("tags", "list") => Content::Tags,
            _ => return Err(Refusal::UnknownRoute),
        };
        Ok(Self::Plugin(name, content))
    }
}

/// Whether the page of tags that `n` and `last` ask for has [`TAG`].
pub(super) fn page_has_tag(query: Option<&str>) -> bool {
    url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()).all(
        |(key, value)| match &*key {
            "n" => value != "0",
            "last" => &*value < TAG,
            _ => true,
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_look_like_a_part_of_the_route() {
        let digest = Digest::of("module");
        for (path, name, content) in [
            ("/v2/blobs/manifests/current".into(), "blobs", Content::CurrentManifest),
            ("/v2/team/tags/tags/list".into(), "team/tags", Content::Tags),
            ("/modules/a.wasm.wasm".into(), "a.wasm", Content::File),
            (format!("/v2/v2/blobs/{digest}"), "v2", Content::Blob(digest)),
            (format!("/v2/a/manifests/sha256%3A{}", digest.hex()), "a", Content::Manifest(digest)),
        ] {
            assert_eq!(Route::parse(&path).ok(), Some(Route::Plugin(name, content)), "{path}");
        }
    }

    #[test]
    fn fuzz_whatever_parses_names_a_part_of_the_path_below_one_of_the_two_prefixes() {
        let pieces = [
            "/v2/",
            "/modules/",
            "/",
            "a",
            "..",
            "é",
            ".wasm",
            "/manifests/",
            "current",
            "/tags/list",
        ];
        let mut parsed = 0;
        for mut random in larder_testkit::fuzz::cases(20_000) {
            let path: String =
                (0..random.usize(..6)).map(|_| random.choice(pieces).unwrap()).collect();
            if let Ok(Route::Plugin(name, _)) = Route::parse(&path) {
                let starts = ["/v2/", "/modules/"].map(|prefix| format!("{prefix}{name}"));
                assert!(starts.iter().any(|start| path.starts_with(start)), "{path}");
                parsed += 1;
            }
        }
        assert!(parsed > 100, "{parsed}");
    }
}
