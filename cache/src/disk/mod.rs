//! The files of a cache directory: where each one is, and what it contains.

pub(crate) mod digest_dir;
pub(crate) mod file_stat;
pub(crate) mod lease;
pub(crate) mod lock_file;
pub(crate) mod paths;
pub(crate) mod record;
pub(crate) mod temp;
pub(crate) mod uptime;
