//! Resolves the paths that the configuration file names.

use std::path::{Path, PathBuf};

/// Resolves an optional path. An empty path counts as not set.
pub(super) fn resolve_path(base_dir: &Path, path: Option<PathBuf>) -> Option<PathBuf> {
    path.filter(|path| !path.as_os_str().is_empty()).map(|path| relative_to(base_dir, &path))
}

/// Makes `path` relative to the file's directory, and expands a leading `~`, since no shell has.
pub(super) fn relative_to(base_dir: &Path, path: &Path) -> PathBuf {
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(dirs::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| base_dir.join(path))
}
