//! Damaged, deleted and unreadable files, and changes by other processes.

use std::{fs, os::unix::fs::PermissionsExt};

use larder_cache::{Digest, Name, Provenance};
use larder_testkit::{damage, sha256, wasm::plugin};

use crate::{Fixture, get, put};

#[test]
fn a_module_is_a_world_readable_read_only_file_named_by_its_digest() {
    let fixture = Fixture::new(|_| {});
    let module = fixture.put("a", &plugin("a")).unwrap();
    assert!(module.path.ends_with(format!("v1/modules/{}.wasm", sha256(plugin("a")))));
    assert_eq!(fs::metadata(&module.path).unwrap().permissions().mode() & 0o777, 0o444);
}

#[test]
fn damage_is_noticed_by_a_process_that_has_checked_the_file_and_by_a_new_one() {
    let fixture = Fixture::new(|_| {});
    for store in [fixture.store.clone(), fixture.reopen()] {
        let module = fixture.put("a", &plugin("a")).unwrap();
        damage(&module.path);
        assert_eq!(get(&store, "a"), None);
        assert!(!module.path.exists());
        assert_eq!(store.entries_of_lost(&module.digest).unwrap()[0].label, "a");
    }
}

#[test]
fn committing_again_repairs_damage_that_nobody_has_noticed() {
    let fixture = Fixture::new(|_| {});
    damage(fixture.put("a", &plugin("a")).unwrap().path);
    assert_eq!(fs::read(fixture.put("b", &plugin("a")).unwrap().path).unwrap(), plugin("a"));
}

#[test]
fn verify_reports_and_removes_what_is_damaged() {
    let fixture = Fixture::new(|_| {});
    let [good, bad, _] =
        ["good", "bad", "nameless"].map(|name| fixture.put(name, &plugin(name)).unwrap());
    damage(&bad.path);
    damage(
        fixture.dir.path().join(format!("v1/records/{}.json", Name::new("nameless").key().hex())),
    );
    assert_eq!(get(&fixture.store, "nameless"), None);

    let found = fixture.store.verify().unwrap();
    assert!(found.intact.contains(&good));
    assert_eq!((found.damaged, found.damaged_records), (vec![bad], 1));
    let again = fixture.store.verify().unwrap();
    assert_eq!((again.intact.len(), again.damaged.len(), again.damaged_records), (2, 0, 0));
}

#[test]
fn changes_by_another_process_show_at_once() {
    let fixture = Fixture::new(|_| {});
    let other = fixture.reopen();
    for label in ["v1", "v2", "v1"] {
        put(&other, "a", &plugin(label)).unwrap();
        assert_eq!(get(&fixture.store, "a"), Some(plugin(label)));
    }
    other.forget(&other.entry(&Name::new("a")).unwrap()).unwrap();
    assert_eq!(get(&fixture.store, "a"), None);
}

#[test]
fn a_deleted_directory_comes_back() {
    let fixture = Fixture::new(|_| {});
    fixture.put("a", &plugin("a")).unwrap();
    fs::remove_dir_all(fixture.dir.path()).unwrap();
    assert_eq!(get(&fixture.store, "a"), None);
    fixture.put("a", &plugin("a")).unwrap();
    assert_eq!(get(&fixture.store, "a"), Some(plugin("a")));
}

#[test]
fn pruning_removes_leftovers_but_not_files_in_use_or_unknown_files() {
    let fixture = Fixture::new(|_| {});
    let (staged, download_lock) = (
        fixture.store.stage(&plugin("a")[..]).unwrap(),
        fixture.store.try_lock_download(&Digest::of("live")).unwrap(),
    );
    let root = fixture.dir.path().join("v1");
    let leftovers = [root.join("tmp/killed"), root.join(format!("claims/{}.lock", sha256("dead")))];
    let unknown = root.join("modules/README");
    leftovers.iter().chain([&unknown]).for_each(|path| fs::write(path, "x").unwrap());

    fixture.reopen().prune(None).unwrap();
    assert!(leftovers.iter().all(|path| !path.exists()) && unknown.exists());
    assert!(fixture.reopen().try_lock_download(&Digest::of("live")).unwrap().is_none());
    fixture.store.commit(staged, &Name::new("a"), Provenance::default()).unwrap();
    drop(download_lock);
    assert!(fixture.files_in("claims").is_empty());
}

