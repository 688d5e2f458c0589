//! `http://` and `https://` sources.

use larder_cache::{Digest, Provenance};
use larder_credentials::Credential;
use percent_encoding::percent_decode_str;
use reqwest::{
    StatusCode,
    header::{DATE, ETAG, HeaderMap, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, LAST_MODIFIED},
};
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::SourcePull;
use crate::{
    error::{Code, Error},
    net::{HttpCall, HttpReply, RetryBudget, Transport, basic_auth, with_header},
    pull::{
        CachedModule, Downloadable, ExpectedBody, Fetched, Freshness, describe_unmatched, download,
        named_secret,
    },
    request::Answer,
    unpack::{LayerRole, ModuleSearch},
    verify::SignatureSet,
};

pub(crate) async fn pull(
    pull: &SourcePull<'_>,
    url: &Url,
    cached: Option<&CachedModule>,
) -> Result<Answer, Error> {
    // A copy that does not match the pin is downloaded again, since `Last-Modified` misses changes
    // within a second.
    let current = cached.filter(|cached| cached.freshness != Freshness::Unusable);
    // If the last download was refused, ask whether that file has changed, not the cached one.
    let mut bad_download = pull.state.bad_downloads.get(pull.request);
    if let Some(size) = bad_download.as_ref().and_then(|(_, error)| error.room_needed)
        && pull.check_room(size).await.is_ok()
    {
        bad_download = None;
    }
    let validators = match &bad_download {
        Some((bad, _)) => Some((&bad.etag, &bad.last_modified)),
        None => current.map(|cached| (&cached.entry.etag, &cached.entry.last_modified)),
    };
    let condition = validators.and_then(|(etag, date)| {
        let by_tag = etag.as_ref().map(|etag| (IF_NONE_MATCH, etag));
        by_tag.or(date.as_ref().map(|date| (IF_MODIFIED_SINCE, date)))
    });
    let headers = condition
        .map_or_else(HeaderMap::new, |(name, value)| with_header(HeaderMap::new(), name, value));

    let mut resource = HttpResource {
        transport: &pull.context.transport,
        url,
        login: login(pull, url).await?,
        first: None,
        provenance: Provenance::default(),
        changed_this_second: false,
    };
    let mut retries = RetryBudget::default();
    let step = |error: Error| error.during("downloading");
    let first = loop {
        match resource.get(headers.clone()).await {
            Ok(reply) => break reply,
            Err(error) => retries.pause(error).await.map_err(step)?,
        }
    };
    pull.stall_deadline.extend();
    // Identify the release by its headers, since some servers ignore conditional requests.
    let headers = (first.header(ETAG), first.header(LAST_MODIFIED), first.content_length());
    let release = Digest::of(format!("{} {headers:?}", pull.request.source.name().key()));
    match (
        validators.filter(|_| first.status() == StatusCode::NOT_MODIFIED),
        &bad_download,
        current,
    ) {
        (None, ..) => resource.first = Some(first),
        (Some(validators), ..) if !confirms(&first, url, validators) => {}
        (_, Some((_, error)), _) => return Err(error.clone()),
        (_, None, Some(cached)) => return pull.keep_cached(cached, SignatureSet::default()).await,
        (_, None, None) => {}
    }

    let result = pull
        .download_if_room(release, async {
            let mut search = ModuleSearch::new(&pull.context.store);
            let reader = search.reader(LayerRole::Module);
            let layer = download(pull, &mut resource, ExpectedBody::default(), reader, retries)
                .await
                .map_err(step)?;
            resource.provenance.packaging = Some(layer.packaging.clone());
            search.add(layer);
            let staged = pull.with_store(|_| search.finish()).await?;
            pull.check_and_commit(
                Fetched::New(staged),
                resource.provenance.clone(),
                SignatureSet::default(),
                cached,
            )
            .await
        })
        .await;
    resource.provenance.last_modified.take_if(|_| resource.changed_this_second);
    pull.state.bad_downloads.record(pull.request, resource.provenance, result.as_ref().err());
    result
}

