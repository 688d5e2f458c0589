//! `pluginConfigFrom` under traffic in real Envoy, with mounted Secrets and with watched ones.

use larder_testkit::real::{ApiServer, Envoy};

use super::{
    delivery::{await_header, bootstrap, under_traffic},
    fail_closed::{DELIVERIES, GRPC},
    *,
};
use crate::plugins::{
    auth, await_state, await_status, broken,
    config_from::{FROM_SECRET, echoing, mount_key},
    declare, post,
};

#[test]
#[ignore = "needs envoy: run scripts/test"]
fn a_rotation_reaches_envoy_past_a_refused_release_and_a_rollback_keeps_the_new_secret() {
    for (section, flags) in DELIVERIES {
        let (home, registry) = Home::with_registry(Auth::None);
        let url = registry.push("auth:latest", &echoing('1'));
        mount_key(&home, "secret-a");
        declare(
            &home,
            &[auth(&url, FROM_SECRET)],
            &format!("{section}credentials: {{secretsDir: secrets}}"),
        );
        let sidecar = home.serve("-c larder.yaml");
        let envoy = Envoy::start(&bootstrap(&home, flags));
        await_header(&envoy, "1secret-a");

        let mut labels = under_traffic(&envoy, || {
            registry.push("auth:latest", &echoing('2'));
            post(&sidecar, "refresh");
            await_header(&envoy, "2secret-a");
            registry.push("auth:latest", &broken());
            assert_eq!(post(&sidecar, "refresh")["state"], "degraded");
            mount_key(&home, "secret-b");
            await_header(&envoy, "2secret-b");
            post(&sidecar, "rollback");
            await_header(&envoy, "1secret-b");

            // A sidecar that starts without the Secret leaves Envoy alone.
            drop(sidecar);
            fs::remove_dir_all(home.path("secrets/keys")).unwrap();
            let sidecar = home.serve("-c larder.yaml");
            await_status(&sidecar, "auth", |status| {
                status["error"].to_string().contains("is missing")
                    && status["notice"].to_string().contains("a new Envoy")
            });
            mount_key(&home, "secret-c");
            await_header(&envoy, "1secret-c");
        });
        // Envoy's workers switch one by one, so a label may come back for a moment.
        labels.sort();
        labels.dedup();
        let allowed = ["1secret-a", "1secret-b", "1secret-c", "2secret-a", "2secret-b"];
        assert!(labels.iter().all(|label| allowed.contains(&label.as_str())), "{labels:?}");
    }
}

#[test]
#[ignore = "needs envoy, kube-apiserver and etcd: run scripts/test"]
fn a_watched_secret_is_followed_and_so_is_a_key_that_a_later_edit_names() {
    let ((home, registry), api) = (Home::with_registry(Auth::None), ApiServer::start());
    let (module, url) = (echoing('1'), registry.push("auth:v1", &echoing('1')));
    let apply =
        |hmac: &str| api.apply("keys", &vec![("hmac", hmac.into()), ("next", "secret-z".into())]);
    api.grant(&[]);
    apply("secret-a");
    home.write(".kube/config", fs::read(api.kubeconfig()).unwrap());
    let more = format!("{GRPC}credentials: {{kubernetes: {{}}}}");
    declare(&home, &[auth(&url, FROM_SECRET)], &more);
    let sidecar = home.serve("-c larder.yaml --log-level trace");
    let envoy = Envoy::start(&bootstrap(&home, ""));
    await_header(&envoy, "1secret-a");

    api.delete("keys");
    await_state(&sidecar, "auth", "degraded", Some(&module));
    await_header(&envoy, "1secret-a");
    apply("secret-b");
    await_header(&envoy, "1secret-b");
    declare(&home, &[auth(&url, &FROM_SECRET.replace("hmac", "next"))], &more);
    await_header(&envoy, "1secret-z");
    await_state(&sidecar, "auth", "ready", Some(&module));
    assert!(
        ["secret-a", "secret-b", "secret-z"].iter().all(|it| !sidecar.process.log().contains(it))
    );
}
