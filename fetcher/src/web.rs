//! `http://` and `https://` sources.

use larder_cache::Provenance;
use percent_encoding::percent_decode_str;
use reqwest::{
    StatusCode,
    header::{ETAG, HeaderMap, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, LAST_MODIFIED},
};
use url::Url;

use crate::{
    Answer, Code, Error,
    cached::Cached,
    download::{Expected, Resource, download},
    net::{Attempts, Call, Reply, Transport, basic, with_header},
    policy::Standing,
    pull::{Offer, Pull},
    unpack::{Role, Search},
};

pub(crate) async fn pull(
    pull: &Pull<'_>,
    url: &Url,
    cached: Option<&Cached>,
) -> Result<Answer, Error> {
    // A copy that misses the pin is not revalidated: a date cannot tell changes within a second.
    let current = cached.filter(|cached| cached.standing != Standing::Unusable);
    let condition = current.and_then(|cached| {
        let by_tag = cached.entry.etag.as_ref().map(|etag| (IF_NONE_MATCH, etag));
        by_tag.or(cached.entry.last_modified.as_ref().map(|date| (IF_MODIFIED_SINCE, date)))
    });
    let headers = condition
        .map_or_else(HeaderMap::new, |(name, value)| with_header(HeaderMap::new(), name, value));

    let mut page = Page {
        transport: &pull.shared.transport,
        url,
        first: None,
        provenance: Provenance::default(),
    };
    let mut attempts = Attempts::default();
    let step = |error: Error| error.during("downloading");
    let first = loop {
        match page.get(headers.clone()).await {
            Ok(reply) => break reply,
            Err(error) => attempts.pause(error).await.map_err(step)?,
        }
    };
    if let Some(cached) = current.filter(|_| first.status() == StatusCode::NOT_MODIFIED) {
        return pull.keep(cached).await;
    }
    page.first = Some(first);

    let _slot = pull.download_slot().await;
    let mut search = Search::new(&pull.shared.store);
    let reader = search.reader(Role::Module);
    search
        .add(download(pull, &mut page, Expected::default(), reader, attempts).await.map_err(step)?);
    let staged = pull.on_store(|_| search.finish()).await?;
    pull.accept(Offer::New(staged), page.provenance, cached).await
}

struct Page<'a> {
    transport: &'a Transport,
    url: &'a Url,
    /// The answer to the conditional request, which the download starts with.
    first: Option<Reply>,
    provenance: Provenance,
}

impl Page<'_> {
    async fn get(&mut self, headers: HeaderMap) -> Result<Reply, Error> {
        let has_login = !self.url.username().is_empty() || self.url.password().is_some();
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let authorization = has_login.then(|| {
            basic(&decode(self.url.username()), &decode(self.url.password().unwrap_or_default()))
        });
        let reply = self
            .transport
            .send(Call { headers, authorization, ..Call::get(self.url.clone()) })
            .await?;
        if reply.status() == StatusCode::OK {
            let validator = |name| {
                reply.header(name).filter(|value| value.len() <= MAX_VALIDATOR).map(str::to_owned)
            };
            (self.provenance.etag, self.provenance.last_modified) =
                (validator(ETAG), validator(LAST_MODIFIED));
        }
        reply.unless_failed().map_err(|error| match error.code() {
            Code::AccessDenied => error.noting("check the URL's user, password or signature"),
            Code::NotFound => error.noting("check the URL"),
            _ => error,
        })
    }
}

impl Resource for Page<'_> {
    async fn open(&mut self, range: HeaderMap) -> Result<Reply, Error> {
        if let Some(reply) = self.first.take() {
            return Ok(reply);
        }
        // No digest proves these bytes, so only a strong validator lets two downloads be joined.
        let validator = match &self.provenance.etag {
            Some(etag) => Some((ETAG, etag.clone())).filter(|_| !etag.starts_with("W/")),
            None => self.provenance.last_modified.clone().map(|date| (LAST_MODIFIED, date)),
        };
        if let Some((name, value)) = validator.filter(|_| !range.is_empty()) {
            let reply = self.get(with_header(range, IF_RANGE, &value)).await?;
            // Some servers honour `Range` and ignore `If-Range`.
            let changed = reply.header(name).is_some_and(|now| now != value);
            if reply.status() != StatusCode::PARTIAL_CONTENT || !changed {
                return Ok(reply);
            }
        }
        self.get(HeaderMap::new()).await
    }
}

const MAX_VALIDATOR: usize = 1024;
