//! A shell script stands in for the child. `tests/larder/check.rs` signals the real one.

use std::{fs, os::unix::fs::PermissionsExt};

use super::*;

/// Also says whether a verdict was stored.
async fn trial_in(script: &str) -> (Report, bool) {
    let dir = tempfile::tempdir().unwrap();
    let (program, store) = (dir.path().join("child"), dir.path().join("trials"));
    fs::write(&program, format!("#!/bin/sh\nulimit -c 0\nread order\n{script}")).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let runner = Runner::new(&program, Target::default(), Limits::default()).storing_in(&store);
    (runner.trial(&program, &Plugin::default()).await, store.exists())
}

/// One test, since a script cannot be run while another thread's fork has it open for writing.
#[tokio::test]
async fn only_what_the_child_itself_reports_is_a_verdict() {
    for (script, could_not_run, words) in [
        (r#"echo '"Alive"'; echo '"OutOfTime"'"#, false, "trialLimits.timeout"),
        (r#"echo '"Panicked"'"#, false, "runtime crashed"),
        ("echo memory allocation failed >&2; kill -ABRT $$", false, "trialLimits.memory"),
        ("kill -ABRT $$", true, "SIGABRT"),
        ("kill -KILL $$", true, "SIGKILL"),
        ("exit 1", true, "ended early"),
    ] {
        let (report, is_stored) = trial_in(script).await;
        assert!(report.reason.contains(words), "{script}: {report}");
        assert_eq!((report.could_not_run, is_stored), (could_not_run, !could_not_run), "{script}");
    }

    tokio::time::pause();
    let (report, is_stored) = trial_in("kill -STOP $$").await;
    assert!(
        report.could_not_run && !is_stored && report.reason.contains("did not run"),
        "{report}"
    );
}
