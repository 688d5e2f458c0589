//! The cache's lock. A test imitates a stopped process by locking a file and then doing nothing.

use std::{
    fs::{self, File},
    path::Path,
    thread,
    time::Duration,
};

use larder_cache::{Digest, Error, Name, Provenance};
use larder_testkit::{damage, eventually, wasm::plugin};

use crate::{Fixture, get, put};

fn lock(path: impl AsRef<Path>) -> File {
    File::open(path).inspect(|file| file.lock().unwrap()).unwrap()
}

#[test]
fn nothing_that_is_cached_waits_for_a_stopped_process() {
    let fixture = Fixture::new(|limits| limits.lock_timeout = Duration::ZERO);
    let [a, b] = ["a", "b"].map(|name| fixture.put(name, &plugin(name)).unwrap());
    let root = fixture.dir.path().join("v1");
    fs::write(root.join("tmp/download"), "x").unwrap();
    let locked = [vec![root.join("lock")], fixture.files_in("leases"), fixture.files_in("tmp")];
    let stopped: Vec<_> = locked.concat().iter().map(lock).collect();

    let (store, [owner, mark]) = (fixture.reopen(), ["plugin", "mark"].map(Digest::of));
    assert_eq!(get(&store, "a"), Some(plugin("a")));
    put(&store, "a", &plugin("a")).unwrap();
    store.confirm(&a, &Name::new("a"), "7").unwrap();
    store.link(&a, &Name::new("twin"), Provenance::default()).unwrap();
    store.keep_evidence(&Name::new("a"), a.digest, Vec::new()).unwrap();
    store.pin(&a).unwrap();
    store.hold(&owner, &[a.digest, mark], &[b.digest]).unwrap();
    let copy = store.write_copy(&a, &mark).unwrap();
    store.hold(&owner, &[a.digest], &[]).unwrap();
    store.remove_copy_unless_held(&a.digest, &mark).unwrap();
    assert!(!copy.path().exists() && store.has_free_room(1) && store.can_make_room(1).is_ok());
    damage(&b.path);
    assert_eq!(get(&store, "b"), None);
    assert_eq!(fixture.labels(), ["a", "b", "twin"]);

    drop(stopped);
    put(&store, "b", &plugin("b")).unwrap();
    assert_eq!(get(&store, "b"), Some(plugin("b")));
}

#[test]
fn other_waits_end_with_an_error_that_names_the_lock_and_its_holder() {
    let fixture = Fixture::new(|limits| limits.lock_timeout = Duration::from_millis(200));
    let a = fixture.put("a", &plugin("a")).unwrap();
    let (store, path) = (&fixture.store, fixture.dir.path().join("v1/lock"));
    let stopped = lock(&path);
    fs::write(&path, "\n\n\nprocess 7 on pod-a\n").unwrap();
    let errors = [
        fixture.put("b", &plugin("b")).unwrap_err(),
        store.sweep().unwrap_err(),
        store.remove(&a.digest).unwrap_err(),
    ];
    for error in errors {
        let words = [path.to_str().unwrap(), "200ms", "process 7 on pod-a"];
        assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
        assert!(matches!(error, Error::Locked { .. }));
    }

    // The thread that was left waiting in `flock` must release the lock once it gets it.
    drop(stopped);
    eventually("another process commits", || put(&fixture.reopen(), "c", &plugin("c")).ok());
    eventually("this one commits", || fixture.put("b", &plugin("b")).ok());
    assert_eq!(fixture.labels(), ["a", "b", "c"]);
}

#[test]
fn a_holder_that_makes_progress_is_awaited_past_the_timeout() {
    let fixture = Fixture::new(|limits| limits.lock_timeout = Duration::from_secs(4));
    fixture.put("a", &plugin("a")).unwrap();
    let path = fixture.dir.path().join("v1/lock");
    thread::scope(|scope| {
        let busy = lock(&path);
        let waiter = scope.spawn(|| fixture.put("b", &plugin("b")));
        for step in 0..600 {
            fs::write(&path, format!("\n\n{step}\n")).unwrap();
            thread::sleep(Duration::from_millis(10));
        }
        drop(busy);
        waiter.join().unwrap().unwrap();
    });
}

#[test]
fn hundreds_of_commits_queue_in_one_process_and_in_many() {
    let fixture = Fixture::new(|_| {});
    thread::scope(|scope| {
        for number in 0..200 {
            let store = if number % 2 == 0 { fixture.store.clone() } else { fixture.reopen() };
            let name = number.to_string();
            scope.spawn(move || put(&store, &name, &plugin(&name)).unwrap());
        }
    });
    let usage = fixture.store.usage().unwrap();
    let recorded = fs::read_to_string(fixture.dir.path().join("v1/lock")).unwrap();
    assert_eq!((usage.modules, recorded[..20].parse()), (200, Ok(usage.bytes)));
}
