//! Sends one request and follows its redirects.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use reqwest::{
    Method, Request,
    header::{
        ACCEPT_ENCODING, AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue,
        LOCATION,
    },
};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, sleep_until, timeout};
use url::{Host, Origin, Position, Url};

use super::{
    HttpReply, address_guard,
    clients::{Clients, Route},
    connection_error::request_error,
    min_rate::MinRate,
    outages::{Outages, PROBER_PAUSE},
    proxies::Proxies,
    rate_limits::RateLimits,
    registry_tls::{RegistryTls, TlsSettings},
    tls,
};
use crate::{
    error::{Code, Error, RetryHint},
    request::Options,
};

/// The HTTP client of one fetcher.
pub(crate) struct Transport {
    options: Arc<Options>,
    clients: Clients,
    proxies: Proxies,
    rate_limits: RateLimits,
    pub(crate) registry_tls: RegistryTls,
    pub(crate) outages: Outages,
    /// Given to the tasks that probe a host, which must not keep a dropped fetcher alive.
    this: Weak<Self>,
}

/// A request before its redirects are followed.
#[derive(Clone)]
pub(crate) struct HttpCall {
    pub(crate) method: Method,
    pub(crate) url: Url,
    pub(crate) headers: HeaderMap,
    /// Sent to the origin of `url`, and never once a redirect has left it.
    pub(crate) authorization: Option<SecretString>,
    /// A form body, which makes the request a POST. Like `authorization`, it never leaves the
    /// origin.
    pub(crate) form: Option<SecretString>,
    /// What an upload sends.
    pub(crate) body: Option<Bytes>,
    /// The server that named `url` in a redirect or a challenge. `None` if the user named it.
    pub(crate) previous_hop: Option<PreviousHop>,
}

impl HttpCall {
    pub(crate) fn is_head(&self) -> bool {
        self.method == Method::HEAD
    }

    pub(crate) fn get(url: Url) -> Self {
        Self {
            url,
            headers: HeaderMap::new(),
            authorization: None,
            form: None,
            method: Method::GET,
            body: None,
            previous_hop: None,
        }
    }
}

/// A server that has answered. Where it may send the next request depends on these facts.
#[derive(Clone)]
pub(crate) struct PreviousHop {
    pub(crate) url: Url,
    /// Whether the request to this server was allowed to reach a local address.
    local_allowed: bool,
    is_local: bool,
    tls_settings: TlsSettings,
}

