//! Files as larder wrote them in its first formats. Every later release must open them whole, so
//! nothing under `v1/` is ever changed, and a new format gets a folder beside it.
//!
//! They hold two signed releases of the tag `auth:v1`, of which the second runs, and a pinned
//! module from a web server. Each sets the header `x-plugin`, as `larder_testkit::wasm::plugin` does.

mod history;

use larder_testkit::{age, process::run, sha256};

use crate::{plugins::post, *};

const AUTH: &str = "oci://registry.example/auth:v1";
const OLD: &str = "a2e5ed420cd474a7715389fce207b50d3d2414e5488a571eff0b2ca2294ecebc";
const OLD_MANIFEST: &str =
    "sha256:c406ddfd5964d064a529896577aac1e94f159292f02b57f502d688a4c08dcd0c";
const NEW: &str = "1f2276f65609d1747e0d665793c6ce7ae76946ef78c5517ce0723a10be75bb5f";
const FROM_THE_WEB: &str = "1db4c8f543fe187b017f6c42cf1eaed9a4f40f9eae8987a466748c6abd816521";
const WEB_URL: &str = "http://127.0.0.1:36181/limit.wasm?token=1";

fn home_with(fixture: &str) -> Home {
    let home = Home::new("");
    run(Command::new("cp")
        .arg("-R")
        .arg(project(&format!("tests/larder/formats/{fixture}/.")))
        .arg(home.path("")));
    home
}

/// Asserts that `url` gives `module` offline, under the fixture's signature rule.
#[track_caller]
fn assert_hit(home: &Home, url: &str, module: &str) {
    let warm = format!("warm -c larder.yaml --offline --json {url}");
    let hit = home.run(&warm).exits(0).objects().remove(0);
    assert_eq!(sha256(fs::read(text(&hit, "path")).unwrap()), module);
    assert_eq!(hit["signedBy"].is_array(), url.starts_with("oci"), "{hit}");
}

#[test]
fn a_v1_cache_serves_every_name_and_keeps_its_pins_and_holds() {
    let home = home_with("v1");
    home.run("verify -c larder.yaml").exits(0);
    for module in [OLD, NEW, FROM_THE_WEB] {
        age(&home.path("cache"), module, 3600);
    }
    home.run("prune -c larder.yaml --all").exits(0);
    assert_hit(&home, AUTH, NEW);
    assert_hit(&home, &format!("{AUTH}@{OLD_MANIFEST}"), OLD);
    assert_hit(&home, WEB_URL, FROM_THE_WEB);
}

#[test]
fn a_v1_state_restores_the_running_version_and_the_one_before() {
    let home = home_with("v1");
    let sidecar = home.serve("-c larder.yaml --offline");
    assert_eq!(sidecar.get("/v1/plugins/auth").json()["sha256"], NEW);
    assert_eq!(post(&sidecar, "rollback")["sha256"], OLD);
}

#[test]
fn a_v1_export_imports_with_its_names_and_signatures() {
    let home = home_with("v1");
    fs::remove_dir_all(home.path("cache")).unwrap();
    home.run("import -c larder.yaml export.tar").exits(0);
    assert_hit(&home, AUTH, NEW);
    assert_hit(&home, WEB_URL, FROM_THE_WEB);
}
