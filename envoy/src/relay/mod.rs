//! Relays ADS between Envoy and its control plane, and turns Wasm filters with remote code into
//! plugins of the sidecar. Resources other than ECDS pass through unread.
//!
//! A *push* is an ECDS response from the control plane. `stream` does the I/O of one relayed
//! stream, and `session` makes its decisions.

mod closing;
mod connection;
mod pending_push;
mod push;
mod relayed_plugin;
mod session;
mod stream;
mod upstream_client;

use std::{path::PathBuf, sync::Arc};

use larder_credentials::TlsFiles;
use larder_plugins::TrialMode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use url::Url;

/// A proxy between Envoy and its control plane, to be given to [`router`](crate::router()).
pub struct Relay {
    options: RelayOptions,
    tls: TlsFiles,
    observer: Arc<dyn Fn(Conversion) + Send + Sync>,
    status: Mutex<UpstreamStatus>,
}

impl Relay {
    /// Creates a relay that tells `observer` what becomes of each ECDS resource.
    ///
    /// This blocks to read the TLS files and the token once, so that a wrong path fails at startup.
    pub fn new(
        options: RelayOptions,
        observer: Arc<dyn Fn(Conversion) + Send + Sync>,
    ) -> anyhow::Result<Self> {
        let RelayOptions { ca_file, cert_file, key_file, url, .. } = options.clone();
        let tls = TlsFiles::new(ca_file, cert_file, key_file);
        let url = url.origin().ascii_serialization();
        let status = Mutex::new(UpstreamStatus { url, streams: 0, error: None });
        let relay = Self { options, tls, observer, status };
        relay.tls_config()?;
        relay.authorization()?;
        Ok(relay)
    }

    /// The current state of the streams to the control plane.
    pub fn status(&self) -> UpstreamStatus {
        self.status.lock().clone()
    }

    fn observe(&self, conversion: Conversion) {
        (self.observer)(conversion);
    }
}

/// How to reach the control plane. The files are read again for each new stream.
#[derive(Clone)]
pub struct RelayOptions {
    /// An `http` or `https` URL, with a host and nothing after the port.
    pub url: Url,
    /// The certificate authorities to trust instead of the system's, in PEM.
    pub ca_file: Option<PathBuf>,
    /// The client certificate, in PEM.
    pub cert_file: Option<PathBuf>,
    /// The client certificate's private key, in PEM.
    pub key_file: Option<PathBuf>,
    /// A bearer token, which replaces any `authorization` header that Envoy sends.
    pub token_file: Option<PathBuf>,
    /// The trial mode of relayed plugins.
    pub trial: TrialMode,
}

/// The state of the streams to the control plane.
#[derive(Clone, Serialize, Deserialize)]
pub struct UpstreamStatus {
    /// The control plane's scheme, host and port.
    pub url: String,
    /// How many streams are open.
    pub streams: usize,
    /// Why the last stream failed, until the control plane answers again.
    pub error: Option<String>,
}

/// What became of an ECDS resource from the control plane. The names are those of Istio's metric.
#[derive(Clone, Copy)]
pub enum Conversion {
    /// The remote module was pulled, and its plugin is published.
    Success,
    /// The resource has no remote code, and is forwarded to Envoy.
    NoRemoteLoad,
    /// The first attempt at the plugin has failed or timed out, or Envoy has rejected it before.
    FetchFailure,
    /// The resource could not be decoded.
    UnmarshalFailure,
}

impl Conversion {
    /// Every variant.
    pub const ALL: [Self; 4] =
        [Self::Success, Self::NoRemoteLoad, Self::FetchFailure, Self::UnmarshalFailure];

    /// The value of the metric's label.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::NoRemoteLoad => "no_remote_load",
            Self::FetchFailure => "fetch_failure",
            Self::UnmarshalFailure => "unmarshal_failure",
        }
    }
}
