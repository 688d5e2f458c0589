use std::{
    collections::HashSet,
    hash::{BuildHasher, Hash, Hasher, RandomState},
};

/// What a layer replaces or deletes in the layers below.
///
/// It keeps keyed hashes, so that long names cost no memory.
#[derive(Clone, Default)]
pub(super) struct Shadow {
    hasher: RandomState,
    /// Gone, with all that is under them.
    paths: HashSet<u64>,
    /// Named like modules. They replace a file, and merge with a directory.
    directories: HashSet<u64>,
}

impl Shadow {
    /// An empty one that [`extend`](Self::extend) can take back.
    pub(super) fn sibling(&self) -> Self {
        Self { hasher: self.hasher.clone(), ..Self::default() }
    }

    /// The empty path is the root.
    pub(super) fn cast(&mut self, path: &str) {
        self.paths.extend(steps(&self.hasher, path).last().map(|(_, hash)| hash));
    }

    /// `path` and all above it are directories, whether or not the archive lists them.
    pub(super) fn cast_directory(&mut self, path: &str) {
        let named = steps(&self.hasher, path).filter(|(name, _)| name.ends_with(".wasm"));
        self.directories.extend(named.take(MAX_NESTED).map(|(_, hash)| hash));
    }

    pub(super) fn extend(&mut self, sibling: Self) {
        self.paths.extend(sibling.paths);
        self.directories.extend(sibling.directories);
    }

    pub(super) fn covers(&self, file: &str) -> bool {
        let hashes = || steps(&self.hasher, file).map(|(_, hash)| hash);
        hashes().any(|hash| self.paths.contains(&hash))
            || hashes().last().is_some_and(|hash| self.directories.contains(&hash))
    }
}

/// Each name from the root down, with the hash of the path so far, in one pass.
fn steps<'a>(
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
