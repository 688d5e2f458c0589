//! Tells a leak from a warm-up, by how a plugin's memory grows as the same exchanges repeat.
//!
//! A Wasm memory never shrinks, and it grows in steps. A garbage collector lets it double before it
//! frees anything, and a bounded cache grows until it is full. Both end, so the repeats go on for as
//! long as the memory grows, and only growth far beyond the plugin's own size is a leak.
//!
//! A small leak first fills the room that is free, for hundreds of exchanges. Meanwhile it shows in
//! an allocator that frees at once, which keeps handing out new addresses. So the repeats go on then too.

use crate::types::behaviour::MemoryTrend;

pub(super) struct Growth {
    /// The size when the watch began.
    baseline: u64,
    size: u64,
    exchanges: u64,
    /// How many of the exchanges made the memory grow, and which one did so last.
    steps: u64,
    last_step: u64,
    /// In how many places the allocator has put a block, and after which exchange that last rose.
    places: usize,
    last_new_place: u64,
}

impl Growth {
    pub(super) fn new(size: u64) -> Self {
        Self {
            baseline: size,
            size,
            exchanges: 0,
            steps: 0,
            last_step: 0,
            places: 0,
            last_new_place: 0,
        }
    }

    /// Takes the size after one more exchange, and returns by how much that is a new high.
    pub(super) fn note(&mut self, size: u64) -> u64 {
        let step = size.saturating_sub(self.size);
        self.exchanges += 1;
        if step > 0 {
            (self.size, self.steps, self.last_step) = (size, self.steps + 1, self.exchanges);
        }
        step
    }

    pub(super) fn note_places(&mut self, places: usize) {
        if places > self.places {
            (self.places, self.last_new_place) = (places, self.exchanges);
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.size - self.baseline
    }

    /// Whether more exchanges would tell nothing new.
    pub(super) fn is_settled(&self) -> bool {
        let patience = (self.last_new_place + QUIET_EXCHANGES).min(self.last_step + MAX_PATIENCE);
        let is_allocator_steady = self.exchanges >= patience;
        self.is_steady() && is_allocator_steady
            || self.exceeds(CERTAIN_LEAK)
            || self.exchanges >= MAX_EXCHANGES
    }

    pub(super) fn trend(&self) -> MemoryTrend {
        let is_recent = self.last_step * 2 >= self.exchanges;
        if self.is_steady() || self.steps == 0 {
            MemoryTrend::Steady
        } else if is_recent && self.exceeds(LEAK) {
            MemoryTrend::Leaking(self.rate())
        } else {
            MemoryTrend::Growing(self.rate())
        }
    }

    /// The trend when time has run out. A leak that has shown by then counts, so that a slower machine
    /// does not let it through.
    pub(super) fn leak_so_far(&self) -> Option<MemoryTrend> {
        Some(self.trend()).filter(|trend| matches!(trend, MemoryTrend::Leaking(_)))
    }

    /// The trend of a plugin that used up the trial's memory, which a warm-up can do too.
    pub(super) fn trend_at_the_limit(&self) -> Option<MemoryTrend> {
        let is_with_each_request = self.steps * 2 > self.exchanges && self.steps >= MIN_STEPS;
        (is_with_each_request && self.bytes() > LEAK || self.exceeds(LEAK))
            .then(|| MemoryTrend::Leaking(self.rate()))
    }

    /// A list that doubles its room grows ever more rarely, so the wait is relative too.
    pub(super) fn is_steady(&self) -> bool {
        self.exchanges >= self.last_step * 5 / 2 + QUIET_EXCHANGES
    }

    fn exceeds(&self, bytes: u64) -> bool {
        self.steps >= MIN_STEPS && self.bytes() > 2 * self.baseline + bytes
    }

    fn rate(&self) -> u64 {
        self.bytes() / self.exchanges.max(1)
    }
}

const QUIET_EXCHANGES: u64 = 400;
/// In so many exchanges, a leak of 32 bytes fills a page.
const MAX_PATIENCE: u64 = 2048;
const MAX_EXCHANGES: u64 = 250_000;
const MIN_STEPS: u64 = 5;
const LEAK: u64 = 16 << 20;
const CERTAIN_LEAK: u64 = 64 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    /// The exchanges and the trend of a plugin whose allocator moves on by `step` bytes with each
    /// exchange, and whose memory grows by `leak`.
    fn watch(step: u64, leak: u64) -> (u64, MemoryTrend) {
        let size = |exchanges: u64| (1 << 20) + ((exchanges * leak) >> 16 << 16);
        let mut growth = Growth::new(size(0));
        while !growth.is_settled() {
            growth.note(size(growth.exchanges + 1));
            growth.note_places((growth.exchanges * step / 1024) as usize);
        }
        (growth.exchanges, growth.trend())
    }

    #[test]
    fn new_addresses_prolong_the_watch_until_a_small_leak_shows_but_not_for_ever() {
        assert_eq!(watch(0, 0), (QUIET_EXCHANGES, MemoryTrend::Steady));
        assert_eq!(watch(3000, 0), (MAX_PATIENCE, MemoryTrend::Steady));
        assert_eq!(watch(100, 100).1, MemoryTrend::Leaking(99));
    }

    #[test]
    fn a_watch_that_is_cut_short_reports_only_a_leak_that_has_shown() {
        let cut_after = |exchanges: u64| {
            let mut growth = Growth::new(1 << 20);
            for number in 1..=exchanges {
                growth.note((1 << 20) + number * 200);
            }
            growth.leak_so_far()
        };
        assert_eq!([80_000, 100_000].map(cut_after), [None, Some(MemoryTrend::Leaking(200))]);
    }
}
