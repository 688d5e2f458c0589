//! What an unquoted number in a plugin's configuration means, judged by its spelling.

use serde_json::Number;

/// What the YAML parser made of a number.
pub(super) enum Parsed {
    /// A 64-bit integer or a finite float.
    Fits(Number),
    /// A larger integer, an infinity or a NaN.
    DoesNotFit,
}

pub(super) enum Meaning {
    /// A JSON number with exactly the value that was typed.
    Number(String),
    /// No number, though the parser took it for one.
    Text,
    /// It could be either, so the user has to say.
    Ambiguous,
}

/// `is_certain` says that it is a number, as JSON's syntax or a YAML tag does.
pub(super) fn meaning(typed: &str, parsed: &Parsed, is_certain: bool) -> Meaning {
    let unsigned = typed.strip_prefix('-').unwrap_or(typed);
    match parsed {
        Parsed::Fits(_) if !is_certain && could_be_text(unsigned) => Meaning::Ambiguous,
        // Saved versions are identified by the hash of this text, so its form must never change.
        Parsed::Fits(number) if !number.is_f64() || has_same_digits(typed, number) => {
            Meaning::Number(number.to_string())
        }
        Parsed::DoesNotFit if !is_certain && is_digits(unsigned) => Meaning::Ambiguous,
        // A hash such as `12345e6789`. Helm writes these without quotes, even if they had them.
        Parsed::DoesNotFit if !is_certain && unsigned.starts_with(|c: char| c.is_ascii_digit()) => {
            Meaning::Text
        }
        _ if serde_json::from_str::<serde::de::IgnoredAny>(typed).is_ok() => {
            Meaning::Number(typed.into())
        }
        _ => Meaning::Ambiguous,
    }
}

/// Spellings that identifiers and versions also have, and that a number would lose.
fn could_be_text(unsigned: &str) -> bool {
    let is_padded_or_prefixed =
        matches!(unsigned.as_bytes(), [b'0', b'0'..=b'9' | b'x' | b'X' | b'b' | b'B', ..]);
    let is_like_hash = unsigned
        .split_once(['e', 'E'])
        .is_some_and(|(before, after)| is_digits(before) && is_digits(after));
    // `1.10`, but neither `1.0` nor a fraction such as `0.50`.
    let is_like_version = unsigned.split_once('.').is_some_and(|(major, minor)| {
        is_digits(major)
            && is_digits(minor)
            && major != "0"
            && minor.ends_with('0')
            && !minor.trim_matches('0').is_empty()
    });
    let is_long_integer = is_digits(unsigned) && unsigned.parse::<u64>().is_err();
    is_padded_or_prefixed
        || is_like_hash
        || is_like_version
        || is_long_integer
        || unsigned.starts_with('+')
        || unsigned.contains('_')
}

/// Whether the float was not rounded.
fn has_same_digits(typed: &str, float: &Number) -> bool {
    let significant = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(|c: char| !c.is_ascii_digit(), "").trim_matches('0').to_owned()
    };
    significant(typed) == significant(&float.to_string())
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
