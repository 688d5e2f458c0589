#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod claim;
mod commit;
mod copy;
mod digest;
mod digest_prefix;
mod error;
mod evict;
mod evidence;
mod find;
mod hold;
mod inventory;
mod layout;
mod lease;
mod lock;
mod memory;
mod record;
mod stage;
mod stamp;
mod store;
mod temp;
mod upkeep;
mod validate;

pub use claim::Claim;
pub use copy::MarkedCopy;
pub use digest::{Digest, Hasher, ParseDigestError};
pub use digest_prefix::{DigestPrefix, ParseDigestPrefixError};
pub use error::Error;
pub use inventory::{Listing, Usage};
pub use record::{ArchiveEntry, Entry, Name, Packaging, Provenance};
pub use stage::Staged;
pub use store::{Limits, Module, Store};
pub use upkeep::Verification;
