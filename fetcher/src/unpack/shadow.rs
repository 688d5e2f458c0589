use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
};

/// Paths that a layer replaces or deletes in the layers below, with all that is under them.
///
/// It keeps keyed hashes, so that long names cost no memory.
#[derive(Clone, Default)]
pub(super) struct Shadow {
    hasher: RandomState,
    paths: HashSet<u64>,
}

impl Shadow {
    /// An empty one that [`extend`](Self::extend) can take back.
    pub(super) fn sibling(&self) -> Self {
        Self { hasher: self.hasher.clone(), paths: HashSet::new() }
    }

    /// The empty path is the root.
    pub(super) fn cast(&mut self, path: &str) {
        self.paths.insert(self.hasher.hash_one(path));
    }

    pub(super) fn extend(&mut self, sibling: Self) {
        self.paths.extend(sibling.paths);
    }

    pub(super) fn covers(&self, path: &str) -> bool {
        let mut ancestors = path.match_indices('/').map(|(at, _)| &path[..at]).chain(["", path]);
        !self.paths.is_empty()
            && ancestors.any(|ancestor| self.paths.contains(&self.hasher.hash_one(ancestor)))
    }
}
