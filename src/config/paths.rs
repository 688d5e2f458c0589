//! x

use std::path::{Path, PathBuf};

pub(super) fn anchored(base: &Path, path: Option<PathBuf>) -> Option<PathBuf> {
    path.filter(|path| !path.as_os_str().is_empty()).map(|path| relative_to(base, &path))
}

/// A path in the file is relative to the file, and no shell has expanded its `~`.
pub(super) fn relative_to(base: &Path, path: &Path) -> PathBuf {
    let in_home = path.strip_prefix("~").ok().and_then(|rest| Some(dirs::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| base.join(path))
}
