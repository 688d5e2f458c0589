//! The files that this crate keeps outside of the cache. Everything here blocks.

mod directory;
pub(crate) mod json_file;
mod migration;
mod state_dir;

pub use self::state_dir::{RunningVersion, StateDirBusy, running_versions};
pub(crate) use self::{directory::Directory, state_dir::StateDir};
