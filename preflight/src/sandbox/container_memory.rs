//! Reads from the cgroup how much memory the container has left. A trial must stay within that, or
//! the kernel might kill every process in the container.

use std::{fs, path::Path};

/// Returns `None` if no cgroup has a memory limit. `root` is `/` outside of tests. This blocks.
pub(super) fn spare_memory(root: &Path) -> Option<u64> {
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let spares = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let version = match controllers {
            "" => &V2,
            _ => controllers.split(',').any(|name| name == "memory").then_some(&V1)?,
        };
        // Any ancestor may set the limit, and a container sees its own group as the mount's root.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| version.spare(&root.join(version.mount).join(group))).min()
    });
    spares.min().map(|spare| spare.saturating_sub(RESERVE))
}

struct CgroupVersion {
    mount: &'static str,
    limit: &'static str,
    /// The lines of `memory.stat` that the kernel cannot reclaim.
    unreclaimable: &'static [&'static str],
}

impl CgroupVersion {
    fn spare(&self, group: &Path) -> Option<u64> {
        let limit: u64 = fs::read_to_string(group.join(self.limit)).ok()?.trim().parse().ok()?;
        let stat = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        let unreclaimable = (stat.lines().filter_map(|line| line.split_once(' ')))
            .filter(|(name, _)| self.unreclaimable.contains(name))
            .filter_map(|(_, bytes)| bytes.parse().ok());
        Some(unreclaimable.fold(limit, u64::saturating_sub))
    }
}

const V1: CgroupVersion = CgroupVersion {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    unreclaimable: &["total_rss", "total_shmem"],
};
const V2: CgroupVersion = CgroupVersion {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    unreclaimable: &["anon", "shmem", "slab_unreclaimable", "sock"],
};
/// Memory that is left for the program's code, and for a pull that starts during the trial.
const RESERVE: u64 = 32 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    fn spare(cgroup: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|(name, text)| (format!("sys/fs/cgroup/{name}"), *text));
        for (name, text) in files.chain([("proc/self/cgroup".into(), cgroup)]) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        spare_memory(root.path()).map(|bytes| bytes >> 20)
    }

    #[test]
    fn spare_memory_is_the_lowest_limit_minus_unreclaimable_memory() {
        let (limit, stat) = ("134217728\n", "anon 10485760\nfile 99999999\nshmem 6291456\n");
        assert_eq!(spare("0::/\n", &[("memory.max", limit), ("memory.stat", stat)]), Some(80));
        assert_eq!(spare("0::/\n", &[("memory.max", "max\n")]), None);
        assert_eq!(spare("0::/\n", &[("memory.max", "1048576\n")]), Some(0));
        let nested = [("pod/memory.max", limit), ("pod/larder/memory.max", "999999999\n")];
        assert_eq!(spare("0::/pod/larder\n", &nested), Some(96));
        let old = [
            ("memory/memory.limit_in_bytes", limit),
            ("memory/memory.stat", "rss 1\ntotal_rss 16777216\ntotal_cache 99999999\n"),
        ];
        assert_eq!(spare("5:cpu:/x\n4:memory:/docker/abc\n0::/\n", &old), Some(80));
    }
}
