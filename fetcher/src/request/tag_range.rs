//! Ranges of version tags, written as in Flux and Helm.
//!
//! The `semver` crate's own requirements are Cargo's. They read `1.2.3` as `^1.2.3` and have no
//! `||`, so only its versions are used.

use std::{fmt, ops::Bound, ops::RangeBounds, str::FromStr};

use semver::{BuildMetadata, Prerelease, Version};

use crate::error::{Code, Error, printable};

/// A range such as `^1.2` or `>=1.0.0 <2.0.0 || 3.x`. It prints as it was written.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct TagRange {
    text: String,
    /// A version must satisfy all comparisons of one alternative.
    alternatives: Vec<Vec<Comparison>>,
}

impl TagRange {
    /// Whether the tag is three numbers, with an optional `v` and pre-release, within the range.
    pub fn contains(&self, tag: &str) -> bool {
        version_of(tag).is_some_and(|version| self.includes(&version))
    }

    /// Keeps the tags that are within the range, and sorts them from the highest down.
    pub(crate) fn select(&self, tags: impl IntoIterator<Item = String>) -> Vec<String> {
        let versions = tags.into_iter().filter_map(|tag| Some((version_of(&tag)?, tag)));
        let mut selected: Vec<_> = versions.filter(|(it, _)| self.includes(it)).collect();
        selected.sort();
        selected.dedup();
        selected.into_iter().rev().map(|(_, tag)| tag).collect()
    }

    /// Whether both tags are versions, and the first is the lower one.
    pub fn is_lower(tag: &str, other: &str) -> bool {
        version_of(tag).zip(version_of(other)).is_some_and(|(first, second)| first < second)
    }

    fn includes(&self, version: &Version) -> bool {
        self.alternatives.iter().any(|all| {
            (version.pre.is_empty() || all.iter().any(|it| it.names_prerelease))
                && all.iter().all(|it| it.bounds.contains(version) != it.is_negated)
        })
    }
}

impl FromStr for TagRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let alternatives = text.split("||").map(parse_alternative).collect::<Option<_>>();
        match alternatives.filter(|_| text.len() <= MAX_LENGTH) {
            Some(alternatives) => Ok(Self { text: text.into(), alternatives }),
            None => Err(Error::new(
                Code::InvalidRequest,
                format!(
                    "a range is up to {MAX_LENGTH} bytes, and reads like ^1.2, ~1.2.3, 1.x or \
                     >=1.0.0 <2.0.0"
                ),
            )),
        }
    }
}

impl fmt::Display for TagRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.text, MAX_LENGTH))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Comparison {
    bounds: (Bound<Version>, Bound<Version>),
    is_negated: bool,
    names_prerelease: bool,
}

/// Commas and spaces both join comparisons, and a space may also follow an operator.
fn parse_alternative(text: &str) -> Option<Vec<Comparison>> {
    let is_operator = |c: char| "<>=!~^".contains(c);
    let text = text.replace(',', " ");
    let (mut words, mut all) = (text.split_whitespace().peekable(), Vec::new());
    while let Some(word) = words.next() {
        let (operator, version) =
            word.split_at(word.find(|c| !is_operator(c)).unwrap_or(word.len()));
        let version = if version.is_empty() { words.next()? } else { version };
        if operator.is_empty() && words.next_if_eq(&"-").is_some() {
            all.extend([
                Comparison::parse(">=", version)?,
                Comparison::parse("<=", words.next()?)?,
            ]);
        } else {
            all.push(Comparison::parse(operator, version)?);
        }
    }
    (!all.is_empty()).then_some(all)
}

impl Comparison {
    fn parse(operator: &str, text: &str) -> Option<Self> {
        use Bound::{Excluded, Included, Unbounded};
        let (numbers, pre) = parse_partial(text)?;
        let lowest = version(&numbers, pre.clone());
        // The end of all versions that start with the first `count` numbers.
        let end_of = |count: usize| match numbers[..count.min(numbers.len())].split_last() {
            Some((last, first)) => {
                let next = [first, &[last.checked_add(1)?]].concat();
                Some(Excluded(version(&next, Prerelease::new("0").ok()?)))
            }
            None => Some(Unbounded),
        };
        let end = if numbers.len() == 3 { Included(lowest.clone()) } else { end_of(3)? };
        let first_non_zero = numbers.iter().position(|number| *number > 0).unwrap_or(2);
        let (bounds, is_negated) = match operator {
            "" | "=" => ((Included(lowest), end), false),
            "!=" => ((Included(lowest), end), true),
            ">=" | "=>" => ((Included(lowest), Unbounded), false),
            "<" => ((Included(lowest), Unbounded), true),
            "<=" | "=<" => ((Unbounded, end), false),
            ">" => ((Unbounded, end), true),
            "~" | "~>" => ((Included(lowest), end_of(2)?), false),
            "^" => ((Included(lowest), end_of(first_non_zero + 1)?), false),
            _ => return None,
        };
        Some(Self { bounds, is_negated, names_prerelease: !pre.is_empty() })
    }
}

