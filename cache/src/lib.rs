//! A content-addressed store of Wasm modules on disk.
//!
//! A module is validated as it streams in, and is committed so that a kill at
//! any point leaves the old state or the new one. Several processes may share
//! a directory. Every call blocks, so keep it off an async runtime's threads.
//!
//! ```
//! use larder_cache::{Limits, Name, Provenance, Store};
//!
//! # let dir = tempfile::tempdir()?;
//! let store = Store::open(dir.path(), Limits::default())?;
//! let name = Name::new("empty");
//! let staged = store.stage(&b"\0asm\x01\0\0\0"[..])?;
//! store.commit(staged, &name, Provenance::default())?;
//!
//! let entry = store.entry(&name).expect("just committed");
//! let module = store.module(&entry.module)?.expect("intact");
//! assert_eq!(std::fs::read(module.path)?.len(), 8);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod claim;
mod commit;
mod digest;
mod error;
mod evict;
mod evidence;
mod hold;
mod inventory;
mod layout;
mod lease;
mod lock;
mod record;
mod stage;
mod store;
mod temp;
mod upkeep;
mod validate;

pub use claim::Claim;
pub use digest::{Digest, Hasher, ParseDigestError};
pub use error::Error;
pub use inventory::{Listing, Usage};
pub use record::{Entry, Name, Provenance};
pub use stage::Staged;
pub use store::{Limits, Module, Store};
pub use upkeep::Verification;
