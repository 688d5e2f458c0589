#![doc = include_str!("../README.md")]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod claim;
mod commit;
mod copy;
mod digest;
mod digest_prefix;
mod error;
mod evict;
mod eviction_queue;
mod evidence;
mod find;
mod hold;
mod hold_index;
mod inventory;
mod layout;
mod lease;
mod lock;
mod lock_file;
mod memory;
mod names;
mod record;
mod room;
mod scan;
mod stage;
mod stamp;
mod store;
mod sweep;
mod temp;
mod upkeep;
mod validate;
mod writer;

pub use claim::Claim;
pub use copy::MarkedCopy;
pub use digest::{Digest, Hasher, ParseDigestError};
pub use digest_prefix::{DigestPrefix, ParseDigestPrefixError};
pub use error::Error;
pub use inventory::{Listing, Listings, Usage};
pub use record::{ArchiveEntry, Entry, Name, Packaging, Provenance};
pub use stage::Staged;
pub use store::{Limits, Module, Store};
pub use upkeep::Verification;
