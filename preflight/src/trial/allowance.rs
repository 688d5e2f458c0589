//! A plugin is refused only the growth that its proxy would refuse. What the trial alone cannot
//! afford ends the run, since the plugin would take a refusal for its own failure.

use wasmtime::{Error, ResourceLimiter, Result};

use super::halt::Overdrawn;
use crate::{
    abi::{MAX_MEMORY, MAX_TABLE},
    child::Order,
};

pub(super) struct Allowance {
    /// The bytes that memories and tables may still take.
    left: u64,
    is_envoy: bool,
    /// Whether the proxy would grant the latest growth.
    was_granted: bool,
}

impl Allowance {
    pub(super) fn new(order: &Order) -> Self {
        Self { left: order.memory, is_envoy: order.target.is_envoy(), was_granted: false }
    }

    fn grow(
        &mut self,
        [from, to]: [usize; 2],
        own: Option<usize>,
        envoys: u64,
        unit: u64,
    ) -> Result<bool> {
        self.was_granted =
            own.is_none_or(|own| to <= own) && !(self.is_envoy && to as u64 > envoys);
        if self.was_granted {
            let bytes = (to.saturating_sub(from) as u64).saturating_mul(unit);
            self.left = self.left.checked_sub(bytes).ok_or(Overdrawn)?;
        }
        Ok(self.was_granted)
    }

    /// The limit of the process, which also counts the compiled code, came first.
    fn fail(&mut self) -> Result<()> {
        if std::mem::take(&mut self.was_granted) { Err(Overdrawn.into()) } else { Ok(()) }
    }
}

impl ResourceLimiter for Allowance {
    fn memory_growing(&mut self, from: usize, to: usize, own: Option<usize>) -> Result<bool> {
        self.grow([from, to], own, MAX_MEMORY, 1)
    }

    fn table_growing(&mut self, from: usize, to: usize, own: Option<usize>) -> Result<bool> {
        self.grow([from, to], own, MAX_TABLE, 8)
    }

    fn memory_grow_failed(&mut self, _: Error) -> Result<()> {
        self.fail()
    }

    fn table_grow_failed(&mut self, _: Error) -> Result<()> {
        self.fail()
    }
}
