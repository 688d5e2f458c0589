//! Reads and edits protobuf messages field by field, so that unknown fields survive.

use prost::{
    DecodeError,
    encoding::{
        DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field,
    },
};

pub(crate) struct Field<'a> {
    pub(crate) tag: u32,
    /// The whole field, with its key and its length.
    encoded: &'a [u8],
    /// Empty unless the field is a string, bytes or a message.
    pub(crate) contents: &'a [u8],
}

/// Iterates over a message's fields, and stops after the first error.
pub(crate) fn iter(mut rest: &[u8]) -> impl Iterator<Item = Result<Field<'_>, DecodeError>> {
    std::iter::from_fn(move || {
        let start = std::mem::take(&mut rest);
        (!start.is_empty()).then(|| {
            let mut after = start;
            let (tag, kind) = decode_key(&mut after)?;
            let mut contents = after;
            skip_field(kind, tag, &mut after, DecodeContext::default())?;
            let is_delimited = kind == WireType::LengthDelimited;
            let length = if is_delimited { decode_varint(&mut contents)? as usize } else { 0 };
            rest = after;
            Ok(Field {
                tag,
                encoded: &start[..start.len() - after.len()],
                contents: &contents[..length],
            })
        })
    })
}

/// The contents of a string or bytes field. If it occurs twice, protobuf takes the last.
pub(crate) fn last(message: &[u8], tag: u32) -> Result<&[u8], DecodeError> {
    iter(message).try_fold(&[][..], |found, field| {
        field.map(|field| if field.tag == tag { field.contents } else { found })
    })
}

/// Builds a message from encoded fields, which it writes in the order of their tags.
#[derive(Clone, Default)]
pub(crate) struct MessageEditor(Vec<(u32, Vec<u8>)>);

impl MessageEditor {
    pub(crate) fn without(message: &[u8], tags: &[u32]) -> Result<Self, DecodeError> {
        Self::filtered(message, |field| !tags.contains(&field.tag))
    }

    pub(crate) fn filtered(
        message: &[u8],
        mut keep: impl FnMut(&Field<'_>) -> bool,
    ) -> Result<Self, DecodeError> {
        let kept = iter(message).filter(|field| field.as_ref().map_or(true, &mut keep));
        kept.map(|field| field.map(|it| (it.tag, it.encoded.to_vec())))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Adds a string, bytes or message field, unless its contents are empty.
    pub(crate) fn with(mut self, tag: u32, contents: impl AsRef<[u8]>) -> Self {
        let (contents, mut field) = (contents.as_ref(), Vec::new());
        if !contents.is_empty() {
            encode_key(tag, WireType::LengthDelimited, &mut field);
            encode_varint(contents.len() as u64, &mut field);
            field.extend_from_slice(contents);
            self.0.push((tag, field));
        }
        self
    }

    pub(crate) fn with_each(
        self,
        tag: u32,
        all: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Self {
        all.into_iter().fold(self, |editor, contents| editor.with(tag, contents))
    }

    pub(crate) fn has(&self, tag: u32) -> bool {
        self.0.iter().any(|(own, _)| *own == tag)
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        self.0.sort_by_key(|(tag, _)| *tag);
        self.0.into_iter().map(|(_, field)| field).collect::<Vec<_>>().concat()
    }
}

/// The contents of a message field. If it occurs twice, protobuf merges the occurrences.
pub(crate) fn merged(message: &[u8], tag: u32) -> Result<Vec<u8>, DecodeError> {
    let parts =
        iter(message).map(|field| field.map(|it| if it.tag == tag { it.contents } else { &[] }));
    Ok(parts.collect::<Result<Vec<_>, _>>()?.concat())
}

/// Changes a nested message. `path` has the tags that lead to it.
pub(crate) fn edit(
    message: &[u8],
    path: &[u32],
    change: impl FnOnce(&[u8]) -> Result<Vec<u8>, DecodeError>,
) -> Result<Vec<u8>, DecodeError> {
    let [tag, below @ ..] = path else { return change(message) };
    let inner = edit(&merged(message, *tag)?, below, change)?;
    Ok(MessageEditor::without(message, &[*tag])?.with(*tag, inner).finish())
}
