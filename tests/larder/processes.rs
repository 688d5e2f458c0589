//! Several processes on one directory, and processes that die.

use std::{
    thread,
    time::{Duration, Instant},
};

use larder_testkit::{
    archive::{gzip, tar},
    client::get,
    eventually, files,
    process::Process,
    registry::TAR,
    server::{Delivery, Gate},
    sha256,
    wasm::{padded, plugin},
};

use crate::*;

#[test]
fn sidecars_and_warms_on_one_directory_download_once() {
    let (home, registry) = Home::with_registry(Auth::None);
    let module = padded("v1", 500_000);
    let url = registry.push("a:v1", &module);
    registry.tamper("/blobs/", |_, _, reply| {
        reply.delivered(Delivery::Paced(25_000, Duration::from_millis(20)))
    });
    let sidecars = [home.serve(""), home.serve("")];

    let warms = [(); 4].map(|()| Process::spawn(&mut home.larder(&format!("warm {url}"))));
    thread::scope(|scope| {
        for caller in 0..64 {
            let (address, url, module) = (&sidecars[caller % 2].address, &url, &module);
            scope.spawn(move || {
                assert!(get(address, &format!("/v1/module?url={url}")).body == *module)
            });
        }
    });
    warms.into_iter().for_each(|mut warm| assert!(warm.wait().success(), "{}", warm.log()));
    assert_eq!(registry.take_requests().len(), 2);
}

#[test]
fn a_sidecar_sees_what_commands_do_beside_it() {
    let (home, registry) = Home::with_registry(Auth::None);
    let sidecar = home.serve("");
    let cached = || sidecar.lookup(&registry.oci("a:v1"), &[("policy", "Never")]);
    for label in ["v1", "v2"] {
        home.run(&format!("warm --policy Always {}", registry.push("a:v1", &plugin(label))))
            .exits(0);
        assert_eq!(cached()["sha256"], sha256(plugin(label)));
    }
    home.run("prune --all").exits(0);
    assert_eq!(cached()["outcome"], "hit");
    home.run(&format!("remove {}", registry.oci("a:v1"))).exits(0);
    assert_eq!(cached()["code"], "not_cached");
}

#[test]
fn a_waiting_process_takes_over_from_a_killed_one() {
    let (home, registry) = Home::with_registry(Auth::None);
    let warm = format!("warm {}", registry.push("a:v1", &padded("v1", 100_000)));
    registry.tamper("/blobs/", |seen, _, reply| match seen {
        0 => reply.delivered(Delivery::HeldAfter(50_000, Gate::default())),
        _ => reply,
    });
    let first = Process::spawn(&mut home.larder(&warm));
    let partial = || files(&home.cache().join("v1/tmp")).pop();
    eventually("bytes reach the disk", || {
        partial().filter(|path| path.metadata().unwrap().len() > 0)
    });
    let mut second = Process::spawn(&mut home.larder(&warm));
    drop(first);
    assert!(second.wait().success());
    assert_eq!(partial(), None);
}

#[test]
fn a_kill_at_any_point_leaves_the_old_module_or_the_new_one() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.oci("a:latest");
    let release = |round: u32| {
        let module = padded(&format!("v{round}"), 200_000);
        registry.push_image(
            "a:latest",
            &[registry.blob(TAR, &gzip(&tar(&[("plugin.wasm", &module)])))],
        );
        sha256(module)
    };
    let mut current = release(0);
    let started = Instant::now();
    home.run(&format!("warm {url}")).exits(0);

    // The delay drifts towards the commit, where the outcome flips, whatever the machine's speed.
    let (mut rng, mut delay) = (fastrand::Rng::with_seed(6), started.elapsed());
    let mut outcomes = [0, 0];
    for round in 1..=80 {
        let next = release(round);
        let warm = Process::spawn(&mut home.larder(&format!("warm {url}")));
        thread::sleep(delay.mul_f64(0.4 + 0.8 * rng.f64()));
        drop(warm);

        let answer =
            home.run(&format!("warm --json --policy Never {url}")).exits(0).objects().remove(0);
        let found = sha256(fs::read(text(&answer, "path")).unwrap());
        assert!(
            answer["sha256"] == found && (found == current || found == next),
            "round {round}: {answer}"
        );
        outcomes[usize::from(found == next)] += 1;
        delay = delay.mul_f64(if found == next { 0.85 } else { 1.1 });
        current = found;
    }
    assert!(
        outcomes.iter().all(|count| *count > 0),
        "the kills must fall on both sides: {outcomes:?}"
    );
    home.run("verify").exits(0);
    home.run("prune").exits(0);
    assert!(files(&home.cache().join("v1/claims")).is_empty());
    assert!(
        files(&home.cache().join("v1/tmp")).iter().all(|path| path.metadata().unwrap().len() == 0)
    );
}
