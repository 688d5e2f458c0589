//! Runs each trial in a child process with limits, so that a plugin cannot harm the caller.

mod child;
mod container_memory;
mod module_digests;
mod parent;
mod queue;
mod result_file;
mod runner;

pub use self::{
    child::serve_if_child,
    runner::{Limits, Runner},
};
