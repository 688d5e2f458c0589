//! Tests releases that are held back, the history and rollbacks, through the command line.

use larder_testkit::{files, server::Response};

use super::*;

const LISTEN: &str = "listen: unix:api.sock\n";

fn serve(home: &Home) -> Sidecar {
    home.serve(&format!("-c larder.yaml --listen unix:{}", home.path("api.sock").display()))
}

fn larder(home: &Home, command: &str) -> CommandOutput {
    home.run(&format!("{command} -c larder.yaml"))
}

#[test]
fn an_inconclusive_release_is_held_until_it_is_promoted() {
    let (home, registry) = Home::with_registry(Auth::None);
    let first = format!("name: first, url: '{}'", registry.push("first:v1", &inconclusive()));
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), ""), first], LISTEN);
    let sidecar = serve(&home);
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    await_state(&sidecar, "first", "ready", Some(&inconclusive()));
    assert!(
        larder(&home, "status")
            .stdout
            .contains("trial: inconclusive at request: proxy_on_request_headers trapped")
    );
    larder(&home, "promote auth").exits(1).stderr_contains(&["no release is held back"]);

    registry.push("auth:v1", &inconclusive());
    let status = larder(&home, "refresh auth --json").exits(1).objects().remove(0);
    assert_eq!((text(&status, "state"), text(&status, "code")), ("degraded", "held_back"));
    assert!(text(&status, "error").contains(":path") && published(&home) == plugin("one"));

    // Only a forced refresh runs the trials again.
    let written = || -> Vec<_> {
        let trials = files(&home.cache().join("state/v1/trials")).into_iter();
        trials.map(|path| fs::metadata(path).unwrap().modified().unwrap()).collect()
    };
    let before = written();
    larder(&home, "refresh auth").exits(1);
    assert_eq!(written(), before);
    larder(&home, "refresh --force auth").exits(1);
    assert_eq!(written().iter().zip(&before).filter(|(now, before)| now > before).count(), 2);

    assert_eq!(larder(&home, "promote auth --json").exits(0).column("verdict"), ["inconclusive"]);
    assert_eq!(published(&home), inconclusive());
    drop(sidecar);
    let _sidecar = serve(&home);
    larder(&home, "refresh auth").exits(0);

    registry.push("auth:v1", &complete("(; proxy_abi_version ;)"));
    larder(&home, "refresh auth").exits(1);
    larder(&home, "promote auth").exits(1).stderr_contains(&["does not fit"]);
}

#[test]
fn the_history_lists_what_ran_and_what_was_refused_and_any_saved_version_can_return() {
    let (home, registry) = Home::with_registry(Auth::None);
    let release = |tag: &str, module: &[u8], more: &str| {
        let url = registry.push(&format!("auth:{tag}"), module);
        declare(&home, &[auth(&url, &format!("keepVersions: 3, {more}"))], LISTEN);
        url
    };
    release("v1", &plugin("v1"), "");
    let sidecar = serve(&home);
    let incompatible = complete("(; proxy_abi_version ;)");
    for (tag, module, more) in [
        ("v1", plugin("v1"), ""),
        ("v2", plugin("v2"), ""),
        ("bad", broken(), ""),
        ("unfit", incompatible.clone(), ""),
        ("v3", plugin("v3"), ""),
        ("v3.1", plugin("v3"), "pluginConfig: hunter2"),
    ] {
        let url = release(tag, &module, more);
        await_status(&sidecar, "auth", |it| it["url"] == url && it["state"] != "pending");
        larder(&home, "refresh auth");
    }
    let history = larder(&home, "history auth --json").exits(0);
    assert_eq!(history.column("tag"), ["v3.1", "v3", "v2", "unfit", "bad"]);
    assert_eq!(history.column("state"), ["published", "saved", "saved", "refused", "refused"]);
    let modules = [plugin("v3"), plugin("v3"), plugin("v2"), incompatible, broken()];
    assert_eq!(history.column("sha256"), modules.map(sha256));
    let table = larder(&home, "history auth").exits(0).stdout;
    for words in ["replaced by other settings", "does not fit", "failed its trial"] {
        assert!(table.contains(words) && !table.contains("hunter2"), "{table}");
    }

    let to = |digest: &str| larder(&home, &format!("rollback auth --json --to {}", &digest[..12]));
    assert_eq!(to(&sha256(plugin("v1"))).exits(1).column("status"), [409]);
    larder(&home, "rollback auth --to 123").exits(2).stderr_contains(&["12 to 64 hex digits"]);
    assert_eq!(post(&sidecar, "rollback?to=")["status"], 400);
    assert_eq!(to(&sha256(plugin("v2"))).exits(0).column("tag"), ["v2"]);
    assert_eq!(published(&home), plugin("v2"));
    assert_eq!(to(text(&history.objects()[0], "configHash")).exits(0).column("tag"), ["v3.1"]);
    await_state(&sidecar, "auth", "ready", Some(&plugin("v3")));
    assert!(files(&home.cache().join("v1/copies")).len() <= 2);
}

