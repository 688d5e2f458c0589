#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

// Each row imports only from the rows below it.
//
//   image_layout, control_plane   import and export; the rules of Istio and its relatives
//   fetcher                       the entry point
//   sources                       registries, HTTP servers and files
//   pull                          the pull policy, and the steps that all sources share
//   verify                        signatures, denied digests and the admission check
//   net, unpack                   HTTP; compression and archives
//   request                       what callers pass in and get back
//   module_image                  the image that the gate serves and `push` uploads
//   blocking
//   error

mod blocking;
mod control_plane;
mod error;
mod fetcher;
mod image_layout;
mod module_image;
mod net;
mod pull;
mod request;
mod sources;
mod unpack;
mod verify;

pub use control_plane::ControlPlane;
pub use error::{Code, Error};
pub use fetcher::{Fetcher, TagsInRange};
pub use image_layout::{Export, Exported, Image, Layout};
pub use module_image::ModuleImage;
pub use net::Expiry;
pub use request::{
    Admission, Answer, Event, Mirror, Observer, Options, Outcome, Pattern, Plan, Policy,
    RegistryOptions, Request, SignatureCheck, Source, TagRange,
};
pub use verify::{KeylessSigner, SignatureRepository, SignatureRule};
