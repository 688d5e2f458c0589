//! Notes the addresses that a plugin's allocator hands out for the host's data.
//!
//! An allocator that frees at once, as in Rust or C++, repeats its addresses unless the plugin leaks. A
//! garbage collector, as in Go, gives new ones until its first collection, so they tell nothing.

use std::collections::HashSet;

#[derive(Default)]
pub(super) struct Allocations {
    first_addresses: HashSet<u32>,
    frees_at_once: bool,
    /// Each KiB of the memory in which a block has begun.
    places: HashSet<u32>,
}

impl Allocations {
    pub(super) fn note(&mut self, address: u32) {
        if self.first_addresses.len() < FIRST_ADDRESSES {
            self.frees_at_once |= !self.first_addresses.insert(address);
        }
        self.places.insert(address >> 10);
    }

    /// In how many places a block has begun, if the allocator frees at once.
    pub(super) fn places(&self) -> Option<usize> {
        self.frees_at_once.then_some(self.places.len())
    }
}

const FIRST_ADDRESSES: usize = 64;
