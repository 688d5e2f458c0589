//! Which modules are evicted, and what protects a module.

use std::{
    fs::{self, File},
    time::{Duration, SystemTime},
};

use larder_cache::{Error, Module, Name};
use larder_testkit::{sha256, wasm::padded};

use crate::{Fixture, get, put};

fn module(name: &str) -> Vec<u8> {
    padded(name, 1000)
}

/// A cache that `a`, `b` and `c` fill, each last used this many seconds ago.
fn full(ages: [u64; 3]) -> (Fixture, [Module; 3]) {
    let fixture = Fixture::new(|limits| limits.max_cache_size = 3 * module("a").len() as u64);
    let modules = ["a", "b", "c"].map(|name| fixture.put(name, &module(name)).unwrap());
    modules.iter().zip(ages).for_each(|(module, age)| fixture.age(module, age));
    (fixture, modules)
}

#[test]
fn the_least_recently_used_module_is_evicted_with_all_its_files() {
    let (fixture, _) = full([200, 300, 100]);
    fixture.put("d", &module("d")).unwrap();
    assert_eq!(fixture.labels(), ["a", "c", "d"]);
    assert_eq!(fixture.store.evictions(), 1);
    assert_eq!(
        ["modules", "records", "aliases", "leases"]
            .map(|dir_name| fixture.files_in(dir_name).len()),
        [3; 4]
    );
}

#[test]
fn pins_and_lookups_in_another_process_protect() {
    let (fixture, [a, ..]) = full([300, 200, 100]);
    fixture.reopen().pin(&a).unwrap();
    get(&fixture.reopen(), "b").unwrap();
    fixture.put("d", &module("d")).unwrap();
    assert_eq!(fixture.labels(), ["a", "b", "d"]);

    assert!(matches!(fixture.put("e", &module("e")), Err(Error::Full { .. })));
    assert!(fixture.store.unpin(&a.digest).unwrap());
    fixture.put("e", &module("e")).unwrap();
    assert_eq!(fixture.labels(), ["b", "d", "e"]);
}

#[test]
fn a_module_that_cannot_fit_evicts_nothing() {
    let (fixture, _) = full([300, 30, 30]);
    assert!(matches!(fixture.put("big", &padded("big", 2000)), Err(Error::Full { .. })));
    assert_eq!(fixture.labels(), ["a", "b", "c"]);
    assert!(fixture.files_in("tmp").is_empty());
}

#[test]
fn a_second_name_takes_no_room_and_keeps_the_module_when_the_first_goes() {
    let (fixture, _) = full([0, 0, 0]);
    fixture.put("twin", &module("a")).unwrap();
    let forget =
        |name| fixture.store.forget(&fixture.store.entry(&Name::new(name)).unwrap()).unwrap();
    assert!(!forget("a"));
    assert_eq!(get(&fixture.store, "twin"), Some(module("a")));
    assert!(forget("twin"));
    fixture.put("d", &module("d")).unwrap();
    assert_eq!(fixture.labels(), ["b", "c", "d"]);
}

#[test]
fn expiry_and_pruning_keep_what_is_pinned_or_in_use() {
    let fixture = Fixture::new(|limits| limits.expiry = Some(Duration::from_secs(1000)));
    for (name, age) in [("expired", 2000), ("idle", 500), ("leased", 30), ("pinned", 2000)] {
        let module = fixture.put(name, &module(name)).unwrap();
        fixture.age(&module, age);
        (name == "pinned").then(|| fixture.store.pin(&module).unwrap());
    }
    assert_eq!(fixture.store.sweep().unwrap().len(), 1);
    assert_eq!(fixture.labels(), ["idle", "leased", "pinned"]);
    fixture.store.prune(Some(Duration::ZERO)).unwrap();
    assert_eq!(fixture.labels(), ["leased", "pinned"]);
}

#[test]
fn a_jump_of_the_clock_ends_no_lease_and_begins_none() {
    let (now, day) = (SystemTime::now(), Duration::from_secs(86_400));
    for mtime in [now + day, now - day] {
        let (fixture, [a, ..]) = full([0, 0, 0]);
        get(&fixture.reopen(), "a").unwrap();
        for lease in fixture.files_in("leases") {
            File::open(lease).unwrap().set_modified(mtime).unwrap();
        }
        fixture.store.prune(Some(Duration::ZERO)).unwrap();
        assert_eq!(fixture.labels(), ["a"]);
        assert!(a.path.exists());
    }
}

#[test]
fn a_flood_of_names_for_one_module_leaves_the_oldest_and_the_newest() {
    let fixture = Fixture::new(|_| {});
    fixture.put("other", &module("other")).unwrap();
    let flooded = fixture.put("0", &module("a")).unwrap();
    let record = |name: &str| fixture.dir.path().join(format!("v1/records/{}.json", sha256(name)));
    let first = fs::read_to_string(record("0")).unwrap();
    for number in 1..1500 {
        // The test writes the records itself, since this many commits would take too long to sync.
        let name = number.to_string();
        fs::write(record(&name), first.replace(&sha256("0"), &sha256(&name))).unwrap();
        let written = SystemTime::now() + Duration::from_secs(number);
        File::open(record(&name)).unwrap().set_modified(written).unwrap();
    }
    fixture.store.sweep().unwrap();
    let is_known = |name| fixture.store.entry(&Name::new(name)).is_some();
    assert_eq!(
        ["other", "0", "499", "500", "999", "1000", "1499"].map(is_known),
        [true, true, true, false, false, true, true]
    );
    assert!(flooded.path.exists());
}

