//! Podman's logins under `/run`, which the mount namespace replaces.

use larder_testkit::{PASSWORD, docker_config};

use super::*;

#[test]
#[ignore = "needs unshare: run scripts/test"]
fn podmans_logins_are_found_without_a_runtime_directory() {
    let (home, registry) = Home::with_registry(Auth::Basic);
    home.write("run/containers/0/auth.json", docker_config(&registry.host(), PASSWORD));
    let sidecar = serve_after(&home, "mount --bind run /run");
    assert_eq!(sidecar.lookup(&registry.push("a:v1", &plugin("v1")), &[])["outcome"], "pulled");
}
