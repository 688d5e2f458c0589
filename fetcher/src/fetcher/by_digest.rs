//! Serves a module by its own digest, with no URL.

use larder_cache::{Digest, Module};

use super::Fetcher;
use crate::{
    blocking::blocking,
    error::{Code, Error},
    pull::PullContext,
    request::{Request, Source},
};

impl Fetcher {
    /// Returns a cached module by its digest. If its file was damaged or deleted, the module is
    /// pulled again, unless its URL held a secret or named a file.
    pub async fn module(&self, digest: Digest) -> Result<Module, Error> {
        self.context.denied.check([Some(digest)])?;
        let context = self.context.clone();
        let (module, lost) = blocking(move || {
            let PullContext { store, denied, signature_policy, .. } = &*context;
            match store.module(&digest)? {
                None => Ok((None, store.entries_of_lost(&digest)?)),
                found => denied
                    .check_origins(store, signature_policy, digest)
                    .map(|()| (found, Vec::new())),
            }
        })
        .await?;
        if let Some(module) = module {
            return self.context.admission.admit_cached(&module).await.map(|()| module);
        }
        let source = lost.iter().find_map(|entry| {
            let source: Source = entry.label.parse().ok()?;
            (entry.is_of(source.name()) && !source.is_file()).then_some(source)
        });
        let missing = format!("looking in the cache: no module has the digest {digest}");
        match source {
            None => {
                Err(Error::new(Code::NotFound, missing).with_note("look it up by its URL first"))
            }
            Some(source) => {
                let request = Request { pin: Some(digest), ..Request::new(source) };
                Ok(self
                    .fetch(&request)
                    .await
                    .map_err(|error| error.during(missing + " any more"))?
                    .module)
            }
        }
    }
}
