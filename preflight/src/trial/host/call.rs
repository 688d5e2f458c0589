//! One call from the plugin to the host, with access to its arguments and to the plugin's memory.

use std::ops::Range;

use wasmtime::{Caller, Val, format_err};

use crate::trial::{
    message::Pairs,
    state::{Phase, VmState},
};

pub(super) struct HostCall<'a> {
    pub(super) caller: Caller<'a, VmState>,
    pub(super) arguments: &'a [Val],
}

pub(super) type CallResult<T = ()> = Result<T, CallError>;

pub(super) enum CallError {
    /// The status code that the plugin gets in place of success.
    Status(u32),
    /// A pointer is outside of the plugin's memory.
    BadPointer,
    Trap(wasmtime::Error),
}

impl CallError {
    pub(super) const NOT_FOUND: Self = Self::Status(1);
    pub(super) const BAD_ARGUMENT: Self = Self::Status(2);
    pub(super) const EMPTY: Self = Self::Status(7);
    pub(super) const CAS_MISMATCH: Self = Self::Status(8);
    pub(super) const UNIMPLEMENTED: Self = Self::Status(12);
}

impl HostCall<'_> {
    pub(super) fn state(&mut self) -> &mut VmState {
        self.caller.data_mut()
    }

    pub(super) fn note_simulated_answer(&mut self, what: &str, name: &[u8]) {
        self.state().host.log.note_simulated_answer(what, name);
    }

    pub(super) fn arg_u32(&self, index: usize) -> u32 {
        self.arguments.get(index).and_then(Val::i32).unwrap_or_default().cast_unsigned()
    }

    pub(super) fn arg_i64(&self, index: usize) -> i64 {
        self.arguments.get(index).and_then(Val::i64).unwrap_or_default()
    }

    /// Copies the bytes whose pointer is argument `index` and whose size is the next argument.
    pub(super) fn arg_bytes(&mut self, index: usize) -> CallResult<Vec<u8>> {
        Ok(self.memory_slice(self.arg_u32(index), self.arg_u32(index + 1))?.0.to_vec())
    }

    /// Decodes a header map. Like Envoy, this treats a malformed map as empty.
    pub(super) fn arg_pairs(&mut self, index: usize) -> CallResult<Pairs> {
        Ok(decode(self.memory_slice(self.arg_u32(index), self.arg_u32(index + 1))?.0)
            .unwrap_or_default())
    }

    pub(super) fn memory_slice(
        &mut self,
        pointer: u32,
        size: u32,
    ) -> CallResult<(&mut [u8], &mut VmState)> {
        let unsupported = || CallError::Trap(format_err!("access to a shared or hidden memory"));
        super::charge(&mut self.caller, size.into());
        let (memory, state) =
            self.state().memory.ok_or_else(unsupported)?.data_and_store_mut(&mut self.caller);
        Ok((memory.get_mut(byte_range(pointer, size)).ok_or(CallError::BadPointer)?, state))
    }

    pub(super) fn write(&mut self, pointer: u32, bytes: &[u8]) -> CallResult {
        self.memory_slice(pointer, bytes.len() as u32)?.0.copy_from_slice(bytes);
        Ok(())
    }

    /// Writes `value` to the address in argument `index`.
    pub(super) fn write_output(&mut self, index: usize, value: impl AsRef<[u8]>) -> CallResult {
        self.write(self.arg_u32(index), value.as_ref())
    }

    /// Copies `bytes` into memory from the plugin's allocator, and writes their address and size to
    /// the addresses in argument `index` and the next argument.
    pub(super) fn return_bytes(&mut self, index: usize, bytes: &[u8]) -> CallResult {
        let (mut address, size) = (0, bytes.len() as u32);
        if size > 0 {
            let allocator = self.state().allocator.clone().ok_or(CallError::BadPointer)?;
            let phase = std::mem::replace(&mut self.state().phase, Phase::Allocator);
            address = allocator.call(&mut self.caller, size).map_err(CallError::Trap)?;
            self.state().phase = phase;
            if address == 0 {
                return Err(CallError::BadPointer);
            }
            self.write(address, bytes)?;
            self.state().allocations.note(address);
        }
        self.write_output(index, address.to_le_bytes())?;
        self.write_output(index + 1, size.to_le_bytes())
    }
}

pub(super) fn byte_range(start: u32, size: u32) -> Range<usize> {
    start as usize..(start as usize).saturating_add(size as usize)
}

/// Encodes a header map: the count, the size of each name and value, and then each name and value
/// followed by a zero byte.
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
    fn header_maps_round_trip_and_corrupt_ones_never_panic() {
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
