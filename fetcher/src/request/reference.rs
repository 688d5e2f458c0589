//! Parses OCI image references, such as `registry.example/team/auth:v1`.

use larder_cache::Digest;
use url::Url;

/// A normalised image reference. Every part is safe to put in a URL's path.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Reference {
    pub(crate) registry: String,
    pub(crate) repository: String,
    /// `None` only if there is a digest.
    pub(crate) tag: Option<String>,
    pub(crate) digest: Option<Digest>,
}

impl Reference {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let (rest, digest) = match text.split_once('@') {
            Some((_, after)) if after.contains('/') => {
                return Err("put the login in a docker config".into());
            }
            Some((rest, digest)) if digest.contains(':') => (
                rest,
                Some(digest.parse().map_err(|_| "the digest must be sha256: and 64 hex digits")?),
            ),
            Some(_) => return Err("the digest must be sha256: and 64 hex digits".into()),
            None => (text, None),
        };
        let (registry, rest) = match rest.split_once('/') {
            Some((first, rest)) if is_host(first) => {
                (normalised_registry(first).ok_or("the registry is not a host[:port]")?, rest)
            }
            _ => (DOCKER_HUB.to_owned(), rest),
        };
        let (repository, tag) = match rest.split_once(':') {
            Some((repository, tag)) if is_tag(tag) => (repository, Some(tag)),
            Some(_) => return Err("a tag is up to 128 letters, digits, `_`, `.` and `-`".into()),
            None => (rest, digest.is_none().then_some(LATEST)),
        };
        if repository.len() > 255 || !repository.split('/').all(is_path_component) {
            return Err("a repository is up to 255 lower-case letters and digits, joined by `/`, `.`, `_` or `-`".into());
        }
        let library =
            if registry == DOCKER_HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Self {
            registry,
            repository: format!("{library}{repository}"),
            tag: tag.map(str::to_owned),
            digest,
        })
    }

    pub(crate) fn is_latest(&self) -> bool {
        self.digest.is_none() && self.tag.as_deref() == Some(LATEST)
    }

    /// The `host[:port]` that serves the API.
    pub(crate) fn endpoint(&self) -> &str {
        if self.registry == DOCKER_HUB { "registry-1.docker.io" } else { &self.registry }
    }

    /// The digest or else the tag, as the manifest's URL has it.
    pub(crate) fn selector(&self) -> String {
        self.digest
            .map(|digest| digest.to_string())
            .or_else(|| self.tag.clone())
            .unwrap_or_default()
    }
}

/// Docker's rule for telling a registry from the first part of a repository.
pub(super) fn is_host(first: &str) -> bool {
    first.contains(['.', ':']) || first.eq_ignore_ascii_case("localhost")
}

pub(super) fn normalised_registry(text: &str) -> Option<String> {
    if !text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte))
        || text.ends_with(':')
    {
        return None;
    }
    // Keep an explicit port 443, since the keys of a docker config must match it.
    let url = Url::parse(&format!("https://{text}")).ok()?;
    let port = url.port_or_known_default().filter(|_| text.contains(':') && !text.ends_with(']'));
    Some(match (url.host_str()?, port) {
        ("index.docker.io" | "registry-1.docker.io", None) => DOCKER_HUB.to_owned(),
        (host, None) => host.to_owned(),
        (host, Some(port)) => format!("{host}:{port}"),
    })
}

fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

pub(super) fn is_path_component(text: &str) -> bool {
    let is_word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.starts_with(is_word)
        && text.ends_with(is_word)
        && text.split(is_word).all(|joint| {
            matches!(joint, "." | "_" | "__") || joint.bytes().all(|byte| byte == b'-')
        })
}

const DOCKER_HUB: &str = "docker.io";
const LATEST: &str = "latest";
