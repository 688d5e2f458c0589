//! Serves the published filters to Envoy over xDS, as gRPC streams or as files.
//!
//! The filters are resources of the extension config discovery service (ECDS). Envoy asks for them
//! on that service or on the aggregated one (ADS).

pub(crate) mod ecds_stream;
pub(crate) mod file;
pub(crate) mod grpc;
pub(crate) mod protocol;
pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod server;
mod version_info;

use std::{collections::BTreeMap, sync::Arc};

use larder_plugins::Publication;
use tokio::sync::watch;

/// The filter that each plugin publishes now, by the plugin's key. A pending plugin is absent.
///
/// A declared plugin's key is its name. A relayed plugin's key may differ from its name in Envoy,
/// since two Envoys can use one name for different plugins.
pub(crate) type Snapshot = BTreeMap<String, Arc<Publication>>;

/// Holds the [`Snapshot`], and wakes the streams when it changes.
pub(crate) type SnapshotSender = watch::Sender<Snapshot>;
