use std::{env, fs, path::PathBuf, process::Command};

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

/// [`PASSWORD`], hashed with bcrypt.
const PASSWORD_HASH: &str = "$2b$04$iBMt2.itJ7jJvnlHpuuNv.rrvnK0rublGnZuAsfE9eT//wbzS5MDq";

/// The reference registry.
pub struct Distribution {
    pub host: String,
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
}

impl Distribution {
    pub fn start(protection: Protection) -> Self {
        let dir = TempDir::new().unwrap();
        let write = |name: &str, text: String| {
            fs::write(dir.path().join(name), text).unwrap();
            dir.path().join(name)
        };
        let mut config = json!({
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": dir.path().join("data")}},
        "http": {"addr": "127.0.0.1:0"},
        });
        if protection == Protection::Password {
            let path = write("htpasswd", format!("{USER}:{PASSWORD_HASH}\n"));
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path}});
        }
        let tokens = (protection == Protection::TokensOverTls).then(|| {
            let authority = Identity::authority();
            let server = authority.for_loopback();
            let ca = write("ca.crt", authority.pem());
            let tokens = token_service::start(authority);
            config["http"]["tls"] =
                json!({"certificate": write("tls.crt", server.pem()), "key": write("tls.key", server.key.serialize_pem())});
            config["auth"] =
                json!({"token": {"realm": tokens.url("/token"), "service": "test", "issuer": "test", "rootcertbundle": ca}});
            tokens
        });
        // It would read any `REGISTRY_*` variable as configuration.
        let mut command = Command::new("docker-registry");
        command.env_clear().env("PATH", env::var_os("PATH").unwrap());
        let mut process =
            Process::spawn(command.arg("serve").arg(write("config.yml", config.to_string())));
        let line = process.await_line("listening on ");
        let host = line
            .split("listening on ")
            .nth(1)
            .unwrap()
            .split(['"', ','])
            .next()
            .unwrap()
            .to_owned();
        write("config.json", docker_config(&host, PASSWORD));
        Self { host, process, dir, _tokens: tokens }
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
            .env("DOCKER_CONFIG", self.dir.path());
        command
            .env("REGISTRY_AUTH_FILE", self.file("config.json"))
            .env("SSL_CERT_FILE", self.file("ca.crt"));
        run(&mut command).trim().to_owned()
    }

    /// How many requests from larder its access log shows.
    pub fn requests_from_larder(&self) -> usize {
        self.process.log().lines().filter(|line| line.contains(r#" "" "larder/"#)).count()
    }
}
