//! Runs a command on the async runtime, which has one thread and a pool for work that blocks.

use std::{process::ExitCode, sync::mpsc, thread, time::Duration};

use tokio::{
    runtime::{Builder, Runtime},
    signal::unix::{SignalKind, signal},
};

/// Runs `work` until it ends, or until SIGINT or SIGTERM. Catching these lets destructors remove
/// temporary files. Also, the first process of a container gets no signal that it does not catch.
pub(super) fn unless_interrupted(
    work: impl Future<Output = anyhow::Result<ExitCode>>,
) -> anyhow::Result<ExitCode> {
    block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        tokio::select! {
            done = work => done,
            _ = interrupt.recv() => Ok(ExitCode::from(130)),
            _ = terminate.recv() => Ok(ExitCode::from(143)),
        }
    })
}

pub(super) fn block_on(
    work: impl Future<Output = anyhow::Result<ExitCode>>,
) -> anyhow::Result<ExitCode> {
    block_on_with(MAX_BLOCKING_THREADS, work)
}

/// For the controller, in which each namespace may keep three more threads with stalled downloads.
/// Threads start only when they are needed.
pub(super) fn block_on_for_tenants(
    work: impl Future<Output = anyhow::Result<ExitCode>>,
) -> anyhow::Result<ExitCode> {
    block_on_with(8 * MAX_BLOCKING_THREADS, work)
}

fn block_on_with(
    blocking_threads: usize,
    work: impl Future<Output = anyhow::Result<ExitCode>>,
) -> anyhow::Result<ExitCode> {
    const SIGXFSZ: i32 = 25;
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(blocking_threads)
        .build()?;
    let result = runtime.block_on(async {
        // With SIGXFSZ caught, passing a file size limit fails the write and does not kill the
        // process.
        let _caught = signal(SignalKind::from_raw(SIGXFSZ))?;
        work.await
    });
    shut_down(runtime, CLEANUP_TIMEOUT);
    result
}

/// Drops the async tasks, and then waits up to `timeout` for blocking work. On a runtime without
/// worker threads, `Runtime::shutdown_timeout` would wait first, and so wait in vain for blocking
/// work that reads from a task.
fn shut_down(runtime: Runtime, timeout: Duration) {
    let (sender, dropped) = mpsc::channel::<()>();
    let _ = thread::Builder::new().spawn(move || drop((runtime, sender)));
    let _ = dropped.recv_timeout(timeout);
}

/// A cache hit needs a blocking thread, so stalled pulls must never take them all. The fetcher runs
/// at most 16 downloads, each of which keeps a thread to unpack and then to wait for the cache's
/// lock, and 4 copies from seed directories. That leaves 44 for hits and other short work. Many more
/// would compete with the async thread for the processor when all plugins start at once.
const MAX_BLOCKING_THREADS: usize = 64;

/// At exit, abandoned pulls get this long to remove their files. A hung name lookup delays the exit
/// no longer.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a runtime on which blocking work has begun, and waits for `input` to close.
    fn runtime_reading(input: mpsc::Receiver<()>) -> (Runtime, mpsc::Receiver<&'static str>) {
        let runtime = Builder::new_current_thread().build().unwrap();
        let (step, steps) = mpsc::channel();
        runtime.spawn_blocking(move || {
            step.send("began").unwrap();
            let _ = input.recv();
            thread::sleep(Duration::from_millis(20));
            let _ = step.send("cleaned up");
        });
        assert_eq!(steps.recv(), Ok("began"));
        (runtime, steps)
    }

    #[test]
    fn blocking_work_that_a_task_feeds_cleans_up_before_the_end() {
        let (feed, input) = mpsc::channel();
        let (runtime, steps) = runtime_reading(input);
        runtime.spawn(async move {
            let _feed = feed;
            std::future::pending::<()>().await;
        });
        shut_down(runtime, Duration::from_secs(60));
        assert_eq!(steps.try_recv(), Ok("cleaned up"));
    }

    #[test]
    fn blocking_work_that_hangs_is_left_behind() {
        let (_feed, input) = mpsc::channel();
        let (runtime, steps) = runtime_reading(input);
        shut_down(runtime, Duration::from_millis(10));
        assert_eq!(steps.try_recv(), Err(mpsc::TryRecvError::Empty));
    }
}