#[test]
fn racing_commits_never_exceed_the_limit() {
    let fixture = Fixture::new(|limits| limits.max_cache_size = 3 * module("a").len() as u64);
    let fixture = &fixture;
    let stored = std::thread::scope(|scope| {
        let racers = ["a", "b", "c", "d", "e", "f"]
            .map(|name| scope.spawn(move || put(&fixture.reopen(), name, &module(name))));
        racers.into_iter().filter_map(|racer| racer.join().unwrap().ok()).count()
    });
    assert_eq!((stored, fixture.store.usage().unwrap().modules), (3, 3));
}

#[test]
fn a_module_that_a_lookup_returns_during_a_prune_stays() {
    let fixture = Fixture::new(|_| {});
    for _ in 0..100 {
        let module = fixture.put("a", &module("a")).unwrap();
        fixture.age(&module, 100);
        let found = std::thread::scope(|scope| {
            scope.spawn(|| fixture.reopen().prune(Some(Duration::ZERO)).unwrap());
            std::thread::sleep(Duration::from_micros(fastrand::u64(..300)));
            fixture.reopen().module(&module.digest).unwrap()
        });
        assert!(found.is_none() || module.path.exists());
    }
}

#[test]
fn each_owners_hold_protects_until_it_is_replaced_or_expires() {
    let (fixture, [a, b, c]) = full([300, 200, 100]);
    let [one, two] = ["one", "two"].map(larder_cache::Digest::of);
    fixture.reopen().hold(&one, &[a.digest, c.digest], &[]).unwrap();
    fixture.reopen().hold(&two, &[a.digest, b.digest], &[]).unwrap();
    assert!(matches!(fixture.put("d", &module("d")), Err(Error::Full { .. })));

    let prune = || fixture.store.prune(Some(Duration::ZERO)).unwrap();
    fixture.store.hold(&one, &[], &[]).unwrap();
    assert_eq!(prune(), [c]);
    let path = fixture.dir.path().join(format!("v1/holds/{}.txt", two.hex()));
    let renewed = |days: u64| {
        let mtime = SystemTime::now() - Duration::from_secs(days * 86_400);
        File::open(&path).unwrap().set_modified(mtime).unwrap();
    };
    assert!(!fixture.store.hold_needs_renewal(&two));
    // The monotonic clock shows that this is a jump of the wall clock.
    renewed(30);
    assert_eq!(prune(), []);
    // Without its reading of that clock, a hold is judged by its mtime alone.
    fs::write(&path, fs::read_to_string(&path).unwrap().split_once('\n').unwrap().1).unwrap();
    renewed(6);
    assert!(fixture.store.hold_needs_renewal(&two));
    assert_eq!(prune(), []);
    renewed(8);
    assert_eq!((prune(), fixture.files_in("holds").len()), (vec![a, b], 0));
    assert!(fixture.store.hold_needs_renewal(&two));
}

/// A full cache with enough modules for an eviction queue. The lower numbers are older.
fn full_with_queue() -> (Fixture, Vec<Module>) {
    let fixture = Fixture::new(|limits| limits.max_cache_size = 30 * module("10").len() as u64);
    let put = |number: u64| {
        let module = fixture.put(&number.to_string(), &module(&number.to_string())).unwrap();
        fixture.age(&module, 1000 - number);
        module
    };
    let modules = (10..40).map(put).collect();
    (fixture, modules)
}

#[test]
fn the_eviction_queue_skips_what_was_used_pinned_or_held_since() {
    let (fixture, modules) = full_with_queue();
    fixture.store.sweep().unwrap();
    get(&fixture.reopen(), "10").unwrap();
    fixture.store.pin(&modules[1]).unwrap();
    fixture.store.hold(&modules[0].digest, &[], &[modules[2].digest]).unwrap();
    // A new scan would evict this module first, so its survival shows that the queue was used.
    fixture.age(&modules[29], 5000);
    for name in ["40", "41"] {
        put(&fixture.reopen(), name, &module(name)).unwrap();
    }
    assert_eq!(fixture.labels()[..4], ["10", "11", "12", "15"]);
    assert_eq!(
        ["records", "aliases", "leases"].map(|dir_name| fixture.files_in(dir_name).len()),
        [30; 3]
    );

    fs::write(fixture.dir.path().join("v1/eviction-queue"), "{\"modu").unwrap();
    fixture.put("42", &module("42")).unwrap();
    assert!(!modules[29].path.exists() && modules[5].path.exists());
}

#[test]
fn room_that_was_made_by_hand_is_used_before_anything_is_evicted() {
    let (fixture, [.., c]) = full([300, 200, 100]);
    // Older kernels take a directory's mtime from a clock that ticks only every few milliseconds.
    std::thread::sleep(Duration::from_millis(20));
    fs::remove_file(c.path).unwrap();
    fixture.put("d", &module("d")).unwrap();
    assert_eq!(fixture.labels(), ["a", "b", "d"]);
}