/// The `Authorization` header for an HTTP server, and advice for the error if it refuses.
struct Login {
    authorization: Option<SecretString>,
    advice: String,
}

/// Uses the login in the URL, or else the best match in the Secret that the request or the host's
/// `pullSecret` names. An HTTP server gets no other credentials.
async fn login(pull: &SourcePull<'_>, url: &Url) -> Result<Login, Error> {
    let (options, host) = (&pull.context.options, pull.request.source.host());
    let entry = options.registry(url).map(|(_, entry)| entry);
    let name = pull.request.secret.as_ref().or(entry.and_then(|entry| entry.pull_secret.as_ref()));
    let in_url = url.authority().contains('@');
    let Some(name) = name.filter(|_| !in_url) else {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let authorization = in_url.then(|| {
            basic_auth(&decode(url.username()), &decode(url.password().unwrap_or_default()))
        });
        return Ok(Login {
            authorization,
            advice: "check the URL's user, password or signature".into(),
        });
    };
    let (secret, owner) = (named_secret(pull, name).await?, format!("the Secret {name:?}"));
    let may_send = url.scheme() == "https" || entry.is_some_and(|entry| entry.plain_http);
    let Some(keyring) = secret.keyring().ok().flatten().filter(|_| may_send) else {
        return Ok(Login {
            authorization: None,
            advice: format!("{owner} is not sent over plain HTTP"),
        });
    };
    let matches = keyring.logins(host, url.path().trim_start_matches('/'));
    Ok(match matches.first().map(|login| (login.key(), login.credential())) {
        Some((key, Ok(Credential::Password { username, password }))) => Login {
            authorization: Some(basic_auth(username.expose_secret(), password.expose_secret())),
            advice: format!("the login was {key:?} of {owner}"),
        },
        Some((key, _)) => {
            Login { authorization: None, advice: format!("{key:?} of {owner} holds no password") }
        }
        None => Login {
            authorization: None,
            advice: describe_unmatched(&owner, keyring, &matches, host).unwrap_or_default(),
        },
    })
}

/// Whether a 304 shows that the file is the same. "Not modified since" is also true of an older
/// file, after a rollback or when a redirect leads elsewhere.
fn confirms(
    reply: &HttpReply,
    url: &Url,
    (etag, last_modified): (&Option<String>, &Option<String>),
) -> bool {
    let same_place = || reply.sender.url == *url;
    etag.is_some()
        || reply
            .header(LAST_MODIFIED)
            .map_or_else(same_place, |date| last_modified.as_deref() == Some(date))
}

struct HttpResource<'a> {
    transport: &'a Transport,
    url: &'a Url,
    login: Login,
    /// The answer to the conditional request, which the download starts with.
    first: Option<HttpReply>,
    provenance: Provenance,
    /// The file changed within this second, so a further change may have the same `Last-Modified`.
    changed_this_second: bool,
}

impl HttpResource<'_> {
    async fn get(&mut self, headers: HeaderMap) -> Result<HttpReply, Error> {
        let authorization = self.login.authorization.clone();
        let reply = self
            .transport
            .send(HttpCall { headers, authorization, ..HttpCall::get(self.url.clone()) })
            .await?;
        if reply.status() == StatusCode::OK {
            let validator = |name| {
                reply.header(name).filter(|value| value.len() <= MAX_VALIDATOR).map(str::to_owned)
            };
            (self.provenance.etag, self.provenance.last_modified) =
                (validator(ETAG), validator(LAST_MODIFIED));
            self.changed_this_second = reply.header(DATE) == reply.header(LAST_MODIFIED);
        }
        reply.error_for_status().map_err(|error| match error.code() {
            Code::AccessDenied if matches!(error.status, Some(401 | 403)) => {
                error.with_note(&self.login.advice)
            }
            Code::NotFound => error.with_note("check the URL"),
            _ => error,
        })
    }
}

impl Downloadable for HttpResource<'_> {
    async fn open(&mut self, range: HeaderMap) -> Result<HttpReply, Error> {
        if let Some(reply) = self.first.take() {
            return Ok(reply);
        }
        // No digest checks these bytes, so a download is resumed only with a strong validator.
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
