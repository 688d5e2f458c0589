//! Merges values into a JSON configuration. Numbers keep their spelling, and no error quotes a value.

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::value::{RawValue, to_raw_value};

use crate::model::{ValueOrigin, ValueSource};

type Object = BTreeMap<String, Box<RawValue>>;

/// Applies the sources in order, so that later ones win.
pub(super) fn configuration(
    base: &str,
    sources: &[(&ValueSource, &[u8])],
) -> Result<String, String> {
    if sources.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > MAX_TOTAL_BYTES {
        return Err("the values are larger than the limit of 8 MiB in all".into());
    }
    // With nothing to merge it into, a value may be in any format.
    if let ("", [(source, bytes)]) = (base, sources)
        && source.target_path.is_empty()
    {
        return text(&source.origin, bytes).map(Cow::into_owned);
    }
    let mut merged = match base {
        "" => Object::new(),
        _ => serde_json::from_str(base).map_err(|_| "pluginConfig is not a JSON object")?,
    };
    for (ValueSource { origin, target_path }, bytes) in sources {
        let text = text(origin, bytes)?;
        let addition = match target_path.split_first() {
            Some((key, rest)) => nest(key, rest, &text).map_err(|_| "a value cannot be encoded")?,
            None => serde_json::from_str(&text).map_err(|error| {
                let line = error.line().max(1);
                format!("{origin} is not a JSON object (line {line}); to pass it as text, set targetPath")
            })?,
        };
        merge(&mut merged, addition, MAX_DEPTH)?;
    }
    serde_json::to_string(&merged).map_err(|_| "the configuration cannot be encoded".into())
}

/// A Secret's value is exact. A file loses what an editor may have added: a byte-order mark, and
/// carriage returns at the ends of its lines.
fn text<'a>(origin: &ValueOrigin, bytes: &'a [u8]) -> Result<Cow<'a, str>, String> {
    let text = str::from_utf8(bytes).map_err(|_| format!("{origin} is not UTF-8 text"))?;
    Ok(match origin {
        ValueOrigin::Secret { .. } => text.into(),
        ValueOrigin::File(_) => text.trim_start_matches('\u{feff}').replace("\r\n", "\n").into(),
    })
}

/// An object that has `text` under `key` and then the keys in `rest`.
fn nest(key: &str, rest: &[String], text: &str) -> serde_json::Result<Object> {
    let value = match rest.split_first() {
        Some((key, rest)) => to_raw_value(&nest(key, rest, text)?)?,
        None => to_raw_value(text)?,
    };
    Ok([(key.to_owned(), value)].into())
}

/// Two objects under one key are merged. Any other value replaces the earlier one.
fn merge(into: &mut Object, addition: Object, depth_left: usize) -> Result<(), String> {
    let as_object = |value: &RawValue| serde_json::from_str::<Object>(value.get()).ok();
    let depth_left =
        depth_left.checked_sub(1).ok_or("the values are nested deeper than the limit of 32")?;
    for (key, mut value) in addition {
        if let Some(mut earlier) = into.get(&key).and_then(|it| as_object(it))
            && let Some(later) = as_object(&value)
        {
            merge(&mut earlier, later, depth_left)?;
            value = to_raw_value(&earlier).map_err(|_| "a value cannot be encoded")?;
        }
        into.insert(key, value);
    }
    Ok(())
}

const MAX_TOTAL_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 32;

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Each source is a target path and a value. The value is in a Secret if the path starts with `!`.
    fn merged(base: &str, sources: &[(&str, &[u8])]) -> Result<String, String> {
        let source = |path: &str| ValueSource {
            origin: match path.starts_with('!') {
                true => ValueOrigin::Secret { name: "keys".into(), key: "hmac".into() },
                false => ValueOrigin::File("/f".into()),
            },
            target_path: path
                .trim_start_matches('!')
                .split_terminator('.')
                .map(Into::into)
                .collect(),
        };
        let owned: Vec<_> = sources.iter().map(|(path, _)| source(path)).collect();
        configuration(base, &owned.iter().zip(sources.iter().map(|it| it.1)).collect::<Vec<_>>())
    }

    #[test]
    fn later_entries_win_objects_are_merged_and_numbers_keep_their_spelling() {
        let base = r#"{"a":{"big":123456789012345678901234567890,"x":1.10},"list":[1],"s":7}"#;
        let sources: [(_, &[u8]); 3] =
            [("!a.key", b"k\"\r\n"), ("", br#"{"a": {"x": 2.50}, "list": [2]}"#), ("s.t", b"v")];
        assert_eq!(
            merged(base, &sources).unwrap(),
            r#"{"a":{"big":123456789012345678901234567890,"key":"k\"\r\n","x":2.50},"list":[2],"s":{"t":"v"}}"#
        );
    }

    #[test]
    fn a_file_saved_on_windows_gives_the_same_result_and_a_lone_value_may_be_any_text() {
        for path in ["", "rules"] {
            let [clean, windows] = ["{\n\"a\": 1}\n", "\u{feff}{\r\n\"a\": 1}\r\n"]
                .map(|text| merged("{}", &[(path, text.as_bytes())]).unwrap());
            assert_eq!(clean, windows);
        }
        assert_eq!(merged("", &[("!", b"SecRuleEngine On\n")]).unwrap(), "SecRuleEngine On\n");
    }

    #[test]
    fn errors_name_the_origin_and_quote_no_value() {
        let deep = r#"{"a":"#.repeat(40) + "1" + &"}".repeat(40);
        let large = vec![b'x'; MAX_TOTAL_BYTES + 1];
        for (base, path, value, expected) in [
            (
                "{}",
                "!",
                &br#""hunter2""#[..],
                r#"of the Secret "keys" is not a JSON object (line 1)"#,
            ),
            ("{}", "", b"{\n\"a\": hunter2}", r#"the file "/f" is not a JSON object (line 2)"#),
            ("{}", "!a", b"hunter2\xff", "is not UTF-8"),
            (&deep, "", deep.as_bytes(), "deeper than the limit"),
            ("{}", "a", &large, "larger than the limit"),
        ] {
            let error = merged(base, &[(path, value)]).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn any_text_arrives_at_its_path_and_changes_nothing_else() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let pieces = ["\"", "\\", "}", ",\"admin\":true", "\n", "\0", "é", "\u{2028}"];
            let text: String =
                (0..random.usize(..8)).map(|_| random.choice(pieces).unwrap()).collect();
            let result = merged(r#"{"a":{"b":1}}"#, &[("!a.c", text.as_bytes())]).unwrap();
            assert_eq!(result.parse::<Value>().unwrap(), json!({"a": {"b": 1, "c": text}}));
        }
    }
}
