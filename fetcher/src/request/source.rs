//! Parses, normalises and redacts the URL of a module.

use std::{fmt, path::PathBuf, str::FromStr};

use larder_cache::{Digest, Name};
use url::{Position, Url};

use super::{Policy, Reference, reference::is_host};
use crate::error::{Code, Error, printable};

/// Where a module comes from: `oci://`, `https://`, `http://` or `file://`.
///
/// No scheme means `oci://`. A source prints normalised, without its login or query.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Source {
    pub(crate) location: Location,
    display: String,
    name: Name,
}

/// The kinds of source. Each has a module in `sources/`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Location {
    Registry(Reference),
    Http(Url),
    File(PathBuf),
}

impl Source {
    /// `Always` for `latest`, no tag or a file, and otherwise `IfNotPresent`.
    pub fn default_policy(&self) -> Policy {
        match &self.location {
            Location::Registry(reference) if reference.is_latest() => Policy::Always,
            Location::File(_) => Policy::Always,
            _ => Policy::IfNotPresent,
        }
    }

    /// Whether the source is a local file, which remote callers must not be able to name.
    pub fn is_file(&self) -> bool {
        matches!(self.location, Location::File(_))
    }

    /// The image with that digest in the same repository. `None` unless the source is in a
    /// registry.
    pub fn at(&self, digest: Digest) -> Option<Self> {
        format!("{}@{digest}", self.repository()?).parse().ok()
    }

    /// The URL without its tag and digest. `None` unless the source is in a registry.
    pub fn repository(&self) -> Option<String> {
        let Reference { registry, repository, .. } = self.reference()?;
        Some(format!("oci://{registry}/{repository}"))
    }

    /// Whether `url` names a repository with no tag or digest. Parsing it would add `latest`.
    pub fn is_bare_repository(url: &str) -> bool {
        let has_tag = url.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
        !has_tag && url.parse().is_ok_and(|source: Self| source.reference().is_some())
    }

