//! The scalars of a test: text that may be typed as a number, bodies, headers and properties.

use std::{collections::BTreeMap, fmt, marker::PhantomData};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{Location, Spanned};

use crate::types::printable;

/// A scalar as its text, or else a list of texts or a mapping `M`.
pub(super) enum Node<M> {
    Null,
    Text(String),
    /// A number or a boolean, as JSON writes it.
    Typed(String),
    List(Vec<Text>),
    Map(M),
}

impl<'de, M: Deserialize<'de>> Deserialize<'de> for Node<M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor(PhantomData))
    }
}

impl<'de, M: Deserialize<'de>> Node<M> {
    /// Reads a value whose text matters. The parser gives no spelling of a number, only its length,
    /// so one that would change, as `1.10` does to `1.1`, is refused.
    pub(super) fn as_spelled<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::<Self>::deserialize(deserializer)?;
        let Self::Typed(text) = value else { return Ok(value) };
        // Only YAML has locations.
        if defined == Location::UNKNOWN || defined.span().len() == text.len() as u64 {
            return Ok(Self::Text(text));
        }
        Err(de::Error::custom(format_args!("quote this value, or it would be read as {text}")))
    }
}

struct NodeVisitor<M>(PhantomData<M>);

impl<'de, M: Deserialize<'de>> Visitor<'de> for NodeVisitor<M> {
    type Value = Node<M>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_unit<E>(self) -> Result<Node<M>, E> {
        Ok(Node::Null)
    }

    fn visit_none<E>(self) -> Result<Node<M>, E> {
        Ok(Node::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Node<M>, E> {
        Ok(Node::Text(text.to_owned()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node<M>, E> {
        Ok(Node::Typed(value.to_string()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Node<M>, E> {
        Ok(Node::Typed(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Node<M>, E> {
        Ok(Node::Typed(number.to_string()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Node<M>, E> {
        Ok(Node::Typed(format!("{number:?}")))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Node<M>, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Node<M>, A::Error> {
        M::deserialize(de::value::MapAccessDeserializer::new(entries)).map(Node::Map)
    }
}

/// Text, which may be typed as a number or a boolean.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub(crate) struct Text(pub(crate) String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Node::<de::IgnoredAny>::as_spelled(deserializer)? {
            Node::Text(text) => Ok(Self(text)),
            _ => Err(de::Error::custom("text is needed here; put it in quotes")),
        }
    }
}

/// A body, in the chunks in which it is sent.
#[derive(Clone, Default, PartialEq, Eq, Serialize)]
pub(crate) struct Chunks(pub(crate) Vec<Text>);

impl<'de> Deserialize<'de> for Chunks {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut chunks = match Node::<de::IgnoredAny>::as_spelled(deserializer)? {
            Node::Null => Vec::new(),
            Node::Text(text) => vec![Text(text)],
            Node::List(chunks) => chunks,
            _ => return Err(de::Error::custom("a body is text, so put JSON in quotes")),
        };
        chunks.retain(|chunk| !chunk.0.is_empty());
        Ok(Self(chunks))
    }
}

/// A header's name in lower case. `host` is `:authority`, as it is for a plugin.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct HeaderName(pub(crate) String);

impl TryFrom<String> for HeaderName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let name = name.trim().to_ascii_lowercase();
        if !is_token(name.strip_prefix(':').unwrap_or(&name)) {
            return Err(format!("`{}` is not the name of a header", printable(&name, 60)));
        }
        Ok(Self(if name == "host" { ":authority".into() } else { name }))
    }
}

pub(super) fn is_token(text: &str) -> bool {
    !text.is_empty()
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c))
}

/// Values by the names of headers. Two names that differ only in case are refused, since one of
/// them would be lost.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub(crate) struct Headers<V = Text>(pub(crate) BTreeMap<HeaderName, V>);

impl<V> Default for Headers<V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Headers<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut headers = BTreeMap::new();
        for (name, value) in or_default::<_, BTreeMap<String, V>>(deserializer)? {
            let name = HeaderName::try_from(name).map_err(de::Error::custom)?;
            if headers.insert(name.clone(), value).is_some() {
                return Err(de::Error::custom(format_args!("the header {} is here twice", name.0)));
            }
        }
        Ok(Self(headers))
    }
}

/// The value of one of Envoy's attributes, or those of the attributes below it.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub(crate) enum Property {
    Absent,
    Text(String),
    /// A number or a boolean.
    Typed(serde_json::Value),
    Nested(BTreeMap<String, Property>),
}

impl<'de> Deserialize<'de> for Property {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(match Node::deserialize(deserializer)? {
            Node::Null => Self::Absent,
            Node::Text(text) => Self::Text(text),
            Node::Typed(text) => Self::Typed(text.parse().map_err(de::Error::custom)?),
            Node::Map(properties) => Self::Nested(properties),
            Node::List(_) => return Err(de::Error::custom("a property cannot be a list")),
        })
    }
}

/// Reads a section that may be left empty.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
