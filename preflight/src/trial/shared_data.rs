//! The keys and values that a plugin's VMs share.
//!
//! Envoy's workers start their VMs at the same time, so a compare-and-swap can lose to another
//! worker. The trial starts its VMs one after the other, and makes a chosen swap lose.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
};

#[derive(Default)]
pub(super) struct SharedData {
    entries: HashMap<Vec<u8>, Entry>,
    /// How many of the current VM's swaps could have lost to another worker.
    contestable_swaps: usize,
    /// Which of the contestable swaps is made to lose, counted from 1.
    losing_swap: Option<usize>,
    /// The key on which the current VM has lost a swap.
    lost_key: Option<Vec<u8>>,
    held_locks: usize,
    /// The size of all keys and values.
    bytes: usize,
}

#[derive(Default)]
struct Entry {
    value: Vec<u8>,
    /// The number for compare-and-swap.
    cas: u32,
    /// The hash of the value that earlier VMs left, if the current VM did not create the key.
    inherited: Option<u64>,
    is_changed: bool,
    /// A VM has changed the value and then put it back, as it would take and release a lock.
    is_lock: bool,
}

/// Why a compare-and-swap did not write.
pub(super) enum Mismatch {
    /// Another worker was first, as can happen in Envoy.
    LostRace,
    /// The plugin gave a number that the trial did not expect.
    WrongNumber,
}

impl SharedData {
    pub(super) fn get(&self, key: &[u8]) -> Option<(Vec<u8>, u32)> {
        self.entries.get(key).map(|entry| (entry.value.clone(), entry.cas))
    }

    /// As in Envoy, an `expected` of 0 always writes, and so does any number for a new key.
    pub(super) fn set(
        &mut self,
        key: &[u8],
        value: Vec<u8>,
        expected: u32,
    ) -> Result<(), Mismatch> {
        let entry = self.entries.entry(key.to_vec()).or_default();
        let next_cas = entry.cas.wrapping_add(1).max(1);
        if expected != 0 && entry.cas != 0 && expected != entry.cas {
            let has_lost = self.lost_key.as_deref() == Some(key);
            return Err(if has_lost { Mismatch::LostRace } else { Mismatch::WrongNumber });
        }
        // No other worker would write a key that this VM created, or write while this VM holds a
        // lock.
        if expected != 0 && entry.inherited.is_some() && self.held_locks == 0 {
            self.contestable_swaps += 1;
            if self.losing_swap == Some(self.contestable_swaps) {
                // Keep the value, as if the winner had finished. Otherwise a lock would never be
                // free.
                (entry.cas, self.lost_key) = (next_cas, Some(key.to_vec()));
                return Err(Mismatch::LostRace);
            }
        }
        let is_changed = entry.inherited != Some(hash(&value));
        self.held_locks -= usize::from(entry.is_lock && entry.is_changed);
        entry.is_lock |= entry.is_changed && !is_changed;
        self.held_locks += usize::from(entry.is_lock && is_changed);
        self.bytes += value.len() + if entry.cas == 0 { key.len() } else { 0 };
        self.bytes -= entry.value.len();
        (entry.value, entry.cas, entry.is_changed) = (value, next_cas, is_changed);
        Ok(())
    }

    pub(super) fn begin_vm(&mut self, losing_swap: Option<usize>) {
        let mut entries = std::mem::take(&mut self.entries);
        for entry in entries.values_mut() {
            (entry.inherited, entry.is_changed) = (Some(hash(&entry.value)), false);
        }
        *self = Self { entries, losing_swap, bytes: self.bytes, ..Self::default() };
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn stop_racing(&mut self) {
        self.losing_swap = None;
    }

    pub(super) fn lost_key(&self) -> Option<&[u8]> {
        self.lost_key.as_deref()
    }

    /// Whether another VM could behave differently: it would find other values, or could lose a
    /// swap that no VM has lost yet.
    pub(super) fn needs_another_vm(&self) -> bool {
        self.contestable_swaps >= self.losing_swap.unwrap_or(1)
            || self.entries.values().any(|entry| entry.is_changed)
    }
}

fn hash(value: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
