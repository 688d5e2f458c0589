//! The child's side of a trial: reads the request, limits its own process, and reports to the
//! parent.

use std::{
    fs,
    io::{self, BufRead, Read, Write},
    process::{self, ExitCode},
    sync::OnceLock,
    thread,
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use wasmtime::Engine;

use crate::{
    trial::{self, TrialRequest, TrialResult, cpu_time},
    types::{Plugin, Stage},
};

/// What the child tells its parent, as one line of JSON on stdout.
#[derive(Serialize, Deserialize)]
pub(super) enum ChildMessage {
    /// The trial has entered this stage. The parent reports it if the child cannot finish.
    Reached(Stage),
    /// The processor time used so far. It is sent often, so that the parent can also tell a slow
    /// child from a stopped one.
    Used(Duration),
    /// The time ran out where the work cannot be interrupted, such as in the compiler.
    OutOfTime,
    OutOfMemory,
    Panicked,
    Done(TrialResult),
}

/// If a [`Runner`](super::Runner) started this process, runs its trial and returns the exit status.
/// Call this first in `main`.
pub fn serve_if_child() -> Option<ExitCode> {
    std::env::var_os(CHILD_ENV_VAR)?;
    Some(if serve().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn serve() -> io::Result<()> {
    static ENGINE: OnceLock<Engine> = OnceLock::new();
    let request = read_request()?;

    // If the container runs out of memory, the kernel should kill this process and not the parent.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    // The parent's work has priority over a trial.
    let _ = rustix::process::nice(10);
    thread::Builder::new().stack_size(SMALL_STACK).spawn(|| {
        // The parent keeps stdin open until it exits or cancels the trial.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1)
    })?;
    let timeout = request.timeout;
    thread::Builder::new()
        .stack_size(SMALL_STACK)
        .spawn(move || enforce_timeout(timeout, &ENGINE))?;
    let worker = thread::Builder::new().stack_size(trial::THREAD_STACK).spawn(move || {
        // Unlike a limit on the address space, this one ignores wasmtime's guard regions.
        lower_limit(Resource::Data, request.memory)?;
        lower_limit(Resource::Core, 0)?;
        let module = trial::compile(fs::read(&request.module)?, &request);
        if let Ok(module) = &module {
            ENGINE.get_or_init(|| module.engine().clone());
        }
        // From here on, no file or socket can be opened.
        lower_limit(Resource::Nofile, 0)?;
        let progress = |stage| drop(send(&ChildMessage::Reached(stage)));
        let result = module.map(|module| trial::run(&module, &request, &progress));
        send(&ChildMessage::Done(result.unwrap_or_else(|result| *result)))
    })?;
    match worker.join() {
        Ok(Err(error)) if error.kind() == io::ErrorKind::OutOfMemory => {
            send(&ChildMessage::OutOfMemory)
        }
        Ok(result) => result,
        Err(_) => send(&ChildMessage::Panicked),
    }
}

/// Reads stdin: one line of JSON with the request and the sizes of the plugin's two configurations,
/// and then the bytes of those.
fn read_request() -> io::Result<TrialRequest> {
    let (mut stdin, mut line) = (io::stdin().lock(), String::new());
    stdin.read_line(&mut line)?;
    let (mut request, sizes): (TrialRequest, [usize; 2]) = serde_json::from_str(&line)?;
    let Plugin { configuration, vm_configuration, .. } = &mut request.plugin;
    for (bytes, size) in [configuration, vm_configuration].into_iter().zip(sizes) {
        bytes.resize(size, 0);
        stdin.read_exact(bytes)?;
    }
    Ok(request)
}

/// Ends the trial once the process has used `timeout` of processor time.
fn enforce_timeout(timeout: Duration, engine: &OnceLock<Engine>) -> io::Result<()> {
    loop {
        let used = cpu_time::of_process();
        match used.checked_sub(timeout) {
            None => {}
            // Interrupt the plugin first, which yields a backtrace.
            Some(excess) if excess < INTERRUPT_GRACE => {
                engine.get().into_iter().for_each(Engine::increment_epoch)
            }
            Some(_) => return send(&ChildMessage::OutOfTime),
        }
        send(&ChildMessage::Used(used))?;
        // Only one thread does the work, so processor time passes no faster than wall-clock time.
        thread::sleep(timeout.saturating_sub(used).clamp(MIN_SLEEP, MAX_SLEEP));
    }
}

fn lower_limit(resource: Resource, limit: u64) -> io::Result<()> {
    let limit = Some(getrlimit(resource).maximum.map_or(limit, |maximum| maximum.min(limit)));
    Ok(setrlimit(resource, Rlimit { current: limit, maximum: limit })?)
}

fn send(message: &ChildMessage) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(message)?)
}

pub(super) const CHILD_ENV_VAR: &str = "LARDER_PREFLIGHT_CHILD";
/// A stack counts towards the limit on memory, used or not.
const SMALL_STACK: usize = 128 << 10;
/// How much processor time an interrupted plugin gets to produce its own result.
const INTERRUPT_GRACE: Duration = Duration::from_millis(500);
const MIN_SLEEP: Duration = Duration::from_millis(20);
const MAX_SLEEP: Duration = Duration::from_millis(100);
