//! Runs the systemd unit's command and configuration without systemd, with their paths moved into a
//! temporary home.

use std::os::unix::net::UnixDatagram;

use larder_testkit::{
    eventually,
    process::{Process, run},
    real::Envoy,
    wasm::plugin,
};

use super::*;

#[test]
#[ignore = "needs systemd-analyze and Envoy: run scripts/test"]
fn the_unit_is_valid_and_its_command_serves_envoy() {
    let (home, registry) = Home::with_registry(Auth::None);
    let moved = |file: &str| {
        let mut text = read(file).replace("/usr/local/bin/larder", env!("CARGO_BIN_EXE_larder"));
        for dir in ["etc/larder", "var/lib/larder", "run/larder"] {
            text = text.replace(&format!("/{dir}"), home.path(dir).to_str().unwrap());
        }
        text
    };
    let unit = moved("deploy/systemd/larder.service");
    let mut verify = home.command("systemd-analyze");
    verify.arg("verify").arg(home.write("larder.service", &unit));
    // `systemd-analyze` only warns of an unknown key, so its output is checked too.
    let verified = CommandOutput::from(verify.output().unwrap()).exits(0);
    assert!(!verified.stderr.contains("larder.service"), "{}", verified.stderr);

    registry.push("team/auth:v1", &plugin("v1"));
    let config = moved("deploy/systemd/larder.yaml").replace("  # ", "  ").replace(":7871", ":0");
    home.write("etc/larder/larder.yaml", config.replace("registry.example", &registry.host()));
    let command_line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    let (program, arguments) = command_line.split_once(' ').unwrap();
    let systemd = UnixDatagram::bind(home.path("notify")).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let mut command = home.command(program);
    let _service = Process::spawn(
        command.args(arguments.split(' ')).env("NOTIFY_SOCKET", home.path("notify")),
    );
    eventually("systemd is told", || systemd.recv(&mut [0; 64]).ok());

    assert_eq!(
        home.run("status --json -c etc/larder/larder.yaml").exits(0).column("state"),
        ["ready"]
    );
    let pasted = yaml(&run(&mut home.larder("envoy-config -c etc/larder/larder.yaml")));
    assert_eq!(Envoy::start(&Envoy::around(&pasted)).get("/").header("x-plugin"), Some("v1"));
}
