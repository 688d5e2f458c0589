//! Edits protobuf messages field by field, so that fields which we do not know survive.

use prost::{
    DecodeError,
    encoding::{
        DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field,
    },
};

pub(super) struct Field<'a> {
    pub(super) tag: u32,
    whole: &'a [u8],
    /// Empty unless it is a string, bytes or a message.
    pub(super) contents: &'a [u8],
}

/// The fields of a message in turn. It ends after an error.
pub(super) fn fields(mut rest: &[u8]) -> impl Iterator<Item = Result<Field<'_>, DecodeError>> {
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
                whole: &start[..start.len() - after.len()],
                contents: &contents[..length],
            })
        })
    })
}

/// The contents of a field that is not a message, of which the last occurrence counts.
pub(super) fn last(message: &[u8], tag: u32) -> Result<&[u8], DecodeError> {
    fields(message).try_fold(&[][..], |found, field| {
        field.map(|field| if field.tag == tag { field.contents } else { found })
    })
}

/// A message that is being edited. Its fields stay in the order of their tags.
#[derive(Clone, Default)]
pub(super) struct Draft(Vec<(u32, Vec<u8>)>);

impl Draft {
    pub(super) fn without(message: &[u8], tags: &[u32]) -> Result<Self, DecodeError> {
        Self::keeping(message, |field| !tags.contains(&field.tag))
    }

    pub(super) fn keeping(
        message: &[u8],
        mut keep: impl FnMut(&Field<'_>) -> bool,
    ) -> Result<Self, DecodeError> {
        let kept = fields(message).filter(|field| field.as_ref().map_or(true, &mut keep));
        kept.map(|field| field.map(|it| (it.tag, it.whole.to_vec())))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Adds a string, bytes or a message, unless it is empty.
    pub(super) fn with(mut self, tag: u32, contents: impl AsRef<[u8]>) -> Self {
        let (contents, mut field) = (contents.as_ref(), Vec::new());
        if !contents.is_empty() {
            encode_key(tag, WireType::LengthDelimited, &mut field);
            encode_varint(contents.len() as u64, &mut field);
            field.extend_from_slice(contents);
            self.0.push((tag, field));
        }
        self
    }

    pub(super) fn with_each(
        self,
        tag: u32,
        all: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Self {
        all.into_iter().fold(self, |draft, contents| draft.with(tag, contents))
    }

    pub(super) fn has(&self, tag: u32) -> bool {
        self.0.iter().any(|(own, _)| *own == tag)
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        self.0.sort_by_key(|(tag, _)| *tag);
        self.0.into_iter().map(|(_, field)| field).collect::<Vec<_>>().concat()
    }
}

/// A message field, whose occurrences protobuf merges.
pub(super) fn merged(message: &[u8], tag: u32) -> Result<Vec<u8>, DecodeError> {
    let parts =
        fields(message).map(|field| field.map(|it| if it.tag == tag { it.contents } else { &[] }));
    Ok(parts.collect::<Result<Vec<_>, _>>()?.concat())
}

/// Changes the message at the end of a path of message fields.
pub(super) fn edit(
    message: &[u8],
    path: &[u32],
    change: impl FnOnce(&[u8]) -> Result<Vec<u8>, DecodeError>,
) -> Result<Vec<u8>, DecodeError> {
    let [tag, below @ ..] = path else { return change(message) };
    let inner = edit(&merged(message, *tag)?, below, change)?;
    Ok(Draft::without(message, &[*tag])?.with(*tag, inner).finish())
}
