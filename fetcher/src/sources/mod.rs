//! One module for each kind of source: `oci`, `http` and `file`.
//!
//! A new kind of source needs a variant of [`Location`], which `request/source.rs` parses, a module
//! here with a `pull` function, and an arm in [`SourcePull::ask_source`]. That function ends with
//! [`Pull::check_and_commit`] or [`Pull::keep_cached`].

mod bad_downloads;
pub(crate) mod file;
pub(crate) mod http;
pub(crate) mod oci;

use std::ops::Deref;

use self::{bad_downloads::BadDownloads, oci::RegistryState};
use crate::{
    error::Error,
    pull::{Action, CachedModule, Pull},
    request::{Answer, Location},
};

/// A [`Pull`] together with what the sources remember from earlier pulls.
pub(crate) struct SourcePull<'a> {
    pub(crate) pull: Pull<'a>,
    pub(crate) state: &'a SourceState,
}

/// What the sources remember between pulls.
#[derive(Default)]
pub(crate) struct SourceState {
    oci: RegistryState,
    pub(crate) bad_downloads: BadDownloads,
}

impl SourcePull<'_> {
    /// Revalidates `cached` with the request's source, or downloads the module from there.
    pub(crate) async fn ask_source(
        &self,
        action: Action,
        cached: Option<&CachedModule>,
    ) -> Result<Answer, Error> {
        match &self.request.source.location {
            Location::Registry(reference) => oci::pull(self, reference, action, cached).await,
            Location::Http(url) => http::pull(self, url, cached).await,
            Location::File(path) => file::pull(self, path, cached).await,
        }
    }
}

impl<'a> Deref for SourcePull<'a> {
    type Target = Pull<'a>;

    fn deref(&self) -> &Pull<'a> {
        &self.pull
    }
}