    /// The tag that `url` has in the same repository as this source, if any.
    pub fn tag_in<'a>(&self, url: &'a str) -> Option<&'a str> {
        url.strip_prefix(&self.repository()?)?.strip_prefix(':').filter(|tag| !tag.contains('@'))
    }

    /// The name under which the cache stores this source.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Masks the login and the query of a URL that did not parse, so that it is safe to show.
    pub fn redact(text: &str) -> String {
        // A password or a query may hold `://` too.
        let scheme_end = text.find("://").filter(|at| !text[..*at].contains([':', '@', '?']));
        let (scheme, rest) = text.split_at(scheme_end.map_or(0, |at| at + 3));
        let is_digest =
            |after: &str| after.starts_with("sha") && after.contains(':') && !after.contains('/');
        let login_end =
            rest.rmatch_indices('@').map(|(at, _)| at).find(|at| !is_digest(&rest[at + 1..]));
        let display = match (login_end, rest.find('?')) {
            // The `@` may be part of the query, or the `?` part of the password, so hide
            // everything.
            (Some(at), Some(query)) if query < at => MASK.to_owned(),
            (login_end, query) => format!(
                "{}{}{}",
                login_end.map_or("", |_| MASK),
                &rest[login_end.unwrap_or(0)..query.map_or(rest.len(), |at| at + 1)],
                query.map_or("", |_| MASK),
            ),
        };
        printable(&format!("{scheme}{display}"), 300)
    }

    /// The `host[:port]`, which is empty for a file.
    pub fn host(&self) -> &str {
        match &self.location {
            Location::Registry(reference) => &reference.registry,
            Location::Http(url) => &url[Position::BeforeHost..Position::AfterPort],
            Location::File(_) => "",
        }
    }

    pub(crate) fn reference(&self) -> Option<&Reference> {
        match &self.location {
            Location::Registry(reference) => Some(reference),
            _ => None,
        }
    }

    pub(crate) fn digest(&self) -> Option<Digest> {
        self.reference()?.digest
    }

    /// Whether the URL has a login or a query, which is masked when it prints.
    pub fn is_redacted(&self) -> bool {
        matches!(&self.location, Location::Http(url) if url.query().is_some() || url.authority().contains('@'))
    }

    /// Gives a redacted URL the cache key of the full URL that it stands for.
    pub(crate) fn with_key(self, key: Digest) -> Self {
        if self.is_redacted() { Self { name: self.name.keyed(key), ..self } } else { self }
    }

    /// Whether a cache entry's `label` can belong to this source. An imported layout may state any
    /// key for a redacted URL, so a matching key is not enough.
    pub(crate) fn may_print_as(&self, label: &str) -> bool {
        let without_login = |text: &str| text.replacen(&format!("//{MASK}@"), "//", 1);
        !(label.contains(MASK) || self.is_redacted())
            || without_login(label) == without_login(&self.display)
    }

    fn new(location: Location, display: String, identity: &str, scope: &str) -> Self {
        Self {
            name: Name::new(identity).scoped(scope).labelled(display.clone()),
            location,
            display,
        }
    }

    fn registry(text: &str) -> Result<Self, String> {
        let reference = Reference::parse(text)?;
        let scope = format!("oci://{}/{}", reference.registry, reference.repository);
        let tag = reference.tag.as_ref().map(|tag| format!(":{tag}")).unwrap_or_default();
        let digest = reference.digest.map(|digest| format!("@{digest}"));
        let display = format!("{scope}{tag}{}", digest.as_deref().unwrap_or_default());
        let identity = format!("{scope}{}", digest.unwrap_or(tag));
        Ok(Self::new(Location::Registry(reference), display, &identity, &scope))
    }

    fn http(text: &str) -> Result<Self, String> {
        // In `user:/word@host` and `user:a@word#@host`, a part of the password would be shown.
        let (_, rest) = text.split_once("://").unwrap_or_default();
        if let Some((authority, after)) = rest.split_once(['/', '\\', '?', '#'])
            && (authority.ends_with(':')
                || authority.contains('@') && rest[authority.len()..].starts_with(['?', '#']))
            && after.contains('@')
        {
            return Err("percent-encode the password".into());
        }
        let mut url = Url::parse(text).map_err(|error| error.to_string())?;
        url.set_fragment(None);
        // The password is left out: a new one names the same module, and its hash must not be
        // stored.
        let user = url.password().map(|_| format!("{}@", url.username())).unwrap_or_default();
        let identity = format!("{}://{user}{}", url.scheme(), &url[Position::BeforeHost..]);
        let scope =
            format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPath]);
        let display = redacted(&url);
        Ok(Self::new(Location::Http(url), display, &identity, &scope))
    }

    fn file(text: &str) -> Result<Self, String> {
        let url =
            Url::parse(text).ok().filter(|url| url.query().is_none() && url.fragment().is_none());
        let parsed = url.and_then(|url| Some((url.to_file_path().ok()?, url)));
        let (path, url) =
            parsed.ok_or("a file is file:///absolute/path, with `?` and `#` percent-encoded")?;
        Ok(Self::new(Location::File(path), url.to_string(), url.as_str(), url.as_str()))
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim_start_matches('\u{feff}').trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("oci", text));
        let parsed = match scheme.to_ascii_lowercase().as_str() {
            _ if text.len() > MAX_LENGTH => Err(format!("it is longer than {MAX_LENGTH} bytes")),
            _ if text.contains(char::is_control) => Err("it holds a control character".to_owned()),
            _ if looks_like_a_path(text) => {
                Err("name a local file as file:///absolute/path".to_owned())
            }
            "oci" => Self::registry(rest),
            "http" | "https" => Self::http(text),
            "file" => Self::file(text),
            _ => Err("the scheme must be oci, https, http or file".to_owned()),
        };
        parsed.map_err(|problem| {
            Error::new(
                Code::InvalidRequest,
                format!("parsing the URL `{}`: {problem}", Self::redact(text)),
            )
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.display)
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.display, f)
    }
}

/// Catches `target/plugin.wasm`, which would otherwise be read as an image on Docker Hub.
fn looks_like_a_path(text: &str) -> bool {
    let has_host = text.split_once('/').is_some_and(|(first, _)| is_host(first));
    text.starts_with(['/', '.', '~']) || (text.ends_with(".wasm") && !has_host)
}

/// Masks the query and the whole login, since the user name is often a token.
fn redacted(url: &Url) -> String {
    let login = if url.authority().contains('@') { format!("{MASK}@") } else { String::new() };
    let query = url.query().map(|_| format!("?{MASK}")).unwrap_or_default();
    format!("{}://{login}{}{query}", url.scheme(), &url[Position::BeforeHost..Position::AfterPath])
}

const MASK: &str = "REDACTED";
/// Signed URLs reach about 2,000 bytes.
const MAX_LENGTH: usize = 8192;
