//! Publishes a module in a registry.

use bytes::Bytes;
use larder_cache::{Digest, Module};

use super::Fetcher;
use crate::{
    blocking::blocking,
    error::{Code, Error},
    module_image::ModuleImage,
    request::Request,
    sources::oci::RegistrySession,
};

impl Fetcher {
    /// Uploads a module of this fetcher's cache as a [`ModuleImage`], under the tag that `target`
    /// names. It uses the logins and the TLS settings of a pull, but no mirror.
    pub async fn push(&self, module: &Module, target: &Request) -> Result<ModuleImage, Error> {
        let reference =
            target.source.reference().filter(|it| it.digest.is_none()).ok_or_else(|| {
                Error::new(Code::InvalidRequest, "a push needs an oci:// URL with no digest")
            })?;
        self.context.check_request(target)?;
        if !self.context.may_ask(target) {
            return Err(Error::new(Code::ForbiddenSource, "offline is set, so nothing is pushed"));
        }
        let (store, digest, size) = (self.store().clone(), module.digest, module.size);
        let bytes = blocking(move || Ok(store.read(&digest, 0..size)?)).await?;
        let bytes = bytes.ok_or_else(|| Error::new(Code::NotCached, "the module is not cached"))?;

        let (pull, image) = (self.unshared_pull(target), ModuleImage::new(digest, size));
        let mut session = RegistrySession::open_for_push(&pull, reference).await?;
        let config = Bytes::from(ModuleImage::CONFIG);
        session.put_blob(Digest::of(&config), config).await?;
        session.put_blob(digest, bytes.into()).await?;
        session.put_manifest(&image).await?;
        Ok(image)
    }
}
