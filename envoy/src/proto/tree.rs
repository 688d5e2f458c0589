//! Builds a message once, for both protobuf and JSON. Each field is given with its tag and its name.

use prost::encoding::{bytes, uint32};
use serde_json::{Map, Value};

use super::messages::Any;

#[derive(Clone, Default)]
pub(crate) struct Tree(Vec<(u32, &'static str, Field)>);

#[derive(Clone)]
pub(crate) enum Field {
    Text(String),
    Number(u32),
    True,
    Message(Tree),
    List(Vec<Tree>),
    /// An `Any` with a message of this type.
    Typed(&'static str, Tree),
    /// An `Any` that is encoded already, and how to turn it into JSON.
    Encoded(Any, fn(Any) -> Value),
}

impl Tree {
    pub(crate) fn of(tag: u32, name: &'static str, field: impl Into<Field>) -> Self {
        Self::default().and(tag, name, field)
    }

    pub(crate) fn and(mut self, tag: u32, name: &'static str, field: impl Into<Field>) -> Self {
        self.0.push((tag, name, field.into()));
        self
    }

    /// A `TypedExtensionConfig`, which is how Envoy names most parts of its configuration.
    pub(crate) fn extension(name: &str, config: Field) -> Self {
        Self::of(1, "name", name).and(2, "typed_config", config)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut encoded = Vec::new();
        for &(tag, _, ref field) in &self.0 {
            let mut put = |contents: Vec<u8>| bytes::encode(tag, &contents, &mut encoded);
            match field {
                Field::Text(text) => put(text.clone().into()),
                Field::Message(tree) => put(tree.encode()),
                Field::List(trees) => trees.iter().map(Self::encode).for_each(put),
                Field::Typed(type_url, tree) => {
                    put(Self::of(1, "", *type_url).and(2, "", tree.clone()).encode());
                }
                Field::Encoded(any, _) => put(prost::Message::encode_to_vec(any)),
                Field::Number(number) => uint32::encode(tag, number, &mut encoded),
                Field::True => uint32::encode(tag, &1, &mut encoded),
            }
        }
        encoded
    }

    fn into_json(self) -> Value {
        let fields = self.0.into_iter().map(|(_, name, field)| (name.into(), field.into_json()));
        Map::from_iter(fields).into()
    }
}

impl Field {
    pub(crate) fn into_json(self) -> Value {
        match self {
            Self::Text(text) => text.into(),
            Self::Number(number) => number.into(),
            Self::True => true.into(),
            Self::Message(tree) => tree.into_json(),
            Self::List(trees) => trees.into_iter().map(Tree::into_json).collect(),
            Self::Typed(type_url, tree) => tree.and(0, "@type", type_url).into_json(),
            Self::Encoded(any, to_json) => to_json(any),
        }
    }
}

impl From<&str> for Field {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Tree> for Field {
    fn from(tree: Tree) -> Self {
        Self::Message(tree)
    }
}
