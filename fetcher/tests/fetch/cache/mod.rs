//! What is served from the cache, and what may enter it.

mod admission;
mod cache_full;
mod export_import;
mod pull_policies;
mod seeds;
