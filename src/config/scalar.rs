//! x

use std::{fmt::Display, str::FromStr};

use serde::{Deserialize, Deserializer, de};

/// A scalar that is parsed as its flag would be.
pub(super) struct Text<T>(pub(super) T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse()
            .map(Self)
            .map_err(|problem| de::Error::custom(format_args!("{text:?} will not do: {problem}")))
    }
}

/// A key that may be absent, null or empty.
pub(super) type Scalar<T> = Option<Text<Blank<T>>>;

/// `None` where a template left it empty.
pub(super) struct Blank<T>(pub(super) Option<T>);

impl<T: FromStr> FromStr for Blank<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        Ok(Self((!text.trim().is_empty()).then(|| text.trim().parse()).transpose()?))
    }
}

pub(super) fn given<T>(value: Scalar<T>) -> Option<T> {
    value?.0.0
}

pub(super) fn values<T>(list: Option<Vec<Text<T>>>) -> Vec<T> {
    list.into_iter().flatten().map(|Text(value)| value).collect()
}

pub(super) fn either<T>(flag: Option<T>, file: Scalar<T>) -> Option<T> {
    flag.or(given(file))
}

pub(super) fn set<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}
