//! Decides from its spelling whether an unquoted number in a plugin's configuration is a number or
//! text.

use serde_json::Number;

/// What the YAML parser made of a number.
pub(super) enum ParsedNumber {
    /// A 64-bit integer or a finite float.
    Fits(Number),
    /// A larger integer, an infinity or a NaN.
    DoesNotFit,
}

pub(super) enum NumberKind {
    /// A JSON number with exactly the value that was typed.
    Number(String),
    /// Text that the parser mistook for a number.
    Text,
    /// It could be a number or text, so the user has to say which.
    Ambiguous,
}

/// `is_certain` is true if JSON's syntax or a YAML tag marks the value as a number.
pub(super) fn classify(spelling: &str, parsed: &ParsedNumber, is_certain: bool) -> NumberKind {
    let unsigned = spelling.strip_prefix('-').unwrap_or(spelling);
    match parsed {
        ParsedNumber::Fits(_) if !is_certain && could_be_text(unsigned) => NumberKind::Ambiguous,
        // Saved versions are identified by the hash of this text, so its form must never change.
        ParsedNumber::Fits(number) if !number.is_f64() || has_same_digits(spelling, number) => {
            NumberKind::Number(number.to_string())
        }
        ParsedNumber::DoesNotFit if !is_certain && is_digits(unsigned) => NumberKind::Ambiguous,
        // This is a hash such as `12345e6789`. Helm writes those without quotes, even if they had
        // them.
        ParsedNumber::DoesNotFit
            if !is_certain && unsigned.starts_with(|c: char| c.is_ascii_digit()) =>
        {
            NumberKind::Text
        }
        _ if serde_json::from_str::<serde::de::IgnoredAny>(spelling).is_ok() => {
            NumberKind::Number(spelling.into())
        }
        _ => NumberKind::Ambiguous,
    }
}

/// Whether this could be an identifier or a version, whose spelling would be lost in a number.
fn could_be_text(unsigned: &str) -> bool {
    let is_padded_or_prefixed =
        matches!(unsigned.as_bytes(), [b'0', b'0'..=b'9' | b'x' | b'X' | b'b' | b'B', ..]);
    let is_like_hash = unsigned
        .split_once(['e', 'E'])
        .is_some_and(|(before, after)| is_digits(before) && is_digits(after));
    // This matches `1.10`, but neither `1.0` nor a fraction such as `0.50`.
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

/// Whether `float` has every significant digit of `spelling`, and so was not rounded.
fn has_same_digits(spelling: &str, float: &Number) -> bool {
    let significant = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(|c: char| !c.is_ascii_digit(), "").trim_matches('0').to_owned()
    };
    significant(spelling) == significant(&float.to_string())
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
