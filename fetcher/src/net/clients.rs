//! One connection pool for each way of connecting, built when first needed.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use reqwest::{Client, redirect};

use super::{guard::GuardedResolver, tls::Trust};
use crate::{Code, Error, Options};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Profile {
    pub(super) trust: Trust,
    pub(super) route: Route,
}

/// Pools are kept apart, so that a hop cannot reuse a connection that it could not have opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Route {
    Direct { loopback: bool },
    Proxied,
}

pub(super) struct Clients {
    options: Arc<Options>,
    built: Mutex<LruCache<Profile, Client>>,
}

impl Clients {
    pub(super) fn new(options: Arc<Options>) -> Self {
        Self { options, built: Mutex::new(LruCache::sparse(KEPT)) }
    }

    pub(super) fn get(&self, profile: &Profile) -> Result<Client, Error> {
        self.built
            .lock()
            .try_get_or_insert_ref(profile, || build(self.options.clone(), profile))
            .cloned()
    }
}

fn build(options: Arc<Options>, profile: &Profile) -> Result<Client, Error> {
    let builder = Client::builder()
        .user_agent(concat!("larder/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(options.connect_timeout)
        .read_timeout(options.silence_timeout)
        .pool_max_idle_per_host(8)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http1_allow_spaces_after_header_name_in_responses(true)
        .tls_backend_preconfigured(super::tls::client_config(&profile.trust)?);
    let builder = match profile.route {
        Route::Direct { loopback } => {
            builder.no_proxy().dns_resolver(GuardedResolver { options, loopback })
        }
        Route::Proxied => builder,
    };
    builder
        .build()
        .map_err(|error| Error::new(Code::Unavailable, format!("cannot set up a client: {error}")))
}

const KEPT: NonZeroUsize = NonZeroUsize::new(64).unwrap();
