//! Fetches that run at the same time.

mod queues;
mod shared_downloads;
