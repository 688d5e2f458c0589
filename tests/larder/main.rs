//! Tests of the `larder` binary, run as users run it.

mod air_gap;
mod api;
mod check;
mod commands;
mod configuration;
mod credentials;
mod formats;
mod gate;
mod kubernetes;
mod layers;
mod lifecycle;
mod openapi;
mod plugins;
mod processes;
mod push;
mod real;
mod relay;
mod stalled_pulls;
mod warm_from_files;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
};

use larder_testkit::{
    process::Sidecar,
    registry::{Auth, Registry},
};
use serde_json::Value;
use tempfile::TempDir;

/// An empty home directory in which commands run, with no inherited environment.
struct Home {
    dir: TempDir,
    plain_http: String,
}

impl Home {
    /// `plain_http` lists the registries that are reached without TLS.
    fn new(plain_http: &str) -> Self {
        Self { dir: TempDir::new().unwrap(), plain_http: plain_http.to_owned() }
    }

    fn with_registry(auth: Auth) -> (Self, Registry) {
        let registry = Registry::start(auth);
        (Self::new(&registry.host()), registry)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn cache(&self) -> PathBuf {
        self.path(if cfg!(target_os = "macos") { "Library/Caches/larder" } else { ".cache/larder" })
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    /// Writes atomically, for a file that a running program reads again.
    fn replace(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::rename(self.write("draft", contents), self.path(name)).unwrap();
    }

    /// `arguments` is split at spaces.
    fn larder(&self, arguments: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_larder"));
        command.args(arguments.split_whitespace());
        command
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", self.dir.path());
        command.env("LARDER_PLAIN_HTTP", &self.plain_http).current_dir(&self.dir);
        command
    }

    fn run(&self, arguments: &str) -> CommandOutput {
        self.larder(arguments).output().unwrap().into()
    }

    fn serve(&self, flags: &str) -> Sidecar {
        Sidecar::start(&mut self.larder(&format!("serve {flags}")))
    }
}

/// The exit status and the output of a command.
#[derive(Debug)]
struct CommandOutput {
    status: i32,
    stdout: String,
    stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            status: output.status.code().unwrap(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }
}

impl CommandOutput {
    /// Asserts the exit status.
    #[track_caller]
    fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{self:#?}");
        self
    }

    /// Asserts that stderr contains each of `words`.
    #[track_caller]
    fn stderr_contains(self, words: &[&str]) -> Self {
        assert!(
            words.iter().all(|word| self.stderr.contains(word)),
            "{self:#?} lacks one of {words:?}"
        );
        self
    }

    /// Parses each line of stdout as JSON.
    fn objects(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// One field of each JSON line.
    fn column(&self, field: &str) -> Vec<Value> {
        self.objects().iter().map(|object| object[field].clone()).collect()
    }
}

/// A field of a JSON object, which must be a string.
#[track_caller]
fn text<'a>(object: &'a Value, field: &str) -> &'a str {
    object[field].as_str().unwrap_or_else(|| panic!("no {field} in {object}"))
}

fn has_metric(sidecar: &Sidecar, line: &str) -> bool {
    sidecar.get("/metrics").text().lines().any(|found| found == line)
}

/// The path of a file of this project.
fn project(path: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), path].iter().collect()
}

/// Reads a file of this project.
#[track_caller]
fn read(path: &str) -> String {
    fs::read_to_string(project(path)).unwrap()
}

#[track_caller]
fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap()
}
