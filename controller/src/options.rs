//! The controller's settings, which are fixed for the life of the process.

use std::path::PathBuf;

use larder_cache::Limits;
use larder_plugins::PreflightOptions;
use larder_preflight::{PluginTests, Runner};

/// What the controller watches, and how it pulls and checks modules.
pub struct Options {
    /// The namespaces whose resources are watched.
    pub namespaces: Namespaces,
    /// The Lease by which replicas choose the one that writes. It is in their own namespace.
    pub lease_name: String,
    /// Each namespace gets a cache below this directory.
    pub dir: PathBuf,
    /// The bounds on each of those caches.
    pub limits: Limits,
    /// How to reach registries. Its logins, client certificates and seeds are never used.
    pub fetcher: larder_fetcher::Options,
    /// `None` turns the interface check and the trial off.
    pub preflight: Option<PreflightOptions>,
    /// Runs the trials under `preflight`.
    pub runner: Option<Runner>,
    /// Whether this process has a gate, without which no resource can follow a tag.
    pub has_gate: bool,
    /// Whether that gate refuses a pull that has no login.
    pub gate_needs_login: bool,
    /// Parses a tests file. It may block.
    pub parse_tests: fn(&str) -> Result<PluginTests, String>,
}

/// Which namespaces are watched.
#[derive(Clone)]
pub enum Namespaces {
    /// That of the pod, or of the kubeconfig's context.
    Own,
    /// These.
    Listed(Vec<String>),
    /// Every namespace.
    All,
}
