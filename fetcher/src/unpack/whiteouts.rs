//! Tracks which files of lower layers are hidden by the layers above.

use std::{
    collections::HashSet,
    hash::{BuildHasher, Hash, Hasher, RandomState},
};

/// The paths that a layer replaces or deletes in the layers below.
///
/// Paths are stored as keyed hashes, so that long names cost no memory.
#[derive(Clone, Default)]
pub(super) struct Whiteouts {
    hasher: RandomState,
    /// Paths that are hidden, with everything under them.
    paths: HashSet<u64>,
    /// Directories whose names end in `.wasm`. Each hides a lower file of the same path, but merges
    /// with a lower directory.
    directories: HashSet<u64>,
}

impl Whiteouts {
    /// An empty set with the same hash key, so that [`extend`](Self::extend) can merge it back.
    pub(super) fn empty_copy(&self) -> Self {
        Self { hasher: self.hasher.clone(), ..Self::default() }
    }

    /// Hides `path` and everything under it. The empty path is the root.
    pub(super) fn hide(&mut self, path: &str) {
        self.paths.extend(prefix_hashes(&self.hasher, path).last().map(|(_, hash)| hash));
    }

    /// Records that `path` and its parents are directories, whether or not the archive lists them.
    pub(super) fn add_directory(&mut self, path: &str) {
        let named = prefix_hashes(&self.hasher, path).filter(|(name, _)| name.ends_with(".wasm"));
        self.directories.extend(named.take(MAX_NESTED).map(|(_, hash)| hash));
    }

    pub(super) fn extend(&mut self, other: Self) {
        self.paths.extend(other.paths);
        self.directories.extend(other.directories);
    }

    pub(super) fn hides(&self, file: &str) -> bool {
        let hashes = || prefix_hashes(&self.hasher, file).map(|(_, hash)| hash);
        hashes().any(|hash| self.paths.contains(&hash))
            || hashes().last().is_some_and(|hash| self.directories.contains(&hash))
    }
}

/// Each name from the root down, with the hash of the path so far, in one pass.
fn prefix_hashes<'a>(
    hasher: &RandomState,
    path: &'a str,
) -> impl Iterator<Item = (&'a str, u64)> + use<'a> {
    let mut hasher = hasher.build_hasher();
    [""].into_iter().chain(path.split_terminator('/')).map(move |name| {
        name.hash(&mut hasher);
        (name, hasher.finish())
    })
}

/// Limits the memory that one entry can take. Real images do not nest `*.wasm` directories.
const MAX_NESTED: usize = 4;
