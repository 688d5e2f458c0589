//! Buffers the stream that is being validated.

use crate::Error;

/// Fills a buffer as `Read::read` does.
pub(crate) type Fill<'a> = dyn FnMut(&mut [u8]) -> Result<usize, Error> + 'a;

/// A window that slides over a stream.
pub(super) struct Input<'a> {
    fill: &'a mut Fill<'a>,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    position: u64,
}

impl<'a> Input<'a> {
    pub(super) fn new(fill: &'a mut Fill<'a>) -> Self {
        Self { fill, buffer: vec![0; 128 << 10], start: 0, end: 0, position: 0 }
    }

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    /// Returns the next `count` bytes without consuming them, or fewer if the stream ends or
    /// `part_end` comes first.
    pub(super) fn peek(&mut self, count: usize, part_end: u64) -> Result<&[u8], Error> {
        let count = (count as u64).min(part_end.saturating_sub(self.position)) as usize;
        if self.start + count > self.buffer.len() {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
            self.buffer.resize(self.buffer.len().max(count), 0);
        }
        while self.end - self.start < count {
            match (self.fill)(&mut self.buffer[self.end..])? {
                0 => break,
                read => self.end += read,
            }
        }
        Ok(&self.buffer[self.start..self.end.min(self.start + count)])
    }

    /// Consumes exactly `count` bytes. The caller must limit `count`, since the buffer grows to
    /// hold it.
    pub(super) fn take(&mut self, count: usize) -> Result<&[u8], Error> {
        let found = self.peek(count, u64::MAX)?.len();
        if found < count {
            return Err(truncated(self.position + found as u64));
        }
        self.start += count;
        self.position += count as u64;
        Ok(&self.buffer[self.start - count..self.start])
    }

    pub(super) fn skip_to(&mut self, target: u64) -> Result<(), Error> {
        while self.position < target {
            self.take((target - self.position).min(32 << 10) as usize)?;
        }
        Ok(())
    }
}

fn truncated(offset: u64) -> Error {
    Error::Invalid { reason: "it is truncated, and ends in the middle of a section".into(), offset }
}
