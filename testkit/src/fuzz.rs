//! Seeded fuzzing. Tests with `fuzz` in their path use it, and `scripts/fuzz` runs them for longer.

use std::{
    env,
    ops::{Deref, DerefMut},
    thread,
};

use fastrand::Rng;

/// Returns `count` times `FUZZ_TIMES` random generators, with seeds from `FUZZ_SEED` on.
pub fn cases(count: u64) -> impl Iterator<Item = Case> {
    let setting = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let (first, times) = (setting("FUZZ_SEED").unwrap_or(0), setting("FUZZ_TIMES").unwrap_or(1));
    (first..first + count * times).map(|seed| Case { seed, rng: Rng::with_seed(seed) })
}

/// A random generator that prints its seed if the test fails.
pub struct Case {
    seed: u64,
    rng: Rng,
}

impl Case {
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())].clone()
    }

    /// Makes a few random edits, some of which put in one of `words`.
    pub fn mutate(&mut self, bytes: &[u8], words: &[&str]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for _ in 0..self.pick(&[1, 1, 1, 2, 3, 6]) {
            let (at, length) = (self.usize(..=bytes.len()), self.pick(&[0, 1, 1, 1, 2, 4, 30]));
            let (place, from) = (at..bytes.len().min(at + length), self.usize(..=bytes.len()));
            let patch = match self.u8(..8) {
                0 => Vec::new(),
                1 => bytes[from..].iter().take(self.usize(..40)).copied().collect(),
                2 => vec![self.pick(&[0, 1, 0x7f, 0x80, 0xff]); place.len()],
                3 | 4 if !words.is_empty() => self.pick(words).into(),
                5 => bytes[place.clone()].iter().map(|byte| byte ^ 1 << self.u8(..8)).collect(),
                _ => place.clone().map(|_| self.u8(..)).collect(),
            };
            bytes.splice(place, patch);
        }
        bytes
    }

    pub fn mutate_text(&mut self, text: &str, words: &[&str]) -> String {
        String::from_utf8_lossy(&self.mutate(text.as_bytes(), words)).into_owned()
    }
}

impl Deref for Case {
    type Target = Rng;

    fn deref(&self) -> &Rng {
        &self.rng
    }
}

impl DerefMut for Case {
    fn deref_mut(&mut self) -> &mut Rng {
        &mut self.rng
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("to begin with this case: FUZZ_SEED={}", self.seed);
        }
    }
}
