//! One plugin's file in `envoy.dir`. All of this blocks.

use std::{fs, io, path::PathBuf, sync::Arc, time::SystemTime};

use anyhow::Context;
use larder_cache::Digest;

use super::{VersionLabel, directory::Directory};
use crate::envoy::{FileContents, Resource, file_in};

pub(super) struct FilterFile {
    dir: Arc<Directory>,
    path: PathBuf,
    /// What it was last brought up to date with.
    written: Option<Written>,
}

struct Written {
    resource: Arc<Resource>,
    /// The version that the file still names, where the resource must not replace it.
    kept: Option<VersionLabel>,
    stat: (u64, SystemTime),
    restorations: u64,
}

impl FilterFile {
    pub(super) fn new(dir: Arc<Directory>, name: &str) -> Self {
        Self { path: file_in(dir.path(), name), dir, written: None }
    }

    /// Whether someone has deleted this file, and not its whole directory.
    pub(super) fn was_deleted(&self) -> bool {
        self.written.as_ref().is_some_and(|written| {
            self.dir.ensure().is_ok_and(|restorations| restorations == written.restorations)
                && !self.path.try_exists().unwrap_or(true)
        })
    }

    pub(super) fn was_directory_deleted(&self) -> bool {
        self.written.as_ref().is_some_and(|written| written.restorations > 0)
    }

    pub(super) fn kept(&self) -> Option<VersionLabel> {
        self.written.as_ref()?.kept
    }

    /// Whether the file leads to the copy with that mark.
    pub(super) fn names(&self, mark: &Digest) -> bool {
        let module = FileContents::read(&self.path).and_then(|contents| contents.module);
        module.is_some_and(|path| path.to_string_lossy().contains(&mark.hex()))
    }

    pub(super) fn write(&mut self, resource: &Arc<Resource>) -> anyhow::Result<()> {
        let is_current = |written: &Written| {
            Arc::ptr_eq(&written.resource, resource)
                && self.stat().is_ok_and(|it| it == written.stat)
        };
        if self.written.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let write = || {
            let restorations = self.dir.ensure()?;
            // A new Envoy reads the same file, so only the stand-in is no better than a module
            // that cannot be loaded.
            let kept = FileContents::read(&self.path)
                .filter(|it| {
                    resource.label.is_none() || it.module.as_ref().is_none_or(|it| it.exists())
                })
                .and_then(|contents| contents.label(&resource.name))
                .filter(|label| resource.leaves_alone(label));
            if kept.is_none() {
                resource.write_to(self.dir.path())?;
            }
            io::Result::Ok(Written {
                resource: resource.clone(),
                kept,
                stat: self.stat()?,
                restorations,
            })
        };
        let failed = || format!("cannot write to envoy.dir {}", self.dir.path().display());
        self.written = Some(write().with_context(failed)?);
        Ok(())
    }

    fn stat(&self) -> io::Result<(u64, SystemTime)> {
        let found = fs::metadata(&self.path)?;
        Ok((found.len(), found.modified()?))
    }
}
