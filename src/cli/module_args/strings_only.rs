//! Parses a YAML document but keeps only its strings, so that no odd number in it causes an error.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// A document in which each scalar that is neither a string nor null has become `true`.
pub(super) struct StringsOnly(pub(super) Value);

impl<'de> Deserialize<'de> for StringsOnly {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StringsOnly(Value::Null)).map(Self)
    }
}

macro_rules! other_scalars {
    ($($visit:ident: $kind:ty),*) => {$(
        fn $visit<E>(self, _: $kind) -> Result<Value, E> {
            Ok(true.into())
        }
    )*};
}

impl<'de> Visitor<'de> for StringsOnly {
    type Value = Value;

    other_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_i128: i128);
    other_scalars!(visit_u128: u128, visit_f64: f64, visit_bytes: &[u8]);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("YAML")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .map(|result| result.map(|Self(item)| item))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some((key, Self(value))) = entries.next_entry()? {
            map.insert(key, value);
        }
        Ok(map.into())
    }
}
