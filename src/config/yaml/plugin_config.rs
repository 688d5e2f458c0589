//! Turns `pluginConfig` and `vmConfig.configuration` into the text that a plugin reads.

use std::{collections::BTreeMap, fmt};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Number, Value};
use serde_saphyr::{Spanned, Tagged};

use super::{
    Document,
    number::{self, NumberKind, ParsedNumber},
};

/// A string or a number is passed as it was typed, and anything else as compact JSON with sorted
/// keys. The text may hold secrets, so this type has no `Debug`. It can be deserialized only within
/// `yaml::parse`.
pub(in crate::config) struct PluginConfig(pub(in crate::config) String);

impl<'de> Deserialize<'de> for PluginConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::<Node>::deserialize(deserializer)?;
        match value {
            Node::Text(text) => Ok(Self(text)),
            // With no JSON around it, the plugin gets the same bytes for a number as for text.
            Node::Number(_) => {
                let spelling = current_document()?.scalar_at(defined).map(str::to_owned);
                spelling.map(Self).ok_or_else(spelling_unknown)
            }
            Node::Json(Json { text, ambiguous_line: None }) => Ok(Self(text)),
            Node::Json(Json { ambiguous_line: Some(line), .. }) => {
                Err(de::Error::custom(format_args!(
                    "line {line}: a value here could be text or a number; quote it if it is text, \
                     or else write it as a plain number, such as 7 or 1.5"
                )))
            }
        }
    }
}

/// A YAML value as JSON text. It is written as it is parsed, since a tree of values would take
/// many times the memory.
#[derive(Default)]
pub(in crate::config) struct Json {
    /// The JSON text, in which an ambiguous number appears as a string.
    pub(in crate::config) text: String,
    /// The line of the first ambiguous number.
    ambiguous_line: Option<u64>,
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value: Tagged(node, tag), defined, .. } =
            Spanned::<Tagged<Node>>::deserialize(deserializer)?;
        let parsed = match node {
            Node::Json(json) => return Ok(json),
            Node::Text(text) => return Ok(Self::of(quoted(text))),
            Node::Number(parsed) => parsed,
        };
        let document = current_document()?;
        let spelling =
            document.scalar_at(defined).ok_or_else(spelling_unknown)?.trim_matches(['"', '\'']);
        Ok(match number::classify(spelling, &parsed, document.is_json || tag.is_some()) {
            NumberKind::Number(text) => Self::of(text),
            NumberKind::Text => Self::of(quoted(spelling)),
            NumberKind::Ambiguous => {
                Self { text: quoted(spelling), ambiguous_line: Some(defined.line()) }
            }
        })
    }
}

impl Json {
    fn of(text: impl Into<String>) -> Self {
        Self { text: text.into(), ambiguous_line: None }
    }

    /// Appends an item to an unclosed list, or a key and its value to an unclosed mapping.
    fn push(&mut self, key: Option<String>, item: &Self) {
        if self.text.len() > 1 {
            self.text.push(',');
        }
        if let Some(key) = key {
            self.text += &quoted(key);
            self.text.push(':');
        }
        self.text += &item.text;
        self.ambiguous_line = self.ambiguous_line.into_iter().chain(item.ambiguous_line).min();
    }
}

/// One parsed value, before the spelling of a number is taken into account.
enum Node {
    Text(String),
    Number(ParsedNumber),
    Json(Json),
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, or anything that JSON can hold")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Json(Json::of("null")))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        Ok(Node::Json(Json::of(value.to_string())))
    }

    fn visit_str<E>(self, text: &str) -> Result<Node, E> {
        Ok(Node::Text(text.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        Ok(Node::Number(ParsedNumber::Fits(value.into())))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        Ok(Node::Number(ParsedNumber::Fits(value.into())))
    }

    fn visit_i128<E>(self, _: i128) -> Result<Node, E> {
        Ok(Node::Number(ParsedNumber::DoesNotFit))
    }

    fn visit_u128<E>(self, _: u128) -> Result<Node, E> {
        Ok(Node::Number(ParsedNumber::DoesNotFit))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        Ok(Node::Number(
            Number::from_f64(value).map_or(ParsedNumber::DoesNotFit, ParsedNumber::Fits),
        ))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let mut json = Json::of("[");
        while let Some(item) = items.next_element()? {
            json.push(None, &item);
        }
        json.text.push(']');
        Ok(Node::Json(json))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Node, A::Error> {
        let mut sorted = BTreeMap::new();
        while let Some(key) = entries.next_key::<Spanned<String>>()? {
            // `1` and `"1"` are two keys to YAML, but one to JSON.
            if sorted.insert(key.value, entries.next_value::<Json>()?).is_some() {
                let line = key.defined.line();
                return Err(de::Error::custom(format_args!("line {line}: this key is used twice")));
            }
        }
        let mut json = Json::of("{");
        for (key, value) in sorted {
            json.push(Some(key), &value);
        }
        json.text.push('}');
        Ok(Node::Json(json))
    }
}

fn quoted(text: impl Into<Value>) -> String {
    text.into().to_string()
}

fn current_document<E: de::Error>() -> Result<std::rc::Rc<Document>, E> {
    Document::current().ok_or_else(spelling_unknown)
}

fn spelling_unknown<E: de::Error>() -> E {
    E::custom("cannot tell how a number was typed; quote it")
}

#[cfg(test)]
mod tests;
