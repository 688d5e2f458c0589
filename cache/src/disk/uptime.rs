//! A reading of the monotonic clock at the start of a file. Unlike the file's mtime, it tells the
//! file's age after the wall clock has jumped.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use rustix::time::{ClockId, clock_gettime};

/// A reading has a fixed width, so that a single write replaces it.
pub(crate) const WIDTH: usize = 20;

pub(crate) fn reading() -> String {
    format!("{:0WIDTH$}", seconds())
}

pub(crate) fn write(file: &File) -> io::Result<()> {
    file.write_all_at(reading().as_bytes(), 0)
}

/// Whether the file has a reading that is at most `age` old.
pub(crate) fn is_within(file: &File, age: Duration) -> bool {
    read(file).is_some_and(|then| (then..=then.saturating_add(age.as_secs())).contains(&seconds()))
}

fn read(file: &File) -> Option<u64> {
    let mut digits = [0; WIDTH];
    file.read_exact_at(&mut digits, 0).ok()?;
    str::from_utf8(&digits).ok()?.parse().ok()
}

fn seconds() -> u64 {
    clock_gettime(ClockId::Monotonic).tv_sec.unsigned_abs()
}
