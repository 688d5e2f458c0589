//! Tests that run larder with real programs, such as Envoy and a registry.
//!
//! `scripts/test` installs those programs. If it cannot install one, it skips the modules that
//! need that program.

mod campaign;
mod chromium;
mod controller;
mod deploy;
mod envoy;
mod kubernetes;
mod manual;
mod mounts;
mod tools;
mod tutorial;

use larder_testkit::real::{Distribution, Protection};

use crate::*;

/// Starts a registry, and makes a home directory with its login and a `larder.yaml` to reach it.
fn logged_in(protection: Protection) -> (Home, Distribution) {
    let (home, registry) = (Home::new(""), Distribution::start(protection));
    home.write(".docker/config.json", fs::read(registry.file("config.json")).unwrap());
    let entry = match protection {
        Protection::None | Protection::Password => "plainHttp: true".to_owned(),
        _ => format!("caFile: {}", registry.file("ca.crt").display()),
    };
    home.write("larder.yaml", format!("registries:\n  {}:\n    {entry}\n", registry.host));
    (home, registry)
}

/// Pulls `reference` into an empty cache, checks the module's bytes, and returns the answer.
#[track_caller]
fn assert_pulls(home: &Home, reference: &str, module: &[u8]) -> Value {
    let _ = fs::remove_dir_all(home.cache());
    let answer = home
        .run(&format!("warm --json --config larder.yaml {reference}"))
        .exits(0)
        .objects()
        .remove(0);
    assert!(fs::read(text(&answer, "path")).unwrap() == module, "{reference}");
    answer
}
