//! Tests start-up, shutdown, signals and failed writes.

use std::{os::unix::net::UnixDatagram, thread};

use larder_testkit::{
    age,
    client::{get, send},
    eventually, files,
    process::Process,
    server::{Delivery, Gate},
    sha256,
    wasm::{padded, plugin},
};

use crate::*;

#[test]
fn sigterm_fails_readiness_and_finishes_the_running_lookup() {
    let (home, registry) = Home::with_registry(Auth::None);
    let mut sidecar = home.serve("--probe-listen 127.0.0.1:0 --shutdown-timeout 1h");
    let (gate, url) = (registry.hold_downloads(), registry.push("a:v1", &plugin("a")));
    let address = sidecar.address.clone();
    let lookup = thread::spawn(move || get(&address, &format!("/v1/module?url={url}")));
    registry.await_request("/blobs/");
    let _idle = std::net::TcpStream::connect(&sidecar.address).unwrap();

    sidecar.process.terminate();
    sidecar.process.await_line("finishing");
    let probes = sidecar.probe_address.as_deref().unwrap();
    assert_eq!([get(probes, "/readyz").status, get(probes, "/healthz").status], [503, 200]);
    gate.open();
    assert_eq!(lookup.join().unwrap().body, plugin("a"));
    assert!(sidecar.process.wait().success());
}

#[test]
fn systemd_is_notified_once_each_plugin_was_attempted_even_if_it_failed() {
    let (home, registry) = Home::with_registry(Auth::None);
    let (gate, url) = (registry.hold_downloads(), registry.push("a:v1", b"no module"));
    plugins::declare(&home, &[plugins::auth(&url, "")], "");
    let systemd = UnixDatagram::bind(home.path("notify")).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let mut serve = home.larder("serve --config larder.yaml");
    let sidecar = Sidecar::start(serve.env("NOTIFY_SOCKET", home.path("notify")));
    let mut message = [0; 64];

    registry.await_request("/blobs/");
    assert!(systemd.recv(&mut message).is_err());
    gate.open();
    let length = eventually("systemd is told", || systemd.recv(&mut message).ok());
    assert_eq!(&message[..length], b"READY=1\n");
    assert_eq!(sidecar.get("/v1/plugins/auth").json()["state"], "failed");
}

#[test]
#[cfg(target_os = "linux")]
fn systemds_socket_may_be_abstract() {
    use std::os::{linux::net::SocketAddrExt, unix::net::SocketAddr};
    let home = Home::new("");
    let name = home.path("notify").display().to_string();
    let systemd = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let _sidecar = Sidecar::start(home.larder("serve").env("NOTIFY_SOCKET", format!("@{name}")));
    assert_eq!(
        eventually("systemd is told", || systemd.recv(&mut [0; 64]).ok()),
        "READY=1\n".len()
    );
}

/// Pushes a module whose download stalls for ever, after enough bytes for a file to be created.
fn push_stalling_module(registry: &Registry) -> String {
    registry.tamper("/blobs/", |_, _, reply| {
        reply.delivered(Delivery::HeldAfter(10_000, Gate::default()))
    });
    registry.push("a:v1", &padded("a", 20_000))
}

#[test]
fn the_shutdown_timeout_ends_a_stalled_pull_and_leaves_no_file() {
    let (home, registry) = Home::with_registry(Auth::None);
    let sidecar = home.serve("--shutdown-timeout 100ms --silence-timeout 1h");
    let url = push_stalling_module(&registry);
    let address = sidecar.address.clone();
    let lookup =
        thread::spawn(move || send(&address, "GET", &format!("/v1/lookup?url={url}"), &[]));
    eventually("the module is being written", || files(&home.cache().join("v1/tmp")).pop());
    sidecar.stop();
    assert!(!lookup.join().unwrap().is_ok_and(|reply| reply.status == 200));
    assert_eq!(files(&home.cache()), [home.cache().join("v1/lock")]);
}