/// Returns the numbers before the first wildcard, and the pre-release.
fn parse_partial(text: &str) -> Option<(Vec<u64>, Prerelease)> {
    let text = text.strip_prefix(['v', 'V']).unwrap_or(text);
    let (core, pre) = match text.split_once('-') {
        Some((_, "")) => return None,
        Some((core, pre)) => (core, Prerelease::new(pre).ok()?),
        None => (text, Prerelease::EMPTY),
    };
    let is_wildcard = |part: &&str| ["x", "X", "*"].contains(part);
    let parts: Vec<_> = core.split('.').collect();
    let (given, rest) = parts.split_at(parts.iter().position(is_wildcard).unwrap_or(parts.len()));
    let numbers = given.iter().map(|part| part.parse().ok()).collect::<Option<_>>()?;
    (parts.len() <= 3 && rest.iter().all(is_wildcard)).then_some((numbers, pre))
}

fn version(numbers: &[u64], pre: Prerelease) -> Version {
    let [major, minor, patch] = [0, 1, 2].map(|index| numbers.get(index).copied().unwrap_or(0));
    Version { major, minor, patch, pre, build: BuildMetadata::EMPTY }
}

/// A tag cannot hold the `+` of build metadata, so text that has one is no tag.
fn version_of(tag: &str) -> Option<Version> {
    let version = Version::parse(tag.strip_prefix('v').unwrap_or(tag)).ok()?;
    (version.build.is_empty() && tag.len() <= 128).then_some(version)
}

const MAX_LENGTH: usize = 256;

#[cfg(test)]
mod tests {
    use super::*;

    const TAGS: &str = "latest 1 1.2 01.2.3 1.2.3+x ../1.2.3 0.0.3 0.0.4 0.2.3 0.3.0 1.1.0 v1.2.0 1.2.3 \
                        1.3.0-rc.2 1.3.0-rc.10 1.10.0 2.0.0-rc.1 2.0.0";

    fn select(range: &str) -> String {
        let tags = TAGS.split_whitespace().map(String::from);
        range.parse::<TagRange>().unwrap().select(tags).join(" ")
    }

    #[test]
    fn ranges_select_their_tags_from_the_highest_down() {
        for (range, tags) in [
            ("^1.2", "1.10.0 1.2.3 v1.2.0"),
            (" ^ v1.2.1 ", "1.10.0 1.2.3"),
            ("^0.2.1", "0.2.3"),
            ("^0.0.3", "0.0.3"),
            ("^0.0", "0.0.4 0.0.3"),
            ("^0", "0.3.0 0.2.3 0.0.4 0.0.3"),
            ("~1.2.1", "1.2.3"),
            ("~1", "1.10.0 1.2.3 v1.2.0 1.1.0"),
            ("1.2.0", "v1.2.0"),
            ("1.2", "1.2.3 v1.2.0"),
            ("1.2.x", "1.2.3 v1.2.0"),
            (">1.2", "2.0.0 1.10.0"),
            (">1.2.0, <= 1.10", "1.10.0 1.2.3"),
            (">=1.0.0 <2.0.0 !=1.2.3", "1.10.0 v1.2.0 1.1.0"),
            ("1.1 - 1.2", "1.2.3 v1.2.0 1.1.0"),
            ("0.3.x || >=2", "2.0.0 0.3.0"),
            ("*", "2.0.0 1.10.0 1.2.3 v1.2.0 1.1.0 0.3.0 0.2.3 0.0.4 0.0.3"),
            ("^1.2.3-0", "1.10.0 1.3.0-rc.10 1.3.0-rc.2 1.2.3"),
            (">=1.10.0-0", "2.0.0 2.0.0-rc.1 1.10.0"),
            ("1.3.0-rc.2 || ^2", "2.0.0 1.3.0-rc.2"),
        ] {
            assert_eq!(select(range), tags, "{range}");
        }
    }

    #[test]
    fn other_text_is_no_range() {
        let too_large = format!("^{}", u64::MAX);
        for text in
            ["", "latest", "^", "1.x.3", "1.2.3.4", "1 ||", "1 -", ">>1", "1.2-", &too_large]
        {
            assert!(text.parse::<TagRange>().is_err(), "{text}");
        }
    }

    #[test]
    fn fuzz_any_range_selects_a_prerelease_only_if_it_names_one() {
        let pieces =
            ["^", "~", ">", "<", "=", "!", " ", ",", "||", " - ", "0", "1", "2", ".", "x", "é"];
        let mut parsed = 0;
        for mut random in larder_testkit::fuzz::cases(20_000) {
            let text: String =
                (0..random.usize(1..8)).map(|_| random.choice(pieces).unwrap()).collect();
            if text.parse::<TagRange>().is_ok() {
                assert!(!select(&text).contains('-'), "{text}");
                parsed += 1;
            }
        }
        assert!(parsed > 500, "{parsed}");
    }
}
