//! Holds, spare versions and marked copies.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    thread,
    time::{Duration, SystemTime},
};

use larder_cache::{Digest, Error, Module};
use larder_testkit::{damage, wasm::padded};

use crate::{Fixture, get, put};

fn module(name: &str) -> Vec<u8> {
    padded(name, 1000)
}

fn with_room_for(modules: u64) -> Fixture {
    Fixture::new(|limits| limits.max_cache_size = modules * module("a").len() as u64)
}

fn hold_file(fixture: &Fixture, owner: &Digest) -> PathBuf {
    fixture.dir.path().join(format!("v1/holds/{}.txt", owner.hex()))
}

#[test]
fn a_cache_with_room_for_two_versions_upgrades_again_and_again() {
    let (fixture, owner) = (with_room_for(2), Digest::of("plugin"));
    let (store, mut saved) = (fixture.store.without_leases(), Vec::<Digest>::new());
    for (number, name) in ["a", "b", "c", "d", "e", "f"].into_iter().enumerate() {
        let size = module(name).len() as u64;
        store.can_make_room(size).unwrap();
        assert_eq!(store.has_free_room(size), number < 2);
        let new = put(&store, name, &module(name)).unwrap();
        assert!(saved.first().is_none_or(|running| store.module(running).unwrap().is_some()));
        store.hold(&owner, &[new.digest], &saved).unwrap();
        saved.insert(0, new.digest);
    }
    assert_eq!(fixture.labels(), ["e", "f"]);
    assert!(fixture.files_in("leases").is_empty() && fixture.files_in("pending").is_empty());

    let big = padded("big", 2000);
    assert!(matches!(store.can_make_room(big.len() as u64), Err(Error::Full { .. })));
    assert!(matches!(put(&store, "big", &big), Err(Error::Full { .. })));
    assert_eq!(fixture.labels(), ["e", "f"]);
}

#[test]
fn spare_versions_survive_pruning_and_are_evicted_last_and_oldest_first() {
    let fixture = with_room_for(5);
    let [a, b, c, d, e] =
        [("a", 500), ("b", 400), ("c", 300), ("d", 200), ("e", 100)].map(|(name, age)| {
            let module = fixture.put(name, &module(name)).unwrap();
            fixture.age(&module, age);
            module.digest
        });
    fixture.store.hold(&Digest::of("one"), &[], &[b, c, d, a]).unwrap();
    // A hold as earlier releases wrote it, with required modules only.
    fs::write(hold_file(&fixture, &Digest::of("two")), format!("{a}\n")).unwrap();
    let unheld = fixture.store.list().unwrap().into_iter().filter(|listing| !listing.held);
    assert!(unheld.map(|listing| listing.module.digest).eq([e]));

    for (new, left) in [("v", "abcdv"), ("w", "abcvw"), ("x", "abvwx"), ("y", "avwxy")] {
        fixture.put(new, &module(new)).unwrap();
        assert_eq!(fixture.store.prune(Some(Duration::ZERO)).unwrap(), []);
        assert_eq!(fixture.labels().concat(), left);
    }
    assert!(matches!(fixture.put("z", &module("z")), Err(Error::Full { .. })));
}

#[test]
fn an_unchanged_hold_is_renewed_without_being_rewritten() {
    let (fixture, owner) = (with_room_for(1), Digest::of("plugin"));
    let (path, [a, b]) = (hold_file(&fixture, &owner), ["a", "b"].map(Digest::of));
    let hold = || {
        fixture.reopen().hold(&owner, &[a], &[b]).unwrap();
        fs::metadata(&path).map(|file| (file.ino(), file.modified().unwrap())).unwrap()
    };
    let first = hold();
    assert_eq!(
        (hold(), fs::read_to_string(&path).unwrap().lines().last()),
        (first, Some(&*format!("spare {b}")))
    );
    File::open(&path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(7200)).unwrap();
    assert!(fixture.store.hold_needs_renewal(&owner));
    assert_eq!((hold().0, fixture.store.hold_needs_renewal(&owner)), (first.0, false));
}

#[test]
fn a_module_without_a_lease_is_safe_until_held_and_keeps_its_entries_when_lost() {
    let (fixture, owner) = (with_room_for(1), Digest::of("plugin"));
    let store = fixture.store.without_leases();
    let a = put(&store, "a", &module("a")).unwrap();
    assert_eq!(fixture.reopen().prune(Some(Duration::ZERO)).unwrap(), []);
    assert!(matches!(fixture.put("b", &module("b")), Err(Error::Full { .. })));

    store.hold(&owner, &[], &[a.digest]).unwrap();
    damage(&a.path);
    assert_eq!(get(&store, "a"), None);
    assert_eq!(store.entries_of_lost(&a.digest).unwrap().len(), 1);
    put(&store, "a", &module("a")).unwrap();
    store.hold(&owner, &[], &[a.digest]).unwrap();
    fixture.put("b", &module("b")).unwrap();
    assert_eq!(store.entries_of_lost(&a.digest).unwrap(), []);
}

#[test]
fn a_copy_goes_only_when_no_hold_lists_its_mark() {
    let (fixture, mark) = (with_room_for(1), Digest::of("mark"));
    let (store, a) = (&fixture.store, fixture.put("a", &module("a")).unwrap());
    let owners = ["one", "two"].map(Digest::of);
    owners.iter().for_each(|owner| store.hold(owner, &[mark], &[]).unwrap());
    let copy = store.write_copy(&a, &mark).unwrap();
    let stays = owners.map(|owner| {
        fixture.reopen().hold(&owner, &[], &[]).unwrap();
        store.remove_copy_unless_held(&a.digest, &mark).unwrap();
        copy.is_intact()
    });
    assert_eq!((stays, fixture.files_in("copies").len()), ([true, false], 0));
}

#[test]
fn a_module_that_is_there_after_its_hold_survives_a_racing_prune() {
    let (fixture, owner) = (with_room_for(1), Digest::of("plugin"));
    let (store, mut rng) = (fixture.store.without_leases(), fastrand::Rng::with_seed(3));
    for _ in 0..40 {
        store.hold(&owner, &[], &[]).unwrap();
        let a: Module = fixture.put("a", &module("a")).unwrap();
        fixture.age(&a, 100);
        let delay = Duration::from_micros(rng.u64(..3000));
        let was_there = thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(delay);
                fixture.reopen().prune(Some(Duration::ZERO)).unwrap()
            });
            store.hold(&owner, &[a.digest], &[]).unwrap();
            a.path.exists()
        });
        assert!(!was_there || a.path.exists());
    }
}
