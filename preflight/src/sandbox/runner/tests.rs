//! Tests the runner with a shell script as the child. `tests/larder/check.rs` tests the real child.

use std::{fs, os::unix::fs::PermissionsExt};

use super::*;

/// Runs a trial with `script` as the child. Also returns whether a result was stored.
async fn trial_with_script(script: &str) -> (Report, bool) {
    let dir = tempfile::tempdir().unwrap();
    let (program, store) = (dir.path().join("child"), dir.path().join("trials"));
    fs::write(&program, format!("#!/bin/sh\nulimit -c 0\nread request\n{script}")).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let runner = Runner::new(&program, Target::default(), Limits::default()).storing_in(&store);
    (runner.trial(&program, &Plugin::default()).await, store.exists())
}

/// These cases share one test, because a script cannot be run while another thread's fork has it
/// open for writing.
#[tokio::test]
async fn a_result_is_stored_only_if_the_child_itself_reported_it() {
    for (script, could_not_run, words) in [
        (
            r#"echo '{"Used":{"secs":0,"nanos":1}}'; echo '"OutOfTime"'"#,
            false,
            "trialLimits.timeout",
        ),
        (r#"echo '"Panicked"'"#, false, "runtime crashed"),
        ("echo memory allocation failed >&2; kill -ABRT $$", false, "trialLimits.memory"),
        ("kill -ABRT $$", true, "SIGABRT"),
        ("kill -KILL $$", true, "SIGKILL"),
        ("exit 1", true, "ended early"),
    ] {
        let (report, is_stored) = trial_with_script(script).await;
        assert!(report.reason.contains(words), "{script}: {report}");
        assert_eq!((report.could_not_run, is_stored), (could_not_run, !could_not_run), "{script}");
    }

    a_slow_trial_is_preempted_and_starts_again().await;

    tokio::time::pause();
    let (report, is_stored) = trial_with_script("kill -STOP $$").await;
    assert!(
        report.could_not_run && !is_stored && report.reason.contains("did not run"),
        "{report}"
    );
}

/// The slow child runs for ever at first, and ends once the quick one has run.
async fn a_slow_trial_is_preempted_and_starts_again() {
    const SCRIPT: &str = r#"#!/bin/sh
        read request
        case "$request" in *quick*) : > "$0.done";; esac
        if [ -e "$0.done" ]; then echo '"Panicked"'; exit; fi
        echo '{"Reached":"start"}'
        while echo '{"Used":{"secs":9,"nanos":0}}'; do :; done"#;
    let dir = tempfile::tempdir().unwrap();
    let program = dir.path().join("child");
    fs::write(&program, SCRIPT).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let runner = Runner::new(&program, Target::default(), Limits::default());
    let queue = runner.queue.get_or_init(async || Queue::new(1)).await;
    let permit = queue.join(Duration::ZERO).await.unwrap();

    let flags: [Arc<AtomicBool>; 2] = Default::default();
    let are_queued = || flags.each_ref().map(|flag| flag.load(Ordering::Relaxed));
    let trial = async |name: &str, flag: &Arc<AtomicBool>| {
        let runner = runner.clone().reporting_queue_to(flag.clone());
        runner.trial(Path::new(name), &Plugin::default()).await
    };
    let release = async {
        assert_eq!(are_queued(), [true; 2]);
        drop(permit);
    };
    let (slow, quick, ()) =
        tokio::join!(trial("slow", &flags[0]), trial("quick", &flags[1]), release);
    assert!([slow, quick].iter().all(|report| report.reason.contains("runtime crashed")));
    assert_eq!(are_queued(), [false; 2]);
}
