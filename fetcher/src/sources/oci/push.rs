//! Uploads blobs and a manifest, as the distribution specification's monolithic upload does.
//!
//! `oci-client` cannot do this for larder. It takes no client certificate and checks no address, so
//! a push would fail, or go astray, where a pull does not.

use bytes::Bytes;
use larder_cache::Digest;
use reqwest::{
    Method,
    header::{CONTENT_TYPE, HeaderMap, LOCATION},
};

use super::{RegistrySession, mirrors::Endpoint, session::Access};
use crate::{
    error::{Code, Error},
    module_image::ModuleImage,
    net::{HttpCall, HttpReply, with_header},
    request::Reference,
    sources::SourcePull,
};

impl<'a> RegistrySession<'a> {
    pub(crate) async fn open_for_push(
        pull: &'a SourcePull<'a>,
        reference: &Reference,
    ) -> Result<Self, Error> {
        let (endpoint, options) = (Endpoint::origin(reference), &pull.context.options);
        let session = Self::open(pull, endpoint, Access::Push).await?;
        if options.registry(&session.base).is_some_and(|(_, entry)| entry.mirrors_only) {
            let detail = "mirrorsOnly forbids asking this registry, and a mirror takes no push";
            return Err(Error::new(Code::ForbiddenSource, detail));
        }
        Ok(session)
    }

    pub(crate) async fn put_blob(&mut self, digest: Digest, bytes: Bytes) -> Result<(), Error> {
        let mut retries = self.endpoint.retries();
        while let Err(error) = self.try_put_blob(digest, &bytes).await {
            retries.pause(error).await.map_err(|error| explain(error, "uploading a blob"))?;
        }
        Ok(())
    }

    /// This comes last, so that the tag never names an image that is not whole.
    pub(crate) async fn put_manifest(&mut self, image: &ModuleImage) -> Result<(), Error> {
        let headers = with_header(HeaderMap::new(), CONTENT_TYPE, ModuleImage::MEDIA_TYPE);
        let call =
            self.call(&format!("manifests/{}", self.endpoint.reference.selector()), headers)?;
        let call =
            HttpCall { method: Method::PUT, body: Some(image.manifest.clone().into()), ..call };
        let mut retries = self.endpoint.retries();
        while let Err(error) = self.request(&call).await.and_then(require_created) {
            retries.pause(error).await.map_err(|error| explain(error, "uploading the manifest"))?;
        }
        Ok(())
    }

    async fn try_put_blob(&mut self, digest: Digest, bytes: &Bytes) -> Result<(), Error> {
        let found = self.head(&format!("blobs/{digest}"), HeaderMap::new()).await;
        if found.is_ok_and(|reply| reply.status() == 200) {
            return Ok(());
        }
        let start = self.call("blobs/uploads/", HeaderMap::new())?;
        let start = HttpCall { method: Method::POST, body: Some(Bytes::new()), ..start };
        let reply = self.request(&start).await?;
        let location = reply.header(LOCATION).and_then(|it| reply.sender.url.join(it).ok());
        let mut url = location.ok_or_else(|| {
            Error::new(Code::Unavailable, format!("{} names no place to upload to", reply.host()))
        })?;
        url.query_pairs_mut().append_pair("digest", &digest.to_string());
        let call = HttpCall {
            method: Method::PUT,
            headers: with_header(HeaderMap::new(), CONTENT_TYPE, "application/octet-stream"),
            body: Some(bytes.clone()),
            previous_hop: Some(reply.sender),
            ..HttpCall::get(url)
        };
        // The login is for the registry alone.
        let reply = match call.url.origin() == self.base.origin() {
            true => self.request(&call).await?,
            false => self.pull.context.transport.send(call).await?.error_for_status()?,
        };
        require_created(reply)
    }
}

/// A login page or a proxy may answer 200 to anything.
fn require_created(reply: HttpReply) -> Result<(), Error> {
    match reply.status().as_u16() {
        201 => Ok(()),
        _ => Err(Error::new(
            Code::Unavailable,
            format!("{} answered {}, and not 201 Created", reply.host(), reply.status()),
        )),
    }
}

fn explain(error: Error, step: &str) -> Error {
    match error.code() {
        Code::AccessDenied => error.during(step).with_note("the login must be allowed to push"),
        Code::NotFound => {
            error.during(step).with_note("the repository may have to be created first")
        }
        _ => error.during(step),
    }
}
