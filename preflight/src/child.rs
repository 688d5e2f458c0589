//! The process in which a trial runs, and what it and its parent tell each other.

use std::{
    convert::identity,
    fs,
    io::{self, BufRead, Read, Write},
    path::PathBuf,
    process::{self, ExitCode},
    sync::OnceLock,
    thread,
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};
use wasmtime::Engine;

use crate::{Plugin, Report, Stage, Target, cpu_time, trial};

/// On the child's stdin, which the parent then keeps open: one line with this and the sizes of the
/// plugin's two configurations, and then their bytes.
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
    /// So that the parent knows the stage if the child cannot finish.
    Reached(Stage),
    /// The processor time so far. It is sent often, so the parent can also tell a slow child from
    /// a stopped one.
    Used(Duration),
    /// The time ran out where the work cannot be interrupted, such as in the compiler.
    OutOfTime,
    OutOfMemory,
    Panicked,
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
    static ENGINE: OnceLock<Engine> = OnceLock::new();
    let order = read_order()?;

    // Should memory run out after all, the kernel is to pick this process.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    // The sidecar's answers come first.
    let _ = rustix::process::nice(10);
    thread::Builder::new().stack_size(SMALL_STACK).spawn(|| {
        // The parent has gone or lost interest.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1)
    })?;
    let timeout = order.timeout;
    thread::Builder::new().stack_size(SMALL_STACK).spawn(move || keep_time(timeout, &ENGINE))?;
    let worker = thread::Builder::new().stack_size(trial::THREAD_STACK).spawn(move || {
        // Unlike a limit on the address space, this one ignores wasmtime's guard regions.
        lower(Resource::Data, order.memory)?;
        lower(Resource::Core, 0)?;
        let module = trial::compile(fs::read(&order.module)?, &order);
        if let Ok(module) = &module {
            ENGINE.get_or_init(|| module.engine().clone());
        }
        // From here on, no file or socket can be opened.
        lower(Resource::Nofile, 0)?;
        let progress = |stage| drop(send(&Message::Reached(stage)));
        let finding = module.map(|module| trial::run(&module, &order, &progress));
        send(&Message::Done(finding.unwrap_or_else(identity)))
    })?;
    match worker.join() {
        Ok(Err(error)) if error.kind() == io::ErrorKind::OutOfMemory => send(&Message::OutOfMemory),
        Ok(result) => result,
        Err(_) => send(&Message::Panicked),
    }
}

fn read_order() -> io::Result<Order> {
    let (mut stdin, mut line) = (io::stdin().lock(), String::new());
    stdin.read_line(&mut line)?;
    let (mut order, sizes): (Order, [usize; 2]) = serde_json::from_str(&line)?;
    let Plugin { configuration, vm_configuration, .. } = &mut order.plugin;
    for (bytes, size) in [configuration, vm_configuration].into_iter().zip(sizes) {
        bytes.resize(size, 0);
        stdin.read_exact(bytes)?;
    }
    Ok(order)
}

/// Ends the trial once the process has used `timeout` of processor time.
fn keep_time(timeout: Duration, engine: &OnceLock<Engine>) -> io::Result<()> {
    loop {
        let used = cpu_time::of_process();
        match used.checked_sub(timeout) {
            None => {}
            // A plugin that is interrupted leaves a backtrace.
            Some(excess) if excess < GRACE => {
                engine.get().into_iter().for_each(Engine::increment_epoch)
            }
            Some(_) => return send(&Message::OutOfTime),
        }
        send(&Message::Used(used))?;
        // One thread does the work, so the time runs out no sooner than on the wall clock.
        thread::sleep(timeout.saturating_sub(used).clamp(MIN_SLEEP, MAX_SLEEP));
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
const SMALL_STACK: usize = 128 << 10;
const GRACE: Duration = Duration::from_millis(500);
const MIN_SLEEP: Duration = Duration::from_millis(20);
const MAX_SLEEP: Duration = Duration::from_millis(100);
