//! Checks that the sidecar's memory, open files and disk usage do not grow with time.

use larder_testkit::process::{memory, open_files};

use super::*;

const NAMES: [&str; 4] = ["resident bytes", "open files", "files on disk", "bytes on disk"];

#[derive(Default)]
pub(super) struct Gauges(Vec<[u64; 4]>);

impl Gauges {
    pub(super) fn read(&mut self, system: &TestSystem) {
        let (sidecar, [files, bytes]) = (system.sidecar().process.id(), system.disk.usage());
        self.0.push([memory(sidecar, "VmRSS").unwrap(), open_files(sidecar) as u64, files, bytes]);
    }

    /// Compares the last quarter of the readings with the second. Caches fill during the first.
    pub(super) fn assert_flat(&self) {
        let quarters: Vec<_> = self.0.chunks(self.0.len().div_ceil(4)).collect();
        let mut growing = Vec::<&&str>::new();
        for (index, name) in NAMES.iter().enumerate() {
            let mean = |readings: &&[[u64; 4]]| {
                readings.iter().map(|it| it[index]).sum::<u64>() / readings.len() as u64
            };
            let means: Vec<_> = quarters.iter().map(mean).collect();
            println!("{name}, the mean of each quarter: {means:?}");
            growing.extend((means[3] > means[1] + means[1] / 10 + 1).then_some(name));
        }
        assert!(growing.is_empty(), "{growing:?} grew by more than a tenth");
    }
}
