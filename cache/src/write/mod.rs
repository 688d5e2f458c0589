//! Adds things to the store, evicting modules when there is no room.

mod commit;
mod copy;
mod evidence;
mod hold;
mod pin;
mod stage;
mod writer;

pub use stage::Staged;