#[test]
fn a_download_lock_has_one_holder_at_a_time() {
    let (fixture, key, times_locked) =
        (Fixture::new(|_| {}), Digest::of("key"), std::sync::Mutex::new(0));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let store = fixture.reopen();
                for _download_lock in
                    (0..1000).filter_map(|_| store.try_lock_download(&key).unwrap())
                {
                    let mut count = times_locked.try_lock().unwrap();
                    std::thread::yield_now();
                    *count += 1;
                }
            });
        }
    });
    assert!(times_locked.into_inner().unwrap() > 0);
}

#[test]
fn digests_parse_in_every_spelling() {
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..200 {
        let digest = Digest::of(rng.u64(..).to_le_bytes());
        for text in [
            digest.hex(),
            digest.to_string(),
            digest.to_string().to_uppercase(),
            format!(" {digest}\r\n"),
        ] {
            assert_eq!(text.parse::<Digest>().unwrap(), digest);
        }
        let hex = digest.hex();
        for text in [
            hex[..rng.usize(..64)].to_owned(),
            format!("{hex}0"),
            format!("sha512:{hex}"),
            format!("../{}", &hex[3..]),
            format!("é{}", &hex[2..]),
        ] {
            assert!(text.parse::<Digest>().is_err(), "{text}");
        }
    }
}

#[test]
fn a_range_is_read_only_while_the_whole_is_intact() {
    let (fixture, bytes) = (Fixture::new(|_| {}), plugin("v1"));
    let module = fixture.put("a", &bytes).unwrap();
    let read = |range| fixture.store.read(&module.digest, range).unwrap();
    assert_eq!(read(3..9).unwrap(), bytes[3..9]);
    assert_eq!(read(9..u64::MAX).unwrap(), bytes[9..]);
    assert_eq!(read(9000..9001).unwrap(), b"");
    damage(&module.path);
    assert_eq!(read(3..9), None);
}

#[test]
fn a_file_that_cannot_be_read_is_reported_and_never_removed() {
    let fixture = Fixture::new(|_| {});
    let (store, root) = (&fixture.store, fixture.dir.path().join("v1"));
    let [a, b] = ["a", "b"].map(|name| fixture.put(name, &plugin(name)).unwrap());
    fixture.put("twin", &plugin("a")).unwrap();
    let record = root.join(format!("records/{}.json", sha256("a")));
    let evidence = root.join(format!("evidence/{}.json", sha256("evidence")));
    fs::write(root.join(format!("records/{}.json", sha256("damaged"))), "{").unwrap();
    // A link to a directory makes an unreadable file even for root. The store could still remove
    // the link, so the test would notice a removal.
    let directory = root.join("directory");
    fs::create_dir(&directory).unwrap();
    fs::File::open(&directory).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let unreadable = [&record, &evidence, &b.path];
    for path in unreadable {
        let _ = fs::remove_file(path);
        std::os::unix::fs::symlink(&directory, path).unwrap();
    }

    let found = store.verify().unwrap();
    assert_eq!((found.damaged.len(), found.damaged_records, found.unreadable.len()), (0, 1, 2));
    assert!(found.unreadable[1].contains(record.to_str().unwrap()), "{found:?}");
    assert_eq!(get(store, "b"), None);
    store.prune(None).unwrap();
    assert!(store.forget(&store.entry(&Name::new("twin")).unwrap()).is_err());
    assert!(unreadable.iter().all(|path| path.is_symlink()) && a.path.exists());
    fixture.put("b", &plugin("b")).unwrap();
    assert_eq!(get(store, "b"), Some(plugin("b")));
}
