//! Secrets that are mounted as directories.
//!
//! They are polled. That costs a few small reads, and unlike notifications it
//! works on every file system and cannot run out of watches.

use std::{
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::sync::watch;

use crate::{
    file,
    secret::{Data, keys_that_matter},
    task,
    view::{View, ingest},
};

#[derive(Clone)]
pub(crate) struct Mounted {
    pub(crate) dir: PathBuf,
    pub(crate) view: watch::Sender<View>,
}

impl Mounted {
    pub(crate) async fn follow(self) -> Infallible {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let mounted = self.clone();
            let _ = task::blocking(move || mounted.refresh()).await;
        }
    }

    /// The first read, which says so if the directory is of no use. This blocks.
    pub(crate) fn scan(&self) {
        match self.refresh() {
            Err(error) => {
                tracing::warn!(dir = &*self.dir.to_string_lossy(), %error, "cannot read secretsDir")
            }
            Ok(()) if keys_that_matter().any(|key| self.dir.join(key).is_file()) => {
                tracing::warn!(
                    dir = &*self.dir.to_string_lossy(),
                    "secretsDir is itself a Secret; mount each one as a folder inside it"
                );
            }
            Ok(()) => {}
        }
    }

    /// While the directory cannot be listed, the last known Secrets stay.
    fn refresh(&self) -> io::Result<()> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let name = entry?.file_name().into_string().ok();
            names
                .extend(name.filter(|name| !name.starts_with('.') && self.dir.join(name).is_dir()));
        }
        for name in &names {
            let before = self.view.borrow().mounted.get(name).cloned();
            if let Some(secret) =
                read(&self.dir.join(name)).and_then(|data| ingest(name, before, &data))
            {
                self.view.send_modify(|view| drop(view.mounted.insert(name.clone(), secret)));
            }
        }
        self.view.send_if_modified(|view| {
            view.mounted.extract_if(.., |name, _| !names.contains(name)).count() > 0
        });
        Ok(())
    }
}

/// Reads every key from one generation of kubelet's `..data`. `None` if a swap came in between.
fn read(dir: &Path) -> Option<Data> {
    let generation =
        || fs::canonicalize(dir.join("..data")).or_else(|_| fs::canonicalize(dir)).ok();
    let root = generation()?;
    let values = keys_that_matter().filter_map(|key| match file::read(&root.join(key)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        read => Some((key, read.map_err(|error| format!("cannot be read: {error}")))),
    });
    let data = Data(values.collect());
    (generation()? == root).then_some(data)
}

const INTERVAL: Duration = Duration::from_millis(250);
