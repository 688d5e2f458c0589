//! The annotations with which a team makes a resource follow a tag.

use std::{collections::BTreeMap, fmt::Display, str::FromStr, time::Duration};

use larder_cache::DigestPrefix;
use larder_fetcher::{Policy, Request, Source, TagRange};
use larder_plugins::{PluginSpec, text::printable};

use super::{Record, record, watched::is_object_name};

const PREFIX: &str = "wasm-larder/";
const SOURCE: &str = "wasm-larder/source";
const SEMVER: &str = "wasm-larder/semver";
const REFRESH_INTERVAL: &str = "wasm-larder/refresh-interval";
const TESTS: &str = "wasm-larder/tests";
pub(crate) const HOLD: &str = "wasm-larder/hold";
pub(crate) const PROMOTE: &str = "wasm-larder/promote";

/// What a resource with the annotation `wasm-larder/source` asks for.
pub(crate) struct Following {
    /// An error is a mistake in the annotations. The gate then goes on serving the recorded release.
    pub(crate) tag: Result<Tag, String>,
    pub(crate) record: Record,
}

/// The tag to follow, and how.
#[derive(Clone, PartialEq)]
pub(crate) struct Tag {
    pub(crate) source: Source,
    pub(crate) semver: Option<TagRange>,
    pub(crate) refresh_interval: Duration,
    /// The name of a ConfigMap.
    pub(crate) tests: Option<String>,
    pub(crate) stay_on: Option<StayOn>,
    /// The module to serve even though it is held back.
    pub(crate) promote: Option<DigestPrefix>,
}

/// Stops following the tag.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StayOn {
    /// Stay on the release that is served.
    Served,
    /// Serve this recorded release.
    Release(DigestPrefix),
}

impl Following {
    /// Returns `None` if the resource follows nothing. `has_login` says whether it names a Secret.
    pub(super) fn parse(annotations: &BTreeMap<String, String>, has_login: bool) -> Option<Self> {
        let source = text_of(annotations, SOURCE)?;
        let record = Record::parse(annotations, has_login);
        Some(Self { tag: Tag::parse(source, annotations, &record), record })
    }
}

impl Tag {
    pub(crate) fn request(&self) -> Request {
        let mut request = Request::new(self.source.clone());
        (request.policy, request.semver) = (Some(Policy::Always), self.semver.clone());
        request
    }

    fn parse(
        url: &str,
        annotations: &BTreeMap<String, String>,
        record: &Record,
    ) -> Result<Self, String> {
        let source: Source = url.parse().map_err(|error| format!("{SOURCE}: {error}"))?;
        if source.is_file() {
            return Err(format!("{SOURCE}: name a registry or a web server, and not a file"));
        }
        let semver = parse(annotations, SEMVER)?;
        if semver.is_some() && !Source::is_bare_repository(url) {
            return Err(format!(
                "{SEMVER} chooses the tag, so {SOURCE} must be an oci:// URL with none"
            ));
        }
        let tests = text_of(annotations, TESTS).map(String::from);
        if tests.as_deref().is_some_and(|name| !is_object_name(name)) {
            return Err(format!(
                "{TESTS} is the name of a ConfigMap in the resource's own namespace"
            ));
        }
        let stay_on = match text_of(annotations, HOLD).map(str::to_ascii_lowercase).as_deref() {
            None | Some("false") => None,
            Some("true") => Some(StayOn::Served),
            Some(_) => parse(annotations, HOLD)?.map(StayOn::Release),
        };
        if let Some(StayOn::Release(digest)) = stay_on
            && record.find(digest).is_none()
        {
            let known = record::RELEASES;
            return Err(format!(
                "{HOLD}: {digest} is no recorded module; take a `module` from {known}"
            ));
        }
        Ok(Self {
            source,
            semver,
            refresh_interval: refresh_interval(annotations)?,
            tests,
            stay_on,
            promote: parse(annotations, PROMOTE)?,
        })
    }
}

/// Names an annotation that looks like one of ours and would do nothing. A misspelt
/// `wasm-larder/tests` must not let releases pass untested.
pub(super) fn find_mistake(annotations: &BTreeMap<String, String>) -> Option<String> {
    let own = [SOURCE, SEMVER, REFRESH_INTERVAL, TESTS, HOLD, PROMOTE];
    let written = [record::SERVED, record::RELEASES, record::SWITCHOVER, record::SECOND_PULL];
    let is_known = |key: &str| own.contains(&key) || written.contains(&key);
    if let Some(key) = annotations.keys().find(|key| key.starts_with(PREFIX) && !is_known(key)) {
        return Some(format!(
            "there is no annotation {}; there are {}",
            printable(key),
            own.join(", ")
        ));
    }
    let lone = own.into_iter().find(|key| text_of(annotations, key).is_some());
    lone.filter(|key| *key != SOURCE).map(|key| format!("{key} has no effect without {SOURCE}"))
}

fn refresh_interval(annotations: &BTreeMap<String, String>) -> Result<Duration, String> {
    let Some(text) = text_of(annotations, REFRESH_INTERVAL) else {
        return Ok(PluginSpec::REFRESH_INTERVAL);
    };
    // The text is put in lower case first, since `5M` would otherwise mean five months.
    let interval = humantime::parse_duration(&text.to_ascii_lowercase()).ok();
    interval.filter(|it| INTERVALS.contains(it)).ok_or_else(|| {
        format!("{REFRESH_INTERVAL} is from 1s to 365d, and reads like 30s, 5m or 24h")
    })
}

fn parse<T: FromStr<Err: Display>>(
    annotations: &BTreeMap<String, String>,
    key: &str,
) -> Result<Option<T>, String> {
    text_of(annotations, key).map(str::parse).transpose().map_err(|error| format!("{key}: {error}"))
}

/// A blank annotation counts as absent, as templates often leave one.
pub(super) fn text_of<'a>(annotations: &'a BTreeMap<String, String>, key: &str) -> Option<&'a str> {
    annotations.get(key).map(|text| text.trim()).filter(|text| !text.is_empty())
}

const INTERVALS: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(365 * 86_400);
