//! Pulls from the gate with crane, oras and another larder, with a login and over TLS.

use larder_testkit::{
    PASSWORD, USER, certs::Identity, digest, docker_config, eventually, process::run,
    secrets::mount, wasm::padded,
};

use super::*;

#[test]
#[ignore = "needs crane and oras: run scripts/test"]
fn crane_oras_and_larder_pull_from_the_gate() {
    let ((home, registry), module) = (Home::with_registry(Auth::None), padded("one", 1 << 20));
    let authority = Identity::authority();
    let server = authority.for_loopback();
    mount(
        &home.path("secrets/tls"),
        &[("tls.crt", server.pem()), ("tls.key", server.key.serialize_pem())],
    );
    mount(&home.path("secrets/login"), &[("username", USER.into()), ("password", PASSWORD.into())]);
    crate::gate::declare(
        &home,
        &[plugins::auth(&registry.push("auth:v1", &module), "")],
        "gate: {listen: '127.0.0.1:0', loginSecret: login, tlsSecret: tls}\ncredentials: {secretsDir: secrets}",
    );
    let sidecar = home.serve("-c larder.yaml");
    eventually("the gate is ready", || (sidecar.get("/readyz").status == 200).then_some(()));
    let (client, host) = (Home::new(""), sidecar.gate());
    let ca = client.write("ca.crt", authority.pem());
    let command = |program: &str, arguments: String| {
        let mut command = client.command(program);
        command.args(arguments.split(' ')).env("SSL_CERT_FILE", &ca);
        command
    };
    let refused = command("crane", format!("digest {host}/auth:current")).output().unwrap();
    CommandOutput::from(refused).exits(1).stderr_contains(&["the gate needs a valid login"]);

    client.write(".docker/config.json", docker_config(host, PASSWORD));
    let image =
        run(&mut command("crane", format!("digest --platform linux/amd64 {host}/auth:current")));
    assert_eq!(sidecar.get("/v1/plugins/auth").json()["gateDigest"], image.trim());
    assert_eq!(run(&mut command("crane", format!("ls {host}/auth"))), "current\n");
    run(&mut command("crane", format!("pull --format oci {host}/auth@{} layout", image.trim())));
    let blob = format!("layout/blobs/{}", digest(&module).replace(':', "/"));
    run(&mut command("oras", format!("pull --plain-http=false {host}/auth:current")));
    for path in [&*blob, "plugin.wasm"] {
        assert!(fs::read(client.path(path)).unwrap() == module, "{path}");
    }
    client.write("larder.yaml", format!("registries: {{'{host}': {{caFile: ca.crt}}}}"));
    assert_pulls(&client, &format!("oci://{host}/auth:current"), &module);
}