#[test]
fn an_interrupted_command_says_so_and_leaves_nothing_behind() {
    for command in ["warm", "check", "export -o plugins.tar"] {
        for (signal, status) in [("INT", 130), ("TERM", 143)] {
            let (home, registry) = Home::with_registry(Auth::None);
            let url = push_stalling_module(&registry);
            let mut larder = home.larder(&format!("{command} --silence-timeout 1h {url}"));
            let mut process = Process::spawn(larder.env("TMPDIR", home.dir.path()));
            let left = || files(home.dir.path()).into_iter().filter(|it| !it.ends_with("v1/lock"));
            eventually("a file is being written", || {
                let is_temporary = |path: PathBuf| path.extension().is_none();
                (registry.count("/blobs/") > 0 && left().any(is_temporary)).then_some(())
            });
            process.signal(signal);
            assert_eq!(process.wait().code(), Some(status), "{command}: {}", process.log());
            assert_eq!(left().next(), None, "{command}");
        }
    }
}

#[test]
fn a_stale_unix_socket_is_replaced_but_a_live_one_or_a_file_is_not() {
    let home = Home::new("");
    let flags = format!("--listen unix:{}", home.path("run/larder.sock").display());
    drop(home.serve(&flags));
    let sidecar = home.serve(&flags);
    home.run(&format!("serve {flags}")).exits(1).stderr_contains(&["cannot listen", "in use"]);
    assert_eq!(sidecar.get("/healthz").status, 200);
    sidecar.stop();
    assert!(!home.path("run/larder.sock").exists());

    let regular_file = home.write("run/larder.sock", "not a socket");
    home.run(&format!("serve {flags}")).exits(1);
    assert!(regular_file.exists());
}

#[test]
fn the_sidecar_applies_the_expiry_and_serves_despite_a_broken_docker_config() {
    let (home, registry) = Home::with_registry(Auth::None);
    let [old, fresh] =
        ["old", "fresh"].map(|name| registry.push(&format!("{name}:v1"), &plugin(name)));
    home.run(&format!("warm {old} {fresh}")).exits(0);
    age(&home.cache(), &sha256(plugin("old")), 7200);
    home.write(".docker/config.json", "{");

    let mut sidecar = home.serve("--expiry 1h");
    sidecar.process.await_line("evicted");
    assert!(sidecar.process.log().contains("config.json is not JSON"));
    assert_eq!(sidecar.lookup(&old, &[("policy", "Never")])["code"], "not_cached");
    assert_eq!(sidecar.lookup(&fresh, &[])["outcome"], "hit");
}

#[test]
fn a_write_that_fails_is_cache_full_and_loses_nothing() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("a:v1", &plugin("v1"));
    home.run(&format!("warm {url}")).exits(0);
    let before = files(&home.cache());
    registry.push("a:v1", &larder_testkit::wasm::padded("v2", 500_000));

    let mut limited = home.command("sh");
    limited.args([
        "-c",
        r#"ulimit -f 100; exec "$0" warm --policy always "$1""#,
        env!("CARGO_BIN_EXE_larder"),
        &url,
    ]);
    CommandOutput::from(limited.output().unwrap())
        .exits(1)
        .stderr_contains(&["cache_full", "cannot write"]);
    assert_eq!(files(&home.cache()), before);
    assert_eq!(home.run(&format!("warm --json {url}")).column("sha256"), [sha256(plugin("v1"))]);
}

#[test]
fn a_path_stays_one_field_of_one_log_line_in_either_format() {
    let (home, dir) = (Home::new(""), "a \"b\"\nc");
    let logged = |format: &str| {
        let mut serve = home.larder(&format!("serve --listen 127.0.0.1:0 --log-format {format}"));
        Process::spawn(serve.env("LARDER_CACHE_DIR", home.path(dir))).await_line("serving")
    };
    assert!(logged("text").contains(r#"/a \"b\"\nc" version="#));
    assert_eq!(text(&yaml(&logged("json")), "cache_dir"), home.path(dir).to_str().unwrap());
}
