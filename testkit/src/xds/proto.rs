//! Builds and reads protobuf messages by field number, without a schema.

use serde_json::Value;

use crate::wasm::leb;

/// A protobuf message.
#[derive(Clone, Default, PartialEq)]
pub struct Proto(pub Vec<u8>);

impl Proto {
    pub fn of(tag: usize, contents: impl AsRef<[u8]>) -> Self {
        Self::default().and(tag, contents)
    }

    /// Adds a string, bytes or a message.
    pub fn and(mut self, tag: usize, contents: impl AsRef<[u8]>) -> Self {
        self.0.extend([leb(tag << 3 | 2), leb(contents.as_ref().len())].concat());
        self.0.extend_from_slice(contents.as_ref());
        self
    }

    pub fn each(self, tag: usize, all: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        all.into_iter().fold(self, |message, contents| message.and(tag, contents))
    }

    pub fn number(mut self, tag: usize, number: usize) -> Self {
        self.0.extend([leb(tag << 3), leb(number)].concat());
        self
    }

    pub fn any(type_url: &str, message: impl AsRef<[u8]>) -> Self {
        Self::of(1, type_url).and(2, message)
    }

    /// A `google.protobuf.Struct`.
    pub fn object(json: &Value) -> Self {
        fn value(json: &Value) -> Proto {
            match json {
                Value::Null => Proto::default().number(1, 0),
                Value::Number(it) => {
                    Proto([&[0x11][..], &it.as_f64().unwrap().to_le_bytes()].concat())
                }
                Value::String(text) => Proto::of(3, text),
                Value::Bool(is) => Proto::default().number(4, usize::from(*is)),
                Value::Object(_) => Proto::of(5, Proto::object(json)),
                Value::Array(items) => {
                    Proto::of(6, Proto::default().each(1, items.iter().map(value)))
                }
            }
        }
        let entries = json.as_object().unwrap().iter();
        Self::default().each(1, entries.map(|(name, json)| Self::of(1, name).and(2, value(json))))
    }

    /// Every string, bytes or message with that tag.
    pub fn all(&self, wanted: usize) -> Vec<Self> {
        let fields = self.fields().unwrap().into_iter().filter(|(key, _)| *key == wanted << 3 | 2);
        fields.map(|(_, contents)| contents).collect()
    }

    /// Another encoding of the same message, with fields repeated, reordered and unknown.
    pub fn reencoded(&self, rng: &mut fastrand::Rng) -> Self {
        let is_text = self.0.iter().all(|byte| (b' '..=b'~').contains(byte));
        let Some(mut fields) = self.fields().filter(|_| !is_text) else { return self.clone() };
        rng.shuffle(&mut fields);
        fields.extend(rng.choice(fields.clone()).filter(|_| rng.u8(..4) == 0));
        fields.extend(rng.bool().then(|| (999 << 3, Self(vec![1]))));
        fields.into_iter().fold(Self::default(), |message, (key, contents)| match key & 7 {
            2 => message.and(key >> 3, contents.reencoded(rng)),
            _ => Self([message.0, leb(key), contents.0].concat()),
        })
    }

    /// Each field's key and contents, if it is a message.
    fn fields(&self) -> Option<Vec<(usize, Self)>> {
        let width = |rest: &[u8]| Some(rest.iter().take(10).position(|byte| *byte < 0x80)? + 1);
        let number = |rest: &mut &[u8]| {
            let digits = rest.split_off(..width(rest)?)?.iter().rev();
            Some(digits.fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f)))
        };
        let (mut rest, mut fields) = (&self.0[..], Vec::new());
        while !rest.is_empty() {
            let key = number(&mut rest)?;
            let length = match key & 7 {
                0 => width(rest)?,
                1 => 8,
                2 => number(&mut rest)?,
                _ => 4,
            };
            fields.push((key, Self(rest.split_off(..length)?.to_vec())));
        }
        Some(fields)
    }

    /// What is at the end of a path of tags, or nothing.
    pub fn at(&self, path: &[usize]) -> Self {
        path.iter().fold(self.clone(), |message, tag| message.all(*tag).pop().unwrap_or_default())
    }

    pub fn text(&self, path: &[usize]) -> String {
        String::from_utf8(self.at(path).0).unwrap()
    }

    /// Whether the encoded message contains these bytes.
    pub fn contains(&self, part: impl AsRef<[u8]>) -> bool {
        self.0.windows(part.as_ref().len()).any(|window| window == part.as_ref())
    }
}

impl AsRef<[u8]> for Proto {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl std::fmt::Debug for Proto {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.0[..self.0.len().min(4000)].escape_ascii())
    }
}
