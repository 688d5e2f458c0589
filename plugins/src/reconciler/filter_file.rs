//! One plugin's file in `envoy.dir`. All of this blocks.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::Context;
use larder_cache::Digest;

use crate::{
    model::{Delivery, Publication, VersionLabel},
    storage::{Directory, json_file},
};

/// The file in `envoy.dir` that Envoy watches for the plugin `name`.
pub fn filter_file_path(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.json"))
}

pub(super) struct FilterFile {
    name: String,
    delivery: Arc<dyn Delivery>,
    dir: Arc<Directory>,
    path: PathBuf,
    /// What the file was last brought up to date with.
    written: Option<Written>,
}

struct Written {
    publication: Arc<Publication>,
    /// The version that the file still names, if the publication must not replace it.
    kept: Option<VersionLabel>,
    stat: (u64, SystemTime),
    /// How often the directory had been recreated when the file was written.
    restorations: u64,
}

impl FilterFile {
    pub(super) fn new(dir: Arc<Directory>, name: &str, delivery: Arc<dyn Delivery>) -> Self {
        let path = filter_file_path(dir.path(), name);
        Self { name: name.into(), delivery, path, dir, written: None }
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

    /// Whether the file makes Envoy load the copy of a module that has this mark. The mark is a
    /// digest that is unique to the copy, and is part of its file name.
    pub(super) fn names_copy(&self, mark: &Digest) -> bool {
        let module =
            self.delivery.read_file(&self.path, &self.name).and_then(|contents| contents.module);
        module.is_some_and(|path| path.to_string_lossy().contains(&mark.hex()))
    }

    /// Brings the file up to date, unless it names a version that the publication must not replace.
    pub(super) fn write(&mut self, publication: &Arc<Publication>) -> anyhow::Result<()> {
        let is_current = |written: &Written| {
            Arc::ptr_eq(&written.publication, publication)
                && self.stat().is_ok_and(|it| it == written.stat)
        };
        if self.written.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        let write = || {
            let restorations = self.dir.ensure()?;
            // A new Envoy reads this file too. So a version whose module is gone is replaced by any
            // other version, but not by the stand-in.
            let kept = self
                .delivery
                .read_file(&self.path, &self.name)
                .filter(|it| {
                    publication.label.is_none() || it.module.as_ref().is_none_or(|it| it.exists())
                })
                .and_then(|contents| contents.label)
                .filter(|label| publication.must_not_replace(label));
            if kept.is_none() {
                self.replace(publication)?;
            }
            io::Result::Ok(Written {
                publication: publication.clone(),
                kept,
                stat: self.stat()?,
                restorations,
            })
        };
        let failed = || format!("cannot write to envoy.dir {}", self.dir.path().display());
        self.written = Some(write().with_context(failed)?);
        Ok(())
    }

    /// Replaces the file by a rename, which is the only change that Envoy notices.
    fn replace(&self, publication: &Publication) -> io::Result<()> {
        let json = self.delivery.file_json(publication);
        if !json_file::has_contents(&self.path, &json) {
            let temporary = self.dir.path().join(format!(".{}.new", self.name));
            // A file that a kill has left behind may be readable by others.
            let _ = fs::remove_file(&temporary);
            let mode = if publication.values_revision.is_some() { 0o600 } else { 0o666 };
            let file = File::options().write(true).create_new(true).mode(mode).open(&temporary)?;
            json_file::write(file, &json)?;
            fs::rename(temporary, &self.path)?;
        }
        Ok(())
    }

    fn stat(&self) -> io::Result<(u64, SystemTime)> {
        let found = fs::metadata(&self.path)?;
        Ok((found.len(), found.modified()?))
    }
}
