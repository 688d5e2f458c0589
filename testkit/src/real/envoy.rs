use std::{fs, path::Path, process::Command};

use tempfile::TempDir;

use crate::{client, process::Process, server::Response};

pub struct Envoy {
    _process: Process,
    dir: TempDir,
}

impl Envoy {
    /// Moves the configuration's listener on port 10000 to a socket of its own.
    #[track_caller]
    pub fn start(config: &str) -> Self {
        const LISTENER: &str = "socket_address: {address: 127.0.0.1, port_value: 10000}";
        assert!(config.contains(LISTENER));
        let dir = TempDir::new().unwrap();
        let pipe = format!("pipe: {{path: {}/envoy.sock}}", dir.path().display());
        let path = dir.path().join("envoy.yaml");
        fs::write(&path, config.replace(LISTENER, &pipe)).unwrap();
        let mut process = spawn(&path);
        process.await_line("starting workers");
        Self { _process: process, dir }
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Response {
        let address = format!("unix:{}/envoy.sock", self.dir.path().display());
        crate::eventually("Envoy listens", || client::send(&address, "GET", target, &[]).ok())
    }
}

#[track_caller]
pub(super) fn spawn(config: &Path) -> Process {
    Process::spawn(
        Command::new("envoy")
            .args(["--disable-hot-restart", "--concurrency", "1", "-c"])
            .arg(config),
    )
}
