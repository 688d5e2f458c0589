//! Matches repositories against a docker config's keys and a provider's `matchImages`.
//!
//! The rules are kubelet's, except that a pattern's path must match whole path segments.

use std::cmp::Reverse;

use wildmatch::WildMatch;

#[derive(Debug, Clone)]
pub(crate) struct RegistryPattern {
    host: String,
    port: Option<String>,
    path: String,
}

impl RegistryPattern {
    pub(crate) fn parse(text: &str) -> Self {
        let text = text.trim().to_ascii_lowercase();
        let rest = text.split_once("://").map_or(text.as_str(), |(_, rest)| rest);
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let path = match path.split_once('/') {
            Some(("v1" | "v2", rest_of_path)) => rest_of_path,
            _ if matches!(path, "v1" | "v2") => "",
            _ => path,
        };
        let (host, port) = split_authority(authority);
        Self {
            host: host.to_owned(),
            port: port.map(str::to_owned),
            path: path.trim_end_matches('/').to_owned(),
        }
    }

    pub(crate) fn covers(&self, registry: &str, repository: &str) -> bool {
        let registry = registry.to_ascii_lowercase();
        let (host, port) = split_authority(&registry);
        let repository = repository.to_ascii_lowercase();
        let rest_of_path = repository.strip_prefix(&self.path);
        port == self.port.as_deref()
            && (self.path.is_empty()
                || rest_of_path.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')))
            && host.split('.').count() == self.host.split('.').count()
            && self
                .host
                .split('.')
                .zip(host.split('.'))
                .all(|(pattern, label)| WildMatch::new(pattern).matches(label))
    }

    /// A sort key that puts the most specific pattern first.
    pub(crate) fn specificity_order(&self) -> impl Ord + use<> {
        (Reverse(self.path.len()), self.host.matches('*').count(), Reverse(self.host.len()))
    }
}

fn split_authority(authority: &str) -> (&str, Option<&str>) {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, Some(port)),
        _ => (authority, None),
    };
    match host {
        "index.docker.io" | "registry-1.docker.io" => ("docker.io", port),
        _ => (host, port),
    }
}
