//! Plugins log their settings, often just before they fail, and the status must not show those.

use std::collections::BTreeSet;

use larder_preflight::Plugin;
use serde_json::Value;

/// Goes word by word, so that quoting, escaping and reformatting make no difference.
pub(super) struct Redactor(BTreeSet<String>);

impl Redactor {
    pub(super) fn new(plugin: &Plugin) -> Self {
        let mut redactor = Self(BTreeSet::new());
        plugin.environment.values().for_each(|value| redactor.learn(value));
        match serde_json::from_slice(&plugin.configuration) {
            Ok(json) => redactor.learn_values(&json),
            Err(_) => redactor.learn(&String::from_utf8_lossy(&plugin.configuration)),
        }
        redactor
    }

    pub(super) fn apply(&self, line: &str) -> String {
        let is_secret = |word: &str, is_cut: bool| {
            let next = self.0.range(word.to_owned()..).next();
            word.len() >= SHORTEST
                && next.is_some_and(|known| known == word || (is_cut && known.starts_with(word)))
        };
        let pieces = line.split_inclusive(is_separator).map(|piece| {
            let word = piece.trim_end_matches(is_separator);
            // After a backslash, as in `\n`, the first letter is not part of the word.
            let hidden = [Some(word), word.get(1..)].into_iter().flatten();
            match hidden.into_iter().any(|word| is_secret(word, piece.ends_with('…'))) {
                true => piece.replacen(word, "***", 1),
                false => piece.to_owned(),
            }
        });
        pieces.collect()
    }

    /// Keys stay visible, since messages name them.
    fn learn_values(&mut self, json: &Value) {
        match json {
            Value::String(text) => self.learn(text),
            Value::Number(number) => self.learn(&number.to_string()),
            Value::Array(items) => items.iter().for_each(|item| self.learn_values(item)),
            Value::Object(fields) => fields.values().for_each(|value| self.learn_values(value)),
            Value::Null | Value::Bool(_) => {}
        }
    }

    fn learn(&mut self, text: &str) {
        self.0
            .extend(text.split(is_separator).filter(|word| word.len() >= SHORTEST).map(Into::into));
    }
}

fn is_separator(c: char) -> bool {
    !c.is_alphanumeric()
}

const SHORTEST: usize = 3;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_hidden_however_they_are_quoted_or_cut() {
        let mut plugin = Plugin::default();
        plugin.configuration =
            r#"{"auth": [{"key": "hunter2-zebra\nquagga", "pin": 90210}]}"#.into();
        plugin.environment.insert("TOKEN".into(), "swordfish".into());
        let redactor = Redactor::new(&plugin);
        for (line, shown) in [
            (
                r#"bad key: \"hunter2-zebra\nquagga\" pin=90210"#,
                r#"bad key: \"***-***\***\" pin=***"#,
            ),
            ("TOKEN is sword…", "TOKEN is ***…"),
            ("a sword, é", "a sword, é"),
        ] {
            assert_eq!(redactor.apply(line), shown);
        }
        plugin.configuration = "user:hunter2".into();
        assert_eq!(Redactor::new(&plugin).apply("got hunter2"), "got ***");
    }
}