impl Transport {
    pub(crate) fn new(options: Arc<Options>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            outages: Outages::default(),
            clients: Clients::new(options.clone()),
            registry_tls: RegistryTls::new(options.clone()),
            options,
            proxies: Proxies::from_env(),
            rate_limits: RateLimits::default(),
        })
    }

    /// Sends a request, unless its host is paused after a 429 or is down. A failure of a token
    /// service or of a redirect's target counts against the host that led there.
    pub(crate) async fn send(&self, call: HttpCall) -> Result<HttpReply, Error> {
        let first = call.previous_hop.as_ref().map_or(&call.url, |previous_hop| &previous_hop.url);
        let host = first[Position::BeforeHost..Position::AfterPort].to_owned();
        // A registry whose quota is used up still gives tokens and answers HEAD.
        let is_counted = call.previous_hop.is_none() && !call.is_head();
        self.rate_limits.check(&host)?;
        self.outages.wait_if_down(&host, first.path(), call.is_head()).await?;
        let probe = HttpCall { headers: call.headers.clone(), ..HttpCall::get(first.clone()) };
        let (is_head, is_for_token) = (call.is_head(), call.previous_hop.is_some());
        let is_anonymous = call.authorization.is_none();
        let result = self.follow_redirects(call).await;
        match (outage_error(&result), result.as_ref().map(|reply| reply.status().as_u16())) {
            // Some registries fail every HEAD.
            (Some(_), _) if is_head => {}
            (Some(error), _) => {
                if self.outages.on_failure(&host, probe, error) {
                    tokio::spawn(probe_while_down(self.this.clone(), host.clone()));
                }
            }
            // A challenge or a token does not show that the registry can serve anything.
            (None, Ok(401)) if is_anonymous => {}
            (None, Ok(200)) if is_for_token => {}
            (None, Ok(_)) => self.outages.on_answer(&host, probe.url.path()),
            (None, Err(_)) => {}
        }
        let mut reply = result?;
        if reply.status() == 429 {
            reply.pause = Some(self.rate_limits.on_429(&host, reply.retry_after()));
        } else if is_counted && matches!(reply.status().as_u16(), 200..=299 | 304) {
            self.rate_limits.on_success(&host);
        }
        Ok(reply)
    }

    async fn follow_redirects(&self, mut call: HttpCall) -> Result<HttpReply, Error> {
        let origin = call.url.origin();
        let mut left_origin = false;
        for _ in 0..=MAX_REDIRECTS {
            let mut reply = self
                .hop(&call, self.tls_settings(&call, &origin, left_origin).await?, left_origin)
                .await?;
            let status = reply.status().as_u16();
            if !matches!(status, 301..=303 | 307 | 308) {
                return Ok(reply);
            }
            let location = reply
                .headers()
                .get(LOCATION)
                .and_then(|value| str::from_utf8(value.as_bytes()).ok());
            call.url =
                location.and_then(|location| call.url.join(location).ok()).ok_or_else(|| {
                    Error::new(
                        Code::Unavailable,
                        format!("{} redirects without a valid Location", reply.host()),
                    )
                })?;
            left_origin |= call.url.origin() != origin;
            call.authorization.take_if(|_| left_origin);
            call.form.take_if(|_| left_origin || status < 307);
            reply.drain().await;
            call.previous_hop = Some(reply.sender);
        }
        Err(Error::new(
            Code::Unavailable,
            format!("there were more than {MAX_REDIRECTS} redirects"),
        ))
    }

    async fn hop(
        &self,
        call: &HttpCall,
        tls_settings: TlsSettings,
        left_origin: bool,
    ) -> Result<HttpReply, Error> {
        let url = &call.url;
        let local_allowed = check_hop(url, call.previous_hop.as_ref(), &self.options)?;
        let is_loopback = literal_address(url).is_some_and(address_guard::is_loopback);
        let proxy = self.proxies.proxy_for(url).filter(|_| !is_loopback);
        let proxied = proxy.is_some();
        let route = if proxied { Route::Proxied } else { Route::Direct { local_allowed } };

        let uses_tls = url.scheme() == "https"
            || proxy.is_some_and(|proxy| proxy.uri().scheme_str() == Some("https"));
        if uses_tls && !tls_settings.material.insecure {
            tls::load_system_roots().await?;
        }

        let host = &url[Position::BeforeHost..Position::AfterPort];
        let client = self.clients.get(&tls_settings, route, call.body.is_some())?;
        let mut request = request(call)?;
        *request.timeout_mut() = call.body.as_ref().map(|body| {
            self.options
                .silence_timeout
                .saturating_add(Duration::from_secs(body.len() as u64 / MIN_UPLOAD_RATE))
        });
        let response = client.execute(request).await.map_err(|error| {
            let error = request_error(error, host, tls_settings.material.identity.as_ref());
            if proxied {
                error.during("through the proxy in HTTPS_PROXY or HTTP_PROXY")
            } else {
                error
            }
        })?;
        tracing::trace!(host, status = response.status().as_u16(), "answered");
        let is_local = !proxied
            && response
                .remote_addr()
                .is_some_and(|peer| address_guard::is_local(peer.ip(), &self.options));
        let sender = PreviousHop { url: url.clone(), local_allowed, is_local, tls_settings };
        Ok(HttpReply {
            response,
            sender,
            left_origin,
            pause: None,
            min_rate: MinRate::new(self.options.silence_timeout),
            document_timeout: self.options.silence_timeout.saturating_mul(4),
        })
    }

    /// Chooses the client certificate and the trusted authorities for one hop. `origin` is that of
    /// the first request in the chain.
    async fn tls_settings(
        &self,
        call: &HttpCall,
        origin: &Origin,
        left_origin: bool,
    ) -> Result<TlsSettings, Error> {
        let from = match &call.previous_hop {
            Some(from) if from.url.origin() == call.url.origin() => {
                return Ok(from.tls_settings.clone());
            }
            Some(from) => &from.tls_settings,
            None => return self.registry_tls.of(&call.url).await,
        };
        let own = self.registry_tls.of(&call.url).await?;
        Ok(match left_origin {
            // Only a token service is named without a redirect. It counts as part of its registry.
            false => own.or(from.clone()),
            true if call.url.origin() == *origin => own.authorities_only(),
            true => own.or(from.clone().authorities_only()),
        })
    }
}

