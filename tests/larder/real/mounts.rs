//! Full and read-only file systems, in a mount namespace that ends with its process.

mod podman;

use larder_testkit::{
    cases::{complete, on},
    sha256,
    wasm::{padded, plugin},
};

use super::*;

pub(super) fn serve_after(home: &Home, mount: &str) -> Sidecar {
    let script = format!(r#"{mount} && exec "$0" serve --cache-dir disk"#);
    let mut command = home.command("unshare");
    Sidecar::start(command.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        &script,
        env!("CARGO_BIN_EXE_larder"),
    ]))
}

#[test]
#[ignore = "needs unshare: run scripts/test"]
fn a_full_disk_refuses_the_new_module_and_keeps_serving_the_old() {
    let (home, registry) = Home::with_registry(Auth::None);
    let sidecar = serve_after(&home, "mkdir disk && mount -t tmpfs -o size=256k none disk");
    let url = registry.push("a:v1", &plugin("v1"));
    let href = text(&sidecar.lookup(&url, &[]), "href").to_owned();

    registry.push("a:v1", &padded("v2", 500_000));
    let problem = sidecar.lookup(&url, &[("policy", "Always")]);
    assert!(
        problem["code"] == "cache_full" && text(&problem, "detail").contains("No space left"),
        "{problem}"
    );
    assert_eq!(sidecar.lookup(&url, &[])["href"], href);
    assert_eq!(sidecar.get(&href).body, plugin("v1"));
    // The failed download has given its room back.
    assert_eq!(
        sidecar.lookup(&registry.push("b:v1", &padded("b", 200_000)), &[])["outcome"],
        "pulled"
    );
}

#[test]
#[ignore = "needs unshare: run scripts/test"]
fn a_read_only_cache_serves_what_it_holds() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("a:latest", &plugin("v1"));
    home.run(&format!("warm --cache-dir disk {url}")).exits(0);
    let sidecar = serve_after(&home, "mount --bind disk disk && mount -o remount,bind,ro disk");

    assert_eq!(sidecar.lookup(&url, &[("version", "7")])["outcome"], "revalidated");
    registry.push("a:latest", &plugin("v2"));
    let answer = sidecar.lookup(&url, &[]);
    assert_eq!(
        (text(&answer, "outcome"), text(&answer, "sha256")),
        ("stale", sha256(plugin("v1")).as_str())
    );
    assert_eq!(sidecar.get(text(&answer, "href")).body, plugin("v1"));
    let problem = sidecar.lookup(&registry.push("b:v1", &plugin("b")), &[]);
    assert!(
        problem["code"] == "disk_error" && text(&problem, "detail").contains("writable"),
        "{problem}"
    );
}

#[test]
#[ignore = "needs unshare: run scripts/test"]
fn a_trial_stays_below_what_its_container_can_spare() {
    let home = Home::new("");
    home.write("plugin.wasm", complete(&on("configure", "(drop (memory.grow (i32.const 1024)))")));
    // The limit is faked by files in this namespace, at the paths of both cgroup versions.
    let script = r#"mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory &&
        echo "$1" | tee memory.max >memory/memory.limit_in_bytes && exec "$0" check --json ~/plugin.wasm"#;
    for (limit, words) in [(80, "the container has only 48.0 MiB to spare"), (160, "went through")]
    {
        let mut command = home.command("unshare");
        command.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            script,
            env!("CARGO_BIN_EXE_larder"),
        ]);
        let answer = CommandOutput::from(command.arg((limit << 20).to_string()).output().unwrap())
            .exits(0)
            .objects()
            .remove(0);
        assert!(text(&answer, "detail").contains(words), "{answer}");
    }
}
