#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

// Imports run one way: write → gc → store → disk, and write → validate. `Store` is defined in
// `store`, and `gc` and `write` add methods to it.
mod digest;
mod digest_prefix;
mod disk;
mod error;
mod gc;
mod store;
mod validate;
mod write;

pub use digest::{Digest, Hasher, ParseDigestError};
pub use digest_prefix::{DigestPrefix, ParseDigestPrefixError};
pub use disk::record::{ArchiveEntry, Entry, Name, Packaging, Provenance};
pub use error::Error;
pub use gc::Verification;
pub use store::{DownloadLock, Limits, Listing, Listings, MarkedCopy, Module, Store, Usage};
pub use write::Staged;
