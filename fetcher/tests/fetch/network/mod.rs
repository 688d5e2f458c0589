//! Requests to sources, and what happens when they fail.

mod failures;
mod head_requests;
mod http_and_file;
mod mirrors;
mod outages;
mod slow_sources;
mod tls_and_redirects;
