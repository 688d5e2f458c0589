//! Restarts, a cache that is full or locked, and directories that are deleted.

use std::{
    os::unix::fs::{MetadataExt, PermissionsExt},
    time::{Duration, SystemTime},
};

use larder_testkit::{files, items, server::Delivery, wasm::padded};

use super::*;

#[test]
fn a_restart_with_unchanged_plugins_writes_nothing() {
    let (home, registry) = Home::with_registry(Auth::None);
    let plugins: Vec<_> = (0..8)
        .map(|number| {
            let url = registry.push(&format!("p{number}:v1"), &plugin(&number.to_string()));
            format!("name: p{number}, url: '{url}', failStrategy: FAIL_OPEN")
        })
        .collect();
    declare(&home, &plugins, "");
    let serve_until_ready = || {
        let sidecar = home.serve(CONFIG);
        for number in 0..plugins.len() {
            await_status(&sidecar, &format!("p{number}"), |it| {
                it["state"] == "ready" && it["lastCheck"].is_string()
            });
        }
        assert!(!sidecar.process.log().contains("has a problem"), "{}", sidecar.process.log());
        sidecar.stop();
    };
    serve_until_ready();

    let written = || -> Vec<(PathBuf, u64, SystemTime)> {
        let all = [home.cache(), home.path("envoy")].into_iter().flat_map(|dir| files(&dir));
        let stat = |path: PathBuf| (path.metadata().unwrap(), path);
        let all = all.filter(|path| !path.ends_with("lock")).map(stat);
        all.map(|(found, path)| (path, found.ino(), found.modified().unwrap())).collect()
    };
    let before = written();
    serve_until_ready();
    let changed: Vec<_> = written().into_iter().filter(|file| !before.contains(file)).collect();
    assert_eq!(changed, []);
}

#[test]
fn a_cache_with_room_for_two_versions_upgrades_again_and_again() {
    let (home, registry) = Home::with_registry(Auth::None);
    let release = |number: usize| padded(&number.to_string(), 100_000);
    declare(&home, &[auth(&registry.push("auth:v1", &release(0)), "")], "maxCacheSize: 250000");
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&release(0)));
    for number in 1..=4 {
        registry.push("auth:v1", &release(number));
        assert_eq!(post(&sidecar, "refresh")["sha256"], sha256(release(number)));
    }
    // No release was downloaded twice, and the previous one is still there.
    assert_eq!(post(&sidecar, "rollback")["sha256"], sha256(release(3)));
    assert_eq!(registry.count("/blobs/"), 5);

    // The running version is never evicted, and a release that cannot fit is downloaded only once.
    registry.push("auth:v1", &padded("large", 200_000));
    for _ in 0..3 {
        assert_eq!(post(&sidecar, "refresh")["code"], "cache_full");
    }
    assert_eq!((registry.count("/blobs/"), published(&home)), (6, release(3)));
}

#[test]
fn rollback_denial_and_start_work_while_the_cache_is_locked() {
    let (home, registry) = Home::with_registry(Auth::None);
    let plugins = [auth(&registry.push("auth:v1", &plugin("one")), "")];
    declare(&home, &plugins, "");
    let sidecar = home.serve(CONFIG);
    for label in ["one", "two", "three"] {
        registry.push("auth:v1", &plugin(label));
        assert_eq!(post(&sidecar, "refresh")["sha256"], sha256(plugin(label)));
    }
    let lock = fs::File::open(home.cache().join("v1/lock")).unwrap();
    lock.lock().unwrap();

    assert_eq!(post(&sidecar, "rollback")["sha256"], sha256(plugin("two")));
    declare(&home, &plugins, &format!("denyDigests: ['{}']", sha256(plugin("two"))));
    await_state(&sidecar, "auth", "degraded", Some(&plugin("one")));
    drop(sidecar);
    fs::remove_dir_all(home.path("envoy")).unwrap();
    let sidecar = home.serve(CONFIG);
    assert_eq!((published(&home), sidecar.get("/readyz").status), (plugin("one"), 200));
}

#[test]
fn a_forced_refresh_abandons_a_stalled_download() {
    let (home, registry) = Home::with_registry(Auth::None);
    registry.tamper("/blobs/", |_, _, reply| {
        reply.delivered(Delivery::Paced(1, Duration::from_secs(2)))
    });
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "")], "silenceTimeout: 1h");
    let sidecar = home.serve(CONFIG);
    registry.await_request("/blobs/");
    registry.stop_tampering();
    assert_eq!(post(&sidecar, "refresh?force=true")["state"], "ready");
}

#[test]
fn deleted_directories_are_restored_with_their_files_and_permissions() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:v1", &plugin("one"));
    let plugins = [auth(&url, ""), format!("name: removed, url: '{url}'")];
    let more = "envoy: {dir: envoy, xdsListen: 'unix:envoy/xds.sock'}\nstateDir: state";
    declare(&home, &plugins, more);
    for dir in ["envoy", "state"] {
        fs::create_dir(home.path(dir)).unwrap();
        fs::set_permissions(home.path(dir), fs::Permissions::from_mode(0o2750)).unwrap();
    }
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "removed", "ready", Some(&plugin("one")));
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    declare(&home, &plugins[..1], more);
    eventually("the removal", || {
        items(&sidecar.get("/v1/status").json()["removed"]).first().map(drop)
    });

    let paths =
        ["envoy", "envoy/auth.json", "envoy/removed.json", "envoy/xds.sock", "state", "state/v1"];
    let paths =
        [&paths[..], &["state/v1/lock", "state/v1/owner", "state/v1/plugins/auth.json"]].concat();
    let all = || -> Vec<_> {
        let describe = |path: PathBuf| Some((path.metadata().ok()?.mode(), fs::read(path).ok()));
        paths.iter().map(|path| describe(home.path(path))).collect()
    };
    let before = all();
    assert!(before.iter().all(Option::is_some));
    for dir in ["envoy", "state"] {
        fs::rename(home.path(dir), home.path(&format!("old-{dir}"))).unwrap();
    }
    eventually("all is back", || (all() == before).then_some(()));
    home.run("serve -c larder.yaml --listen 127.0.0.1:0 --xds-listen 127.0.0.1:0")
        .exits(1)
        .stderr_contains(&["another larder"]);
    std::os::unix::net::UnixStream::connect(home.path("envoy/xds.sock")).unwrap();
}
