//! A plugin's call to the host: its arguments, and its memory.

use std::ops::Range;

use wasmtime::{Caller, Val, format_err};

use crate::trial::state::{Pairs, Phase, State};

pub(super) struct Call<'a> {
    pub(super) caller: Caller<'a, State>,
    pub(super) arguments: &'a [Val],
}

pub(super) type Outcome<T = ()> = Result<T, Stop>;

pub(super) enum Stop {
    /// What the plugin gets in place of success.
    Status(u32),
    /// A pointer leads outside of the memory.
    Fault,
    Trap(wasmtime::Error),
}

impl Stop {
    pub(super) const NOT_FOUND: Self = Self::Status(1);
    pub(super) const BAD_ARGUMENT: Self = Self::Status(2);
    pub(super) const EMPTY: Self = Self::Status(7);
    pub(super) const CAS_MISMATCH: Self = Self::Status(8);
    pub(super) const UNIMPLEMENTED: Self = Self::Status(12);
}

impl Call<'_> {
    pub(super) fn state(&mut self) -> &mut State {
        self.caller.data_mut()
    }

    pub(super) fn doubt(&mut self, what: &str, name: &[u8]) {
        self.state().world.journal.doubt(what, name);
    }

    pub(super) fn word(&self, index: usize) -> u32 {
        self.arguments.get(index).and_then(Val::i32).unwrap_or_default().cast_unsigned()
    }

    pub(super) fn long(&self, index: usize) -> i64 {
        self.arguments.get(index).and_then(Val::i64).unwrap_or_default()
    }

    /// A copy of what the pointer at `index` and the size after it describe.
    pub(super) fn bytes(&mut self, index: usize) -> Outcome<Vec<u8>> {
        Ok(self.view(self.word(index), self.word(index + 1))?.0.to_vec())
    }

    /// Like Envoy, takes a malformed map for an empty one.
    pub(super) fn pairs(&mut self, index: usize) -> Outcome<Pairs> {
        Ok(decode(self.view(self.word(index), self.word(index + 1))?.0).unwrap_or_default())
    }

    pub(super) fn view(&mut self, pointer: u32, size: u32) -> Outcome<(&mut [u8], &mut State)> {
        let lack = || Stop::Trap(format_err!("access to a shared or hidden memory"));
        let (memory, state) =
            self.state().memory.ok_or_else(lack)?.data_and_store_mut(&mut self.caller);
        Ok((memory.get_mut(span(pointer, size)).ok_or(Stop::Fault)?, state))
    }

    pub(super) fn write(&mut self, pointer: u32, bytes: &[u8]) -> Outcome {
        self.view(pointer, bytes.len() as u32)?.0.copy_from_slice(bytes);
        Ok(())
    }

    /// Writes where the pointer at `index` leads.
    pub(super) fn put(&mut self, index: usize, value: impl AsRef<[u8]>) -> Outcome {
        self.write(self.word(index), value.as_ref())
    }

    /// Copies into memory from the plugin's allocator, and puts its address and size.
    pub(super) fn give(&mut self, index: usize, bytes: &[u8]) -> Outcome {
        let (mut address, size) = (0, bytes.len() as u32);
        if size > 0 {
            let allocator = self.state().allocator.clone().ok_or(Stop::Fault)?;
            let phase = std::mem::replace(&mut self.state().phase, Phase::Allocator);
            address = allocator.call(&mut self.caller, size).map_err(Stop::Trap)?;
            self.state().phase = phase;
            if address == 0 {
                return Err(Stop::Fault);
            }
            self.write(address, bytes)?;
        }
        self.put(index, address.to_le_bytes())?;
        self.put(index + 1, size.to_le_bytes())
    }
}

pub(super) fn span(start: u32, size: u32) -> Range<usize> {
    start as usize..(start as usize).saturating_add(size as usize)
}

/// A count, the sizes of each name and value, then each of those with a zero after it.
pub(super) fn encode(pairs: &Pairs) -> Vec<u8> {
    let texts = || pairs.iter().flat_map(|(name, value)| [name, value]);
    let sizes = [pairs.len()].into_iter().chain(texts().map(Vec::len));
    let sizes = sizes.flat_map(|size| (size as u32).to_le_bytes());
    sizes.chain(texts().flat_map(|text| text.iter().copied().chain([0]))).collect()
}

fn decode(bytes: &[u8]) -> Option<Pairs> {
    let (count, rest) = bytes.split_first_chunk()?;
    let (sizes, mut texts) =
        rest.split_at_checked((u32::from_le_bytes(*count) as usize).checked_mul(8)?)?;
    let mut take = |size: &[u8; 4]| {
        let (text, rest) = texts.split_at_checked(u32::from_le_bytes(*size) as usize)?;
        texts = rest.strip_prefix(&[0])?;
        Some(text.to_vec())
    };
    let (sizes, _) = sizes.as_chunks().0.as_chunks();
    sizes.iter().map(|[name, value]| Some((take(name)?, take(value)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn maps_survive_encoding_and_damage_never_panics() {
        assert_eq!(
            encode(&vec![("a".into(), "bc".into())]),
            b"\x01\0\0\0\x01\0\0\0\x02\0\0\0a\0bc\0"
        );
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..2000 {
            let mut text = || (0..random.usize(..6)).map(|_| random.u8(..)).collect::<Vec<_>>();
            let pairs: Pairs = (0..text().len()).map(|_| (text(), text())).collect();
            let mut bytes = encode(&pairs);
            assert_eq!(decode(&bytes), Some(pairs));
            assert_eq!(decode(&bytes[..random.usize(..bytes.len())]), None);
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
            assert!(decode(&bytes).is_none_or(|pairs| encode(&pairs).len() <= bytes.len()));
        }
    }
}
