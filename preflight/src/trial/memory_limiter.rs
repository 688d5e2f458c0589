//! Limits the growth of a plugin's memories and tables.
//!
//! Growth is refused only where the proxy would refuse it. Growth beyond the trial's own limit
//! aborts the run instead, because a refusal would make the plugin fail for a reason that is not
//! its fault.

use wasmtime::{Error, ResourceLimiter, Result};

use super::{TrialRequest, abort::OutOfMemory};
use crate::interface::abi::{MAX_MEMORY, MAX_TABLE};

pub(super) struct MemoryLimiter {
    /// The bytes that memories and tables may still take.
    remaining: u64,
    is_envoy: bool,
    /// Whether the proxy would grant the latest growth.
    was_granted: bool,
}

impl MemoryLimiter {
    pub(super) fn new(request: &TrialRequest) -> Self {
        Self { remaining: request.memory, is_envoy: request.target.is_envoy(), was_granted: false }
    }

    fn grow(
        &mut self,
        [from, to]: [usize; 2],
        declared_max: Option<usize>,
        envoy_max: u64,
        bytes_per_unit: u64,
    ) -> Result<bool> {
        self.was_granted = declared_max.is_none_or(|declared_max| to <= declared_max)
            && !(self.is_envoy && to as u64 > envoy_max);
        if self.was_granted {
            let bytes = (to.saturating_sub(from) as u64).saturating_mul(bytes_per_unit);
            self.remaining = self.remaining.checked_sub(bytes).ok_or(OutOfMemory)?;
        }
        Ok(self.was_granted)
    }

    /// If growth failed after it was granted, the process reached its own memory limit, which also
    /// counts the compiled code.
    fn on_grow_failed(&mut self) -> Result<()> {
        if std::mem::take(&mut self.was_granted) { Err(OutOfMemory.into()) } else { Ok(()) }
    }
}

impl ResourceLimiter for MemoryLimiter {
    fn memory_growing(
        &mut self,
        from: usize,
        to: usize,
        declared_max: Option<usize>,
    ) -> Result<bool> {
        self.grow([from, to], declared_max, MAX_MEMORY, 1)
    }

    fn table_growing(
        &mut self,
        from: usize,
        to: usize,
        declared_max: Option<usize>,
    ) -> Result<bool> {
        self.grow([from, to], declared_max, MAX_TABLE, 8)
    }

    fn memory_grow_failed(&mut self, _: Error) -> Result<()> {
        self.on_grow_failed()
    }

    fn table_grow_failed(&mut self, _: Error) -> Result<()> {
        self.on_grow_failed()
    }
}
