//! Logging in to registries and web servers.

mod providers;
mod registry_auth;
mod secrets;
