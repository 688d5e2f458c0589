//! Hides a plugin's settings in what it logs. Plugins often log their settings just before they
//! fail, and the status must not show them.

use std::collections::BTreeSet;

use larder_preflight::Plugin;
use serde_json::Value;

/// Replaces each word of the settings by `***`. It goes word by word, so that quoting, escaping and
/// reformatting make no difference.
#[derive(Default)]
pub struct Redactor {
    words: BTreeSet<String>,
    /// Values such as `a1!b2@`, whose words are all too short to hide.
    whole_values: Vec<String>,
}

impl Redactor {
    /// Learns the plugin's configuration and variables.
    pub fn new(plugin: &Plugin) -> Self {
        let mut redactor = Self::default();
        plugin.environment.values().for_each(|value| redactor.learn(value));
        for configuration in [&plugin.configuration, &plugin.vm_configuration] {
            match serde_json::from_slice(configuration) {
                Ok(json) => redactor.learn_values(&json),
                Err(_) => redactor.learn(&String::from_utf8_lossy(configuration)),
            }
        }
        redactor
    }

    /// Returns the line with the settings hidden.
    pub fn apply(&self, line: &str) -> String {
        let is_secret = |word: &str, is_cut: bool| {
            let next = self.words.range(word.to_owned()..).next();
            word.len() >= SHORTEST
                && next.is_some_and(|known| known == word || (is_cut && known.starts_with(word)))
        };
        let line = self
            .whole_values
            .iter()
            .fold(line.to_owned(), |line, value| line.replace(value, "***"));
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

    fn learn_values(&mut self, json: &Value) {
        match json {
            Value::String(text) => self.learn(text),
            Value::Number(number) => self.learn(&number.to_string()),
            Value::Array(items) => items.iter().for_each(|item| self.learn_values(item)),
            Value::Object(fields) => {
                // Error messages need to name keys, so only keys that look like a token are hidden.
                let is_token = |key: &&String| {
                    key.len() > LONGEST_KEY || key.contains(|c: char| c.is_ascii_digit())
                };
                fields.keys().filter(is_token).for_each(|key| self.learn(key));
                fields.values().for_each(|value| self.learn_values(value));
            }
            Value::Null | Value::Bool(_) => {}
        }
    }

    fn learn(&mut self, text: &str) {
        let mut words = text.split(is_separator).filter(|word| word.len() >= SHORTEST).peekable();
        if words.peek().is_none() && text.trim().len() >= SHORTEST {
            self.whole_values.push(text.trim().to_owned());
        }
        self.words.extend(words.map(Into::into));
    }
}

fn is_separator(c: char) -> bool {
    !c.is_alphanumeric()
}

const SHORTEST: usize = 3;
const LONGEST_KEY: usize = 24;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_hidden_however_they_are_quoted_or_cut() {
        let mut plugin = Plugin::default();
        plugin.configuration =
            r#"{"auth": [{"key": "hunter2-zebra\nquagga", "pin": 90210, "k7Qz": "a1!b2@"}]}"#
                .into();
        plugin.environment.insert("TOKEN".into(), "swordfish".into());
        let redactor = Redactor::new(&plugin);
        for (line, shown) in [
            (
                r#"bad key: \"hunter2-zebra\nquagga\" pin=90210"#,
                r#"bad key: \"***-***\***\" pin=***"#,
            ),
            ("TOKEN is sword…", "TOKEN is ***…"),
            ("a sword, é", "a sword, é"),
            ("auth: k7Qz is a1!b2@", "auth: *** is ***"),
        ] {
            assert_eq!(redactor.apply(line), shown);
        }
        plugin.configuration = "user:hunter2".into();
        assert_eq!(Redactor::new(&plugin).apply("got hunter2"), "got ***");
    }
}
