//! Sends one request and follows its redirects.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
};

use reqwest::{
    Method, Request,
    header::{ACCEPT_ENCODING, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION},
};
use secrecy::{ExposeSecret, SecretString};
use tokio::time::{Instant, sleep_until, timeout};
use url::{Host, Origin, Position, Url};

use super::{
    Reply,
    clients::{Clients, Route},
    failure::{explain_with_certificate, tls_error},
    guard,
    outages::{Outages, PROBER_PAUSE},
    proxies::Proxies,
    rate_floor::RateFloor,
    rate_limits::RateLimits,
    tls,
    trust::{Trust, Trusts},
};
use crate::{Code, Error, Options, error::Recourse};

pub(crate) struct Transport {
    options: Arc<Options>,
    clients: Clients,
    proxies: Proxies,
    rate_limits: RateLimits,
    pub(crate) trusts: Trusts,
    pub(crate) outages: Outages,
    /// For probers, which must not keep a dropped fetcher alive.
    this: Weak<Self>,
}

#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) url: Url,
    pub(crate) headers: HeaderMap,
    /// Sent to the origin of `url`, and never once a redirect has left it.
    pub(crate) authorization: Option<SecretString>,
    /// Makes it a POST. It is kept like `authorization`.
    pub(crate) form: Option<SecretString>,
    /// Makes it a HEAD.
    pub(crate) is_head: bool,
    /// The server that named `url`, unless the user did.
    pub(crate) referrer: Option<Referrer>,
}

impl Call {
    pub(crate) fn get(url: Url) -> Self {
        Self {
            url,
            headers: HeaderMap::new(),
            authorization: None,
            form: None,
            is_head: false,
            referrer: None,
        }
    }
}

/// A server that answered, and so may point to another.
#[derive(Clone)]
pub(crate) struct Referrer {
    pub(crate) url: Url,
    /// Whether the way here allowed loopback.
    loopback_allowed: bool,
    on_loopback: bool,
    trust: Trust,
}

