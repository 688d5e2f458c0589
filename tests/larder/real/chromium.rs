//! The status page in a browser.

use std::os::unix::fs::MetadataExt;

use larder_testkit::{
    cases::{call, complete, on},
    docker_config,
    process::run,
    secrets::mount,
    server::Server,
    sha256,
    wasm::plugin,
};

use super::*;
use crate::plugins::{auth, await_state, declare, post};

/// Set `SCREENSHOT` to a PNG's path to look at it.
#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn the_page_shows_everything_and_hostile_text_stays_text() {
    let (home, registry) = Home::with_registry(Auth::None);
    let outside = Server::start(|_| larder_testkit::server::Response::new(200, ""));
    let hostile =
        format!("</div></td><script>document.title='owned'</script><img src={}>", outside.url("/"));
    let logs = format!("(drop {}) unreachable", call(&format!("proxy_log 4 0 {}", hostile.len())));
    let bad = complete(&format!(r#"(data (i32.const 0) "{hostile}") {}"#, on("configure", &logs)));
    mount(
        &home.path("secrets/pull"),
        &[(".dockerconfigjson", docker_config(&registry.host(), "hunter2"))],
    );
    let plugins = [
        auth(&registry.push("team/auth:v1", &plugin("one")), ""),
        format!(
            "name: limit, url: '{}', rollout: {{steps: [{{percent: 10, for: 1h}}]}}",
            registry.push("team/limit:v1", &plugin("limit"))
        ),
        format!("name: geo, url: '{}', imagePullSecret: absent", registry.oci("team/geo:v1")),
    ];
    declare(
        &home,
        &plugins,
        "credentials: {secretsDir: secrets}\nenvoy: {xdsListen: 'unix:xds.sock'}",
    );
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(&plugin("one")));
    await_state(&sidecar, "limit", "ready", Some(&plugin("limit")));
    await_state(&sidecar, "geo", "failed", None);
    registry.push("team/auth:v1", &bad);
    post(&sidecar, "refresh");
    registry.push("team/limit:v1", &plugin("canary"));
    home.run(&format!("refresh limit --listen {}", sidecar.address)).exits(0);

    let browse = |action: &str| {
        let mut chromium = home.command("chromium");
        chromium.args([
            "--headless",
            "--disable-gpu",
            "--no-first-run",
            "--window-size=1300,1100",
            action,
        ]);
        chromium.args([
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
        ]);
        chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        // Chromium does not start as root otherwise.
        chromium.args((fs::metadata(home.path("")).unwrap().uid() == 0).then_some("--no-sandbox"));
        run(chromium.arg(format!("http://{}/", sidecar.address)))
    };
    let dom = browse("--dump-dom");
    let as_text = hostile.replace('<', "&lt;").replace('>', "&gt;");
    let digest = sha256(plugin("one"));
    for part in [
        "<title>larder</title>",
        &as_text,
        ">degraded<",
        ">failed<",
        &digest,
        "published sha256:",
        "4 modules",
        "Canary of limit",
        " 90%",
        "holds logins",
        ">missing<",
    ] {
        assert!(dom.contains(part), "{part}\n{dom}");
    }
    assert!(
        !["<script", "<img", "<link", "hunter2"].iter().any(|part| dom.contains(part)),
        "{dom}"
    );
    assert!(outside.take_requests().is_empty());
    if let Ok(path) = std::env::var("SCREENSHOT") {
        browse(&format!("--screenshot={path}"));
    }
}
