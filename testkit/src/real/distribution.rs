//! Runs Distribution, the reference OCI registry.

use std::{env, fs, path::PathBuf, process::Command, sync::Arc};

use serde_json::json;
use tempfile::TempDir;

use super::token_service;
use crate::{
    PASSWORD, USER,
    certs::Identity,
    docker_config,
    process::{Process, run},
    server::Server,
};

pub const NEXT_PASSWORD: &str = "second password";

/// [`PASSWORD`] and [`NEXT_PASSWORD`], hashed with bcrypt.
const HASHES: [&str; 2] = [
    "$2b$04$iBMt2.itJ7jJvnlHpuuNv.rrvnK0rublGnZuAsfE9eT//wbzS5MDq",
    "$2b$04$SznVaBUQfRwNdipEUQQCpu2IzZ7sSG25WQxYvqP5XfCdPoyOJMTqG",
];

/// A running `docker-registry` with a folder of its own.
pub struct Distribution {
    pub host: String,
    /// The CA that has issued the certificates, and signs the tokens.
    pub authority: Arc<Identity>,
    process: Process,
    dir: TempDir,
    _tokens: Option<Server>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protection {
    /// Open, over plain HTTP.
    None,
    /// Basic authentication over plain HTTP.
    Password,
    /// Bearer tokens, and TLS from a private authority for registry and token service.
    TokensOverTls,
    /// Basic authentication, and TLS that wants a client certificate from the authority.
    PasswordAndCertificate,
}

impl Distribution {
    pub fn start(protection: Protection) -> Self {
        Self::start_with(protection, None)
    }

    /// A pull-through cache of an open registry.
    pub fn mirror_of(origin: &Self) -> Self {
        Self::start_with(Protection::None, Some(origin))
    }

    fn start_with(protection: Protection, origin: Option<&Self>) -> Self {
        let dir = TempDir::new().unwrap();
        let write = |name: &str, text: String| {
            fs::write(dir.path().join(name), text).unwrap();
            dir.path().join(name)
        };
        let mut config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": dir.path().join("data")}},
        "http": {},
        });
        let authority = Arc::new(Identity::authority());
        if matches!(protection, Protection::Password | Protection::PasswordAndCertificate) {
            let path = write("htpasswd", format!("{USER}:{}\n", HASHES[0]));
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path}});
        }
        if matches!(protection, Protection::TokensOverTls | Protection::PasswordAndCertificate) {
            // The same certificate serves the registry and the clients that push to it.
            let server = authority.for_loopback();
            config["http"]["tls"] = json!({"certificate": write("tls.crt", server.pem()), "key": write("tls.key", server.key.serialize_pem())});
            let ca = write("ca.crt", authority.pem());
            if protection == Protection::PasswordAndCertificate {
                config["http"]["tls"]["clientcas"] = json!([ca]);
            }
        }
        let tokens = (protection == Protection::TokensOverTls)
            .then(|| token_service::start(authority.clone()));
        if let Some(tokens) = &tokens {
            config["auth"] = json!({"token": {"realm": tokens.url("/token"), "service": "test", "issuer": "test", "rootcertbundle": "ca.crt"}});
        }
        if let Some(origin) = origin {
            config["proxy"] = json!({"remoteurl": format!("http://{}", origin.host)});
        }
        write("config.yml", config.to_string());
        let host = format!("127.0.0.1:{}", super::free_port());
        let process = serve(&dir, &host);
        write("config.json", docker_config(&host, PASSWORD));
        Self { host, authority, process, dir, _tokens: tokens }
    }

    /// `config.json` is a docker config with the login, and `ca.crt` the authority.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs a client such as oras, logged in, in a folder with the given files.
    #[track_caller]
    pub fn client(&self, command_line: &str, files: &[(&str, &[u8])]) -> String {
        for (name, contents) in files {
            fs::write(self.file(name), contents).unwrap();
        }
        let mut words = command_line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .current_dir(&self.dir)
            .env("HOME", self.dir.path())
            .env("COSIGN_PASSWORD", "")
            .env("DOCKER_CONFIG", self.dir.path());
        command
            .env("REGISTRY_AUTH_FILE", self.file("config.json"))
            .env("SSL_CERT_FILE", self.file("ca.crt"));
        run(&mut command).trim().to_owned()
    }

    /// From now on, only [`NEXT_PASSWORD`] is accepted.
    pub fn rotate_password(&self) {
        fs::write(self.file("htpasswd"), format!("{USER}:{}\n", HASHES[1])).unwrap();
    }

    /// How many requests from larder its access log shows.
    pub fn requests_from_larder(&self) -> usize {
        self.requests(r#" "" "larder/"#)
    }

    /// How many lines of its access log hold `part`.
    pub fn requests(&self, part: &str) -> usize {
        let log = self.process.log();
        log.lines().filter(|line| line.starts_with("127.0.0.1 - ") && line.contains(part)).count()
    }

    pub fn stop(&mut self) {
        self.process.signal("KILL");
        self.process.wait();
    }

    /// Starts the registry again, with the same address and contents and an empty log.
    pub fn resume(&mut self) {
        self.process = serve(&self.dir, &self.host);
    }
}

/// Starts the registry, and waits until it listens.
fn serve(dir: &TempDir, address: &str) -> Process {
    // The registry would read any inherited `REGISTRY_*` variable as configuration.
    let mut command = Command::new("docker-registry");
    command.current_dir(dir).env_clear().env("PATH", env::var_os("PATH").unwrap());
    command.env("REGISTRY_HTTP_ADDR", address).args(["serve", "config.yml"]);
    let mut process = Process::spawn(&mut command);
    process.await_line("listening on ");
    process
}
