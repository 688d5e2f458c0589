//! One connection pool for each combination of TLS material and route, built when first needed.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use reqwest::{Client, redirect};

use super::{
    address_guard::AddressGuard,
    dns::ProxyResolver,
    registry_tls::{TlsMaterial, TlsSettings},
};
use crate::{
    error::{Code, Error},
    request::Options,
};

/// Each route has its own pool, so that a request cannot reuse a connection that it would not have
/// been allowed to open.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Route {
    Direct { local_allowed: bool },
    Proxied,
}

/// The last field says whether the pool is for uploads.
type PoolKey = (TlsMaterial, Route, bool);

pub(super) struct Clients {
    options: Arc<Options>,
    built: Arc<Mutex<HashMap<PoolKey, Client>>>,
}

impl Clients {
    pub(super) fn new(options: Arc<Options>) -> Self {
        Self { options, built: Arc::default() }
    }

    /// A pool lasts until a Secret or file that it was made from changes.
    pub(super) fn get(
        &self,
        tls_settings: &TlsSettings,
        route: Route,
        is_upload: bool,
    ) -> Result<Client, Error> {
        let key = (tls_settings.material.clone(), route, is_upload);
        let mut built = self.built.lock();
        if let Some(client) = built.get(&key) {
            return Ok(client.clone());
        }
        let client = build(self.options.clone(), &key)?;
        built.insert(key.clone(), client.clone());
        if let Some(outdated) = tls_settings.outdated() {
            let built = Arc::downgrade(&self.built);
            tokio::spawn(async move {
                outdated.await;
                built.upgrade().map(|built| built.lock().remove(&key))
            });
        }
        Ok(client)
    }
}

fn build(options: Arc<Options>, (material, route, is_upload): &PoolKey) -> Result<Client, Error> {
    let builder = Client::builder()
        .user_agent(concat!("larder/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(options.connect_timeout)
        .pool_max_idle_per_host(8)
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http1_allow_spaces_after_header_name_in_responses(true)
        .tls_backend_preconfigured(super::tls::client_config(material)?);
    // A server is rightly silent while it takes an upload.
    let builder = if *is_upload { builder } else { builder.read_timeout(options.silence_timeout) };
    let builder = match *route {
        Route::Direct { local_allowed } => {
            builder.no_proxy().dns_resolver(AddressGuard { options, local_allowed })
        }
        Route::Proxied => builder.dns_resolver(ProxyResolver),
    };
    builder.build().map_err(|error| {
        Error::new(Code::Unavailable, format!("cannot set up a client: {error}")).with_cause(&error)
    })
}