/// Repeats a failed request, without credentials, so that the host's return is noticed.
async fn probe_while_down(transport: Weak<Transport>, host: String) {
    let mut due = Instant::now();
    loop {
        due = Instant::now().max(due + PROBER_PAUSE);
        sleep_until(due).await;
        let Some(transport) = transport.upgrade() else { return };
        let outages = &transport.outages;
        let Some(call) = outages.prober_call(&host) else { return outages.announce_recovery() };
        if transport.rate_limits.check(&host).is_err() {
            continue;
        }
        let path = call.url.path().to_owned();
        match timeout(PROBER_PAUSE, transport.follow_redirects(call)).await {
            Ok(Ok(reply)) if reply.status().is_success() => outages.on_answer(&host, &path),
            // Only a pull has the login that shows whether the host really serves.
            Ok(result) if outage_error(&result).is_none() => outages.allow_probe(&host),
            _ => continue,
        }
        outages.announce_recovery();
        if outages.prober_call(&host).is_none() {
            return;
        }
    }
}

/// The error in `result`, if it is one that a host which is down would cause.
fn outage_error(result: &Result<HttpReply, Error>) -> Option<Error> {
    match result {
        Ok(reply) => reply.failure().filter(|_| reply.status().is_server_error()),
        Err(error) => matches!(error.retry_hint, RetryHint::RetryAfter(_)).then(|| error.clone()),
    }
}

/// Makes the checks that need no name resolution. Returns whether the hop may reach a local
/// address.
fn check_hop(
    url: &Url,
    previous_hop: Option<&PreviousHop>,
    options: &Options,
) -> Result<bool, Error> {
    let refuse = |reason: &str| {
        Err(Error::new(Code::ForbiddenSource, format!("refusing to follow {reason}")))
    };
    let local_allowed = match previous_hop {
        _ if !matches!(url.scheme(), "http" | "https") => return refuse("a link that is not HTTP"),
        Some(from) if from.url.scheme() == "https" && url.scheme() == "http" => {
            return refuse("a link from https to http; correct the server's external URL");
        }
        Some(from) if from.url.origin() == url.origin() => from.local_allowed,
        Some(from) => from.is_local,
        None => !options.untrusted_urls || options.registry(url).is_some(),
    };
    if let Some(address) = literal_address(url) {
        address_guard::check(address, local_allowed, options)?;
    }
    Ok(local_allowed)
}

fn literal_address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.into()),
        Host::Domain(name) => (name.trim_end_matches('.').rsplit('.').next() == Some("localhost"))
            .then_some([127, 0, 0, 1].into()),
    }
}

fn request(call: &HttpCall) -> Result<Request, Error> {
    let mut url = call.url.clone();
    // These fail only for URLs without a host, which `check_hop` has refused.
    let _ = (url.set_username(""), url.set_password(None));
    let mut request = Request::new(call.method.clone(), url);
    *request.headers_mut() = call.headers.clone();
    request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    if let Some(authorization) = &call.authorization {
        let mut value = HeaderValue::from_str(authorization.expose_secret()).map_err(|_| {
            Error::new(Code::AccessDenied, "the token holds characters that a header cannot")
        })?;
        value.set_sensitive(true);
        request.headers_mut().insert(AUTHORIZATION, value);
    }
    if let Some(body) = &call.body {
        // hyper leaves out the length of an empty body, which some registries refuse.
        request.headers_mut().insert(CONTENT_LENGTH, body.len().into());
        *request.body_mut() = Some(body.clone().into());
    }
    if let Some(form) = &call.form {
        *request.method_mut() = Method::POST;
        *request.body_mut() = Some(form.expose_secret().to_owned().into());
        request
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("application/x-www-form-urlencoded"));
    }
    Ok(request)
}

const MAX_REDIRECTS: usize = 10;
/// In bytes a second. An upload that is slower on average is given up.
const MIN_UPLOAD_RATE: u64 = 16 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hop_is_allowed_depending_on_the_previous_one() {
        let from = |url: &str, is_local| PreviousHop {
            url: url.parse().unwrap(),
            local_allowed: true,
            is_local,
            tls_settings: TlsSettings::default(),
        };
        let (remote, local) =
            (from("https://registry.example", false), from("http://127.0.0.1:5000", true));
        for (previous_hop, url, result) in [
            (None, "http://127.0.0.1/", Some(true)),
            (None, "http://169.254.169.254/", None),
            (None, "http://0xa9fea9fe/", None),
            (Some(&remote), "https://registry.example/other", Some(true)),
            (Some(&remote), "https://storage.example/", Some(false)),
            (Some(&remote), "http://storage.example/", None),
            (Some(&remote), "https://127.0.0.1/", None),
            (Some(&remote), "https://[::1]/", None),
            (Some(&remote), "https://admin.localhost./", None),
            (Some(&local), "http://127.0.0.1:5001/", Some(true)),
            (Some(&local), "file:///etc/hostname", None),
        ] {
            assert_eq!(
                check_hop(&url.parse().unwrap(), previous_hop, &Options::default()).ok(),
                result,
                "{url}"
            );
        }
    }
}