#[test]
fn a_rollback_survives_a_lost_cache() {
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "")], "stateDir: state");
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    registry.push("auth:v1", &plugin("two"));
    post(&sidecar, "refresh");
    post(&sidecar, "rollback");
    drop(sidecar);
    fs::remove_dir_all(home.cache()).unwrap();
    let sidecar = home.serve(CONFIG);
    await_state(&sidecar, "auth", "degraded", Some(&plugin("one")));
    assert_eq!(
        (post(&sidecar, "refresh")["code"].as_str(), published(&home)),
        (Some("rolled_back"), plugin("one"))
    );
}

#[test]
fn a_state_that_cannot_be_read_is_never_overwritten() {
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.push("auth:v1", &plugin("one")), "")], "stateDir: state");
    home.run("warm -c larder.yaml").exits(0);
    for name in ["plugins/auth.json", "owner"] {
        // Reading a link to itself fails even for root, as a failing disk does.
        let (path, aside) = (home.path("state/v1").join(name), home.path("aside"));
        fs::rename(&path, &aside).unwrap();
        std::os::unix::fs::symlink(&path, &path).unwrap();
        for command in ["warm", "serve --listen 127.0.0.1:0"] {
            larder(&home, command).exits(1).stderr_contains(&["state", "symbolic links"]);
            assert!(path.is_symlink());
        }
        fs::rename(aside, path).unwrap();
    }

    home.write("state/v1/plugins/auth.json", "{\"half\": ");
    larder(&home, "warm").exits(0).stderr_contains(&["damaged"]);
    assert_eq!(fs::read(home.path("state/v1/plugins/auth.json.damaged")).unwrap(), b"{\"half\": ");
}

#[test]
fn warm_fails_for_a_refused_release_but_not_for_an_outage() {
    let (home, registry) = Home::with_registry(Auth::None);
    declare(&home, &[auth(&registry.push("auth:latest", &plugin("one")), "")], "");
    larder(&home, "warm").exits(0);
    for release in [broken(), inconclusive(), b"no module".to_vec()] {
        registry.push("auth:latest", &release);
        larder(&home, "warm").exits(1).stderr_contains(&["error: auth: "]);
        larder(&home, "warm --allow-degraded").exits(0).stderr_contains(&["warning: auth: "]);
        assert_eq!(published(&home), plugin("one"));
    }
    registry.tamper("/v2/", |_, _, _| Response::new(404, ""));
    larder(&home, "warm").exits(0).stderr_contains(&["warning: auth: not_found"]);
}

#[test]
fn a_refresh_interval_follows_the_tag_or_is_refused() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:stable", &plugin("one"));
    declare(&home, &[auth(&url, "refreshInterval: 50ms")], "");
    let sidecar = home.serve(CONFIG);
    for label in ["one", "two"] {
        registry.push("auth:stable", &plugin(label));
        await_state(&sidecar, "auth", "ready", Some(&plugin(label)));
    }
    let contradiction = "refreshInterval: 1m, imagePullPolicy: IfNotPresent";
    declare(&home, &[auth(&url, contradiction)], "");
    larder(&home, "list").exits(2).stderr_contains(&["auth: refreshInterval has no effect"]);
    declare(&home, &[auth(&url, &format!("{contradiction}, sha256: {}", sha256("any")))], "");
    larder(&home, "list").exits(0);
}