impl Transport {
    pub(crate) fn new(options: Arc<Options>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            outages: Outages::default(),
            clients: Clients::new(options.clone()),
            trusts: Trusts::new(options.clone()),
            options,
            proxies: Proxies::from_env(),
            rate_limits: RateLimits::default(),
        })
    }

    /// Sends nothing while the host is left alone after a 429, and little while it is down. A
    /// failure of a token service or of the target of a redirect counts for the host that led there.
    pub(crate) async fn send(&self, call: Call) -> Result<Reply, Error> {
        let first = call.referrer.as_ref().map_or(&call.url, |referrer| &referrer.url);
        let host = first[Position::BeforeHost..Position::AfterPort].to_owned();
        // A registry whose quota is used up still gives tokens and answers HEAD.
        let is_counted = call.referrer.is_none() && !call.is_head;
        self.rate_limits.check(&host)?;
        self.outages.admit(&host, first.path(), call.is_head).await?;
        let probe = Call { headers: call.headers.clone(), ..Call::get(first.clone()) };
        let (is_head, is_for_token) = (call.is_head, call.referrer.is_some());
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
            reply.pause = Some(self.rate_limits.on_refusal(&host, reply.retry_after()));
        } else if is_counted && matches!(reply.status().as_u16(), 200..=299 | 304) {
            self.rate_limits.on_success(&host);
        }
        Ok(reply)
    }

    async fn follow_redirects(&self, mut call: Call) -> Result<Reply, Error> {
        let origin = call.url.origin();
        let mut elsewhere = false;
        for _ in 0..=MAX_REDIRECTS {
            let mut reply =
                self.hop(&call, self.trust(&call, &origin, elsewhere).await?, elsewhere).await?;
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
            elsewhere |= call.url.origin() != origin;
            call.authorization.take_if(|_| elsewhere);
            call.form.take_if(|_| elsewhere || status < 307);
            reply.drain().await;
            call.referrer = Some(reply.sender);
        }
        Err(Error::new(
            Code::Unavailable,
            format!("there were more than {MAX_REDIRECTS} redirects"),
        ))
    }

    async fn hop(&self, call: &Call, trust: Trust, elsewhere: bool) -> Result<Reply, Error> {
        let url = &call.url;
        let loopback_allowed = check_hop(url, call.referrer.as_ref(), &self.options)?;
        let proxied =
            !literal_address(url).is_some_and(guard::is_loopback) && self.proxies.apply_to(url);
        let route =
            if proxied { Route::Proxied } else { Route::Direct { loopback: loopback_allowed } };

        if (proxied || url.scheme() == "https") && trust.needs_system_roots() {
            tls::load_system_roots().await?;
        }

        let host = &url[Position::BeforeHost..Position::AfterPort];
        let client = self.clients.get(&trust, route)?;
        let had_system_roots = tls::has_system_roots();
        let response = match client.execute(request(call)?).await {
            Err(error)
                if !had_system_roots && tls_error(&error).is_some_and(tls::is_unknown_issuer) =>
            {
                tls::load_system_roots().await?;
                client.execute(request(call)?).await
            }
            other => other,
        };
        let response = response.map_err(|error| {
            let error = explain_with_certificate(error, host, trust.material.identity.as_ref());
            if proxied {
                error.during("through the proxy in HTTPS_PROXY or HTTP_PROXY")
            } else {
                error
            }
        })?;
        tracing::trace!(host, status = response.status().as_u16(), "answered");
        let on_loopback =
            !proxied && response.remote_addr().is_some_and(|peer| guard::is_loopback(peer.ip()));
        let sender = Referrer { url: url.clone(), loopback_allowed, on_loopback, trust };
        Ok(Reply {
            response,
            sender,
            elsewhere,
            pause: None,
            floor: RateFloor::new(self.options.silence_timeout),
            document_timeout: self.options.silence_timeout.saturating_mul(4),
        })
    }

    /// How a hop proves itself and judges its server. `origin` is where the call began.
    async fn trust(&self, call: &Call, origin: &Origin, elsewhere: bool) -> Result<Trust, Error> {
        let from = match &call.referrer {
            Some(from) if from.url.origin() == call.url.origin() => return Ok(from.trust.clone()),
            Some(from) => &from.trust,
            None => return self.trusts.of(&call.url).await,
        };
        let own = self.trusts.of(&call.url).await?;
        Ok(match elsewhere {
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

/// The error, if it is one that a host which is down would give.
fn outage_error(result: &Result<Reply, Error>) -> Option<Error> {
    match result {
        Ok(reply) => reply.failure().filter(|_| reply.status().is_server_error()),
        Err(error) => matches!(error.recourse, Recourse::Retry(_)).then(|| error.clone()),
    }
}

/// All that can be judged before a name is resolved. Says whether the hop may reach loopback.
fn check_hop(url: &Url, referrer: Option<&Referrer>, options: &Options) -> Result<bool, Error> {
    let refuse = |reason: &str| {
        Err(Error::new(Code::ForbiddenSource, format!("refusing to follow {reason}")))
    };
    let loopback_allowed = match referrer {
        _ if !matches!(url.scheme(), "http" | "https") => return refuse("a link that is not HTTP"),
        Some(from) if from.url.scheme() == "https" && url.scheme() == "http" => {
            return refuse("a link from https to http; correct the server's external URL");
        }
        Some(from) if from.url.origin() == url.origin() => from.loopback_allowed,
        Some(from) => from.on_loopback,
        None => true,
    };
    if let Some(address) = literal_address(url) {
        guard::check(address, loopback_allowed, &options.deny_networks)?;
    }
    Ok(loopback_allowed)
}

fn literal_address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.into()),
        Host::Domain(name) => (name.trim_end_matches('.').rsplit('.').next() == Some("localhost"))
            .then_some([127, 0, 0, 1].into()),
    }
}

fn request(call: &Call) -> Result<Request, Error> {
    let mut url = call.url.clone();
    // These fail only for URLs without a host, which `check_hop` has refused.
    let _ = (url.set_username(""), url.set_password(None));
    let mut request = Request::new(if call.is_head { Method::HEAD } else { Method::GET }, url);
    *request.headers_mut() = call.headers.clone();
    request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    if let Some(authorization) = &call.authorization {
        let mut value = HeaderValue::from_str(authorization.expose_secret()).map_err(|_| {
            Error::new(Code::AccessDenied, "the token holds characters that a header cannot")
        })?;
        value.set_sensitive(true);
        request.headers_mut().insert(AUTHORIZATION, value);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hops_are_judged_by_where_they_come_from() {
        let from = |url: &str, on_loopback| Referrer {
            url: url.parse().unwrap(),
            loopback_allowed: true,
            on_loopback,
            trust: Trust::default(),
        };
        let (remote, local) =
            (from("https://registry.example", false), from("http://127.0.0.1:5000", true));
        for (referrer, url, verdict) in [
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
                check_hop(&url.parse().unwrap(), referrer, &Options::default()).ok(),
                verdict,
                "{url}"
            );
        }
    }
}
