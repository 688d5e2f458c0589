//! The process in which a trial runs, and what it and its parent tell each other.

use std::{
    convert::identity,
    fs,
    io::{self, BufRead, Write},
    path::PathBuf,
    process::{self, ExitCode},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::{Plugin, Report, Stage, Target, trial};

/// One line on the child's stdin, which the parent then keeps open.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) module: PathBuf,
    pub(crate) target: Target,
    pub(crate) plugin: Plugin,
    pub(crate) memory: u64,
    pub(crate) timeout: Duration,
}

/// One line on the child's stdout.
#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// So that the parent knows the stage if it has to kill the child.
    Reached(Stage),
    Done(Finding),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Finding {
    pub(crate) report: Report,
    /// It ran out of time or memory, which may not happen on a quieter day.
    pub(crate) limited: bool,
}

/// If a [`Runner`](crate::Runner) started this process, runs its trial and gives the status to
/// exit with. Call it first in `main`.
pub fn serve_if_child() -> Option<ExitCode> {
    std::env::var_os(MARK)?;
    Some(if serve().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn serve() -> io::Result<()> {
    let started = Instant::now();
    let mut line = String::new();
    io::stdin().lock().read_line(&mut line)?;
    let order: Order = serde_json::from_str(&line)?;

    // Should memory run out after all, the kernel is to pick this process.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    // The sidecar's answers come first.
    let _ = rustix::process::nice(10);
    thread::Builder::new().stack_size(SMALL_STACK).spawn(|| {
        // The parent has gone or lost interest.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1)
    })?;
    let worker = thread::Builder::new().stack_size(trial::THREAD_STACK).spawn(move || {
        // Unlike a limit on the address space, this one ignores wasmtime's guard regions.
        lower(Resource::Data, order.memory)?;
        lower(Resource::Core, 0)?;
        let module = trial::compile(fs::read(&order.module)?, &order, started + order.timeout);
        // From here on, no file or socket can be opened.
        lower(Resource::Nofile, 0)?;
        let progress = |stage| drop(send(&Message::Reached(stage)));
        let finding = module.map(|module| trial::run(&module, &order, &progress));
        send(&Message::Done(finding.unwrap_or_else(identity)))
    })?;
    match worker.join() {
        // The parent takes an abort to mean this.
        Ok(Err(error)) if error.kind() == io::ErrorKind::OutOfMemory => process::abort(),
        Ok(result) => result,
        Err(_) => Err(io::ErrorKind::Other.into()),
    }
}

fn lower(resource: Resource, limit: u64) -> io::Result<()> {
    let limit = Some(getrlimit(resource).maximum.map_or(limit, |maximum| maximum.min(limit)));
    Ok(setrlimit(resource, Rlimit { current: limit, maximum: limit })?)
}

fn send(message: &Message) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(message)?)
}

pub(crate) const MARK: &str = "LARDER_PREFLIGHT_CHILD";
/// A stack counts towards the limit on memory, used or not.
pub(crate) const SMALL_STACK: usize = 128 << 10;
