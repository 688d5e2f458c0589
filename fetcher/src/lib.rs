#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admission;
mod approval;
mod cached;
mod claims;
mod control_plane;
mod denial;
mod download;
mod error;
mod fetcher;
mod file;
mod flight;
mod layout;
mod net;
mod oci;
mod options;
mod oversized;
mod patience;
mod pattern;
mod policy;
mod pull;
mod queue;
mod rejects;
mod request;
mod seed;
mod setback;
mod signatures;
mod source;
mod unpack;
mod web;

pub use admission::{Admission, Applicant};
pub use control_plane::ControlPlane;
pub use denial::DenyList;
pub use error::{Code, Error};
pub use fetcher::Fetcher;
pub use layout::{Export, Exported, Image, Layout};
pub use net::Expiry;
pub use oci::Mirror;
pub use options::{Event, Observer, Options, RegistryOptions};
pub use pattern::Pattern;
pub use policy::Policy;
pub use request::{Answer, Outcome, Plan, Request};
pub use signatures::{Approval, KeylessSigner, SignatureRepository, SignatureRule};
pub use source::Source;

/// Runs disk or CPU work off the async runtime.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await?
}
