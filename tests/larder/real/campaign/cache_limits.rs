//! A cache that is locked by a stopped process, or whose volume is full.

use larder_cache::{Digest, Limits, Name, Provenance, Store};
use larder_testkit::{
    age, files,
    process::Process,
    sha256,
    wasm::{padded, plugin},
};

use super::{disk::Disk, *};
use crate::plugins::{auth, await_state, declare, post};

#[test]
#[ignore = "needs strace: run scripts/test"]
fn a_stopped_process_with_the_lock_blocks_only_new_modules() {
    let (home, registry) = Home::with_registry(Auth::None);
    let url = registry.push("auth:latest", &plugin("v1"));
    declare(&home, &[auth(&url, "")], "");
    let sidecar = home.serve("-c larder.yaml");
    await_state(&sidecar, "auth", "ready", Some(&plugin("v1")));
    for label in ["v2", "v3"] {
        registry.push("auth:latest", &plugin(label));
        assert_eq!(post(&sidecar, "refresh")["sha256"], sha256(plugin(label)));
    }

    // A commit syncs this directory under the lock. With -D, the child is `warm` itself.
    let mut strace = home.command("strace");
    strace.args(["-D", "-f", "-e", "trace=fsync", "-e", "inject=fsync:signal=STOP:when=1", "-P"]);
    strace.arg(home.cache().join("v1/modules")).args([env!("CARGO_BIN_EXE_larder"), "warm"]);
    let mut stopped = Process::spawn(strace.arg(registry.push("other:v1", &plugin("other"))));
    stopped.await_line("stopped by SIGSTOP");
    let new = registry.push("new:v1", &plugin("new"));
    let mut waiting = Process::spawn(&mut home.larder(&format!("warm {new}")));

    assert_eq!(post(&sidecar, "rollback")["sha256"], sha256(plugin("v2")));
    assert_eq!(sidecar.lookup(&url, &[("version", "7")])["outcome"], "revalidated");
    drop(sidecar);
    declare(&home, &[auth(&url, "")], &format!("denyDigests: ['{}']", sha256(plugin("v2"))));
    let sidecar = home.serve("-c larder.yaml");
    eventually("the denied version is replaced", || {
        (sidecar.get("/v1/plugins/auth").json()["sha256"] == sha256(plugin("v1"))).then_some(())
    });

    assert!(!waiting.wait().success());
    let words = ["v1/lock", &format!("process {}", stopped.id())];
    assert!(words.iter().all(|word| waiting.log().contains(word)), "{}", waiting.log());
    drop(stopped);
    eventually("pulls work", || (sidecar.lookup(&new, &[])["outcome"] == "pulled").then_some(()));
}

#[test]
#[ignore = "needs unshare: run scripts/test"]
fn a_full_volume_evicts_and_downloads_each_module_once() {
    if !disk::is_in_own_namespace() {
        return disk::rerun_in_own_namespace();
    }
    let (home, registry) = Home::with_registry(Auth::None);
    let disk = Disk::mount(home.path("disk"));
    disk.fill(8 << 20);
    let sidecar = home.serve("--cache-dir disk/cache");
    for number in 0..12 {
        let module = padded(&number.to_string(), 1_500_000);
        let url = registry.push(&format!("a:{number}"), &module);
        if number % 2 == 0 {
            assert_eq!(sidecar.lookup(&url, &[])["outcome"], "pulled");
        } else {
            let flag = if number == 1 { "--pin" } else { "" };
            home.run(&format!("warm --cache-dir disk/cache {flag} {url}")).exits(0);
        }
        age(&disk.cache(), &sha256(&module), 1000 - number);
        assert_eq!(registry.take_requests().len(), 2);
        fs::write(home.path("disk/state"), vec![1; 100_000]).unwrap();
    }
    let is_cached =
        |tag| sidecar.lookup(&registry.oci(tag), &[("policy", "Never")])["outcome"] == "hit";
    assert_eq!(["a:0", "a:1", "a:2", "a:11"].map(is_cached), [false, true, false, true]);
}

#[test]
#[ignore = "needs unshare: run scripts/test"]
fn every_kind_of_write_makes_room_on_a_full_volume() {
    if !disk::is_in_own_namespace() {
        return disk::rerun_in_own_namespace();
    }
    let (home, [owner, mark]) = (Home::new(""), ["plugin", "mark"].map(Digest::of));
    let disk = Disk::mount(home.path("disk"));
    let store = Store::open(disk.cache(), Limits::default()).unwrap().without_leases();
    let put = |name: &str, size| {
        let staged = store.stage(&padded(name, size)[..])?;
        store.commit(staged, &Name::new(name), Provenance::default())
    };
    let running = put("running", 200_000).unwrap();
    let spare: Vec<_> = (0..8).map(|it| put(&it.to_string(), 300_000).unwrap().digest).collect();
    store.hold(&owner, &[running.digest], &spare).unwrap();

    let name = Name::new("twin");
    let writes: [&dyn Fn(); 5] = [
        &|| store.hold(&owner, &[running.digest, mark], &spare).unwrap(),
        &|| drop(store.write_copy(&running, &mark).unwrap()),
        &|| store.link(&running, &name, Provenance::default()).unwrap(),
        &|| store.keep_evidence(&name, mark, vec!["signature".into()]).unwrap(),
        &|| drop(put("new", 100_000).unwrap()),
    ];
    for write in writes {
        disk.fill(0);
        assert!(!store.has_free_room(1) && store.can_make_room(100_000).is_ok());
        assert!(store.can_make_room(10 << 20).unwrap_err().is_full());
        let before = store.evictions();
        write();
        assert!(store.evictions() > before);
    }
    let left = spare.iter().take_while(|it| disk.module(&it.hex()).exists()).count();
    assert!(left > 0 && left as u64 == 8 - store.evictions());
    assert!(put("huge", 10 << 20).unwrap_err().is_full());
    assert!(running.path.exists() && files(&disk.cache().join("v1/tmp")).is_empty());
}
