use std::{
    collections::HashSet,
    hash::{BuildHasher, Hash, Hasher, RandomState},
};

/// What a layer replaces or deletes in the layers below.
///
/// It keeps keyed hashes, so that long names cost no memory.
#[derive(Clone, Default)]
pub(super) struct Whiteouts {
    hasher: RandomState,
    /// Gone, with all that is under them.
    paths: HashSet<u64>,
    /// Named like modules. They replace a file, and merge with a directory.
    directories: HashSet<u64>,
}

impl Whiteouts {
    /// An empty one that [`extend`](Self::extend) can take back.
    pub(super) fn empty_copy(&self) -> Self {
        Self { hasher: self.hasher.clone(), ..Self::default() }
    }

    /// The empty path is the root.
    pub(super) fn hide(&mut self, path: &str) {
        self.paths.extend(prefix_hashes(&self.hasher, path).last().map(|(_, hash)| hash));
    }

    /// `path` and all above it are directories, whether or not the archive lists them.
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

/// Bounds what one entry can cost. No image has such directories inside each other.
const MAX_NESTED: usize = 4;
