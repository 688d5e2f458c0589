//! Child processes that never outlive their test.

use std::{
    fs,
    process::{Child, Command, ExitStatus, Stdio},
};

use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{client, eventually, server::Response};

/// A child process with captured output, which is killed when dropped.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let sink = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(sink()).stderr(sink()).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program())),
            log,
        }
    }

    /// Both stdout and stderr.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Waits for a whole line that holds `part`.
    #[track_caller]
    pub fn await_line(&mut self, part: &str) -> String {
        eventually(part, || {
            let exited = self.child.try_wait().unwrap();
            let log = self.log();
            let line =
                log.split_inclusive('\n').find(|line| line.contains(part) && line.ends_with('\n'));
            assert!(line.is_some() || exited.is_none(), "ended before `{part}`:\n{log}");
            line.map(str::to_owned)
        })
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn terminate(&self) {
        self.signal("TERM");
    }

    pub fn signal(&self, name: &str) {
        signal(self.id(), name);
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process ends", || self.child.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn signal(process: u32, name: &str) {
    run(Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, name, &process.to_string()]));
}

/// A field of `/proc/PID/status` such as `VmRSS`, in bytes. `None` if the process has ended.
pub fn memory(process: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
    Some(kibibytes.trim_matches([':', ' ', '\t']).parse::<u64>().ok()? << 10)
}

pub fn open_files(process: u32) -> usize {
    fs::read_dir(format!("/proc/{process}/fd")).unwrap().count()
}

/// Runs a command that must succeed, and returns its stdout.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output =
        command.output().unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program()));
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A running `larder serve`.
pub struct Sidecar {
    pub process: Process,
    pub address: String,
    pub probe_address: Option<String>,
    pub gate_address: Option<String>,
    pub webhook_address: Option<String>,
}

impl Sidecar {
    /// `serve` is the whole command. It listens on a free port unless its flags say otherwise.
    #[track_caller]
    pub fn start(serve: &mut Command) -> Self {
        let mut process = Process::spawn(
            serve.env("LARDER_LISTEN", "127.0.0.1:0").env("LARDER_LOG_FORMAT", "json"),
        );
        let event: Value =
            serde_json::from_str(&process.await_line(r#""message":"serving""#)).unwrap();
        let field = |name: &str| event[name].as_str().map(str::to_owned);
        Self {
            process,
            address: field("listen").unwrap(),
            probe_address: field("probe_listen"),
            gate_address: field("gate_listen"),
            webhook_address: field("webhook_listen"),
        }
    }

    #[track_caller]
    pub fn get(&self, target: &str) -> Response {
        client::get(&self.address, target)
    }

    #[track_caller]
    pub fn gate(&self) -> &str {
        self.gate_address.as_deref().unwrap()
    }

    /// Calls `/v1/lookup`, and returns the JSON of the result or of the error.
    #[track_caller]
    pub fn lookup(&self, url: &str, parameters: &[(&str, &str)]) -> Value {
        self.get(&format!("/v1/lookup?{}", client::query(&[&[("url", url)], parameters].concat())))
            .json()
    }

    #[track_caller]
    pub fn stop(mut self) {
        self.process.terminate();
        assert!(self.process.wait().success(), "{}", self.process.log());
    }
}
