//! Removes things from the store: to make room, because they expired or are damaged, or on request.

mod copy;
pub(crate) mod evict;
mod eviction_queue;
mod evidence;
mod records;
mod remove;
pub(crate) mod room;
mod sweep;
mod verify;

pub use verify::Verification;
