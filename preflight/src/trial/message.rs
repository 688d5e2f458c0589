//! An HTTP request or response.

pub(super) type Pairs = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Clone, Default)]
pub(super) struct Message {
    pub(super) headers: Pairs,
    /// The body, in the pieces in which it travels.
    pub(super) chunks: Vec<Vec<u8>>,
    pub(super) trailers: Pairs,
}

impl Message {
    pub(super) fn new(headers: &[(&str, &str)]) -> Self {
        Self { headers: pairs(headers), ..Self::default() }
    }

    pub(super) fn response(status: u32) -> Self {
        Self::new(&[(":status", &status.to_string())])
    }

    /// Gives a header this value, in place of any that it had.
    pub(super) fn with(mut self, name: &str, value: impl Into<Vec<u8>>) -> Self {
        match self.headers.iter_mut().find(|(known, _)| known == name.as_bytes()) {
            Some((_, known)) => *known = value.into(),
            None => self.headers.push((name.into(), value.into())),
        }
        self
    }

    /// Adds a body in one piece, with its type and length.
    pub(super) fn with_body(self, content_type: &str, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        let message = self.with("content-type", content_type);
        let message = message.with("content-length", body.len().to_string());
        Self { chunks: vec![body], ..message }
    }

    pub(super) fn header(&self, name: &str) -> Option<&[u8]> {
        value_of(&self.headers, name.as_bytes())
    }

    pub(super) fn number(&self, header: &str) -> Option<u32> {
        str::from_utf8(self.header(header)?).ok()?.parse().ok()
    }
}

pub(super) fn pairs(texts: &[(&str, &str)]) -> Pairs {
    texts.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

pub(super) fn value_of<'a>(map: &'a Pairs, wanted: &[u8]) -> Option<&'a [u8]> {
    map.iter().find(|(name, _)| name == wanted).map(|(_, value)| &value[..])
}
