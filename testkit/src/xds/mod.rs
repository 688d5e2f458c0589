//! Both ends of xDS, written from Envoy's `.proto` files and sharing no code with the product.

mod control_plane;
mod grpc;
mod proto;
pub mod resources;
mod subscriber;

pub use self::{
    control_plane::{ControlPlane, DiscoveryRequest, Variant},
    grpc::{Connection, Listener, Peer},
    proto::Proto,
    subscriber::Subscriber,
};

pub const CLUSTERS: &str = "type.googleapis.com/envoy.config.cluster.v3.Cluster";
pub const LISTENERS: &str = "type.googleapis.com/envoy.config.listener.v3.Listener";
pub const EXTENSIONS: &str = "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig";
