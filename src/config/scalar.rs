//! Reads single values from the configuration file, and merges them with flags and defaults.

use std::{fmt::Display, str::FromStr};

use serde::{Deserialize, Deserializer, de};

/// A value in the file that is parsed with `FromStr`, as its flag would be.
pub(super) struct Parsed<T>(pub(super) T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse()
            .map(Self)
            .map_err(|problem| de::Error::custom(format_args!("{text:?} will not do: {problem}")))
    }
}

/// The value of a key that may be absent, null or empty.
pub(super) type Scalar<T> = Option<Parsed<MaybeBlank<T>>>;

/// Holds `None` if the text is blank, as templates often leave it.
pub(super) struct MaybeBlank<T>(pub(super) Option<T>);

impl<T: FromStr> FromStr for MaybeBlank<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        Ok(Self((!text.trim().is_empty()).then(|| text.trim().parse()).transpose()?))
    }
}

pub(super) fn value_of<T>(value: Scalar<T>) -> Option<T> {
    value?.0.0
}

pub(super) fn values_of<T>(list: Option<Vec<Parsed<T>>>) -> Vec<T> {
    list.into_iter().flatten().map(|Parsed(value)| value).collect()
}

pub(super) fn flag_or_file<T>(flag: Option<T>, file: Scalar<T>) -> Option<T> {
    flag.or(value_of(file))
}

pub(super) fn set_if_some<T>(setting: &mut T, value: Option<T>) {
    if let Some(value) = value {
        *setting = value;
    }
}
