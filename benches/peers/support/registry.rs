//! A real registry, and commands for larder, oras and crane that are configured alike to use it.

use std::{
    fs,
    process::{Command, Stdio},
};

use larder_testkit::{
    archive::{gzip, tar},
    process::Sidecar,
    real::{Distribution, Protection},
    sha256,
};
use tempfile::TempDir;

use crate::{larder, size};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Packaging {
    Raw,
    Image,
}

impl Packaging {
    pub(crate) fn describe(self, module: &[u8]) -> String {
        format!("{}, {}", size(module), if self == Self::Raw { "raw layer" } else { "image" })
    }
}

pub(crate) struct BenchRegistry {
    pub(crate) server: Distribution,
    pub(crate) plain_http: bool,
}

impl BenchRegistry {
    pub(crate) fn new(protection: Protection) -> Self {
        let (registry, plain_http) =
            (Distribution::start(protection), protection == Protection::None);
        let entry = if plain_http { "plainHttp: true" } else { "caFile: ca.crt" };
        let config = format!("registries: {{'{}': {{{entry}}}}}", registry.host);
        fs::write(registry.file("larder.yaml"), config).unwrap();
        Self { server: registry, plain_http }
    }

    pub(crate) fn push(&self, packaging: Packaging, module: &[u8]) -> String {
        let (media_type, contents) = match packaging {
            Packaging::Raw => ("application/wasm", module.to_vec()),
            Packaging::Image => (
                "application/vnd.oci.image.layer.v1.tar+gzip",
                gzip(&tar(&[("plugin.wasm", module)])),
            ),
        };
        let url = format!("{}/bench:{}", self.server.host, &sha256(&contents)[..8]);
        let command = match packaging {
            Packaging::Image if self.plain_http => format!("crane append -f input -t {url}"),
            _ => format!("oras push --plain-http={} {url} input:{media_type}", self.plain_http),
        };
        self.server.client(&command, &[("input", &contents)]);
        url
    }

    pub(crate) fn larder(&self, dir: &TempDir) -> Command {
        let mut command = self.logged_in(larder(), dir);
        command.env("LARDER_CONFIG", self.server.file("larder.yaml"));
        command.env("LARDER_CACHE_DIR", "cache");
        command
    }

    pub(crate) fn serve(&self, dir: &TempDir, flags: &[&str]) -> Sidecar {
        Sidecar::start(self.larder(dir).arg("serve").args(flags))
    }

    /// A command for oras or crane. Like larder, it trusts the system's roots and the registry's
    /// CA.
    pub(crate) fn other_tool(&self, program: &str, dir: &TempDir) -> Command {
        let mut command = self.logged_in(Command::new(program), dir);
        command.env("SSL_CERT_FILE", self.server.file("ca.crt"));
        command
    }

    fn logged_in(&self, mut command: Command, dir: &TempDir) -> Command {
        command.current_dir(dir).env("DOCKER_CONFIG", self.server.file("")).stdout(Stdio::null());
        command
    }
}
