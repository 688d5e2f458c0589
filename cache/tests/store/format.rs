//! The files of format v1, written out literally. Every later release must pass these tests
//! unchanged.

use std::fs;

use larder_cache::{Digest, Name, Provenance};
use larder_testkit::{digest, sha256};

use crate::Fixture;

#[test]
fn a_v1_cache_opens_whole() {
    let fixture = Fixture::new(|_| {});
    let (url, scope, module) =
        ("oci://registry.example/auth:v1", "oci://registry.example/auth", b"\0asm\x01\0\0\0");
    let record = format!(
        r#"{{"key":"{}","label":"{url}","module":"{}","manifests":["an index","a manifest"],
            "etag":"\"e\"","lastModified":null,"version":"7"}}"#,
        digest(url),
        digest(module),
    );
    let alias = sha256(format!("{}@{}", digest(scope), digest("a manifest")));
    for (path, contents) in [
        (format!("modules/{}.wasm", sha256(module)), &module[..]),
        (format!("records/{}.json", sha256(url)), record.as_bytes()),
        (format!("aliases/{alias}.json"), record.as_bytes()),
        (format!("pins/{}.pin", sha256(module)), b""),
    ] {
        let path = fixture.dir.path().join("v1").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    let name = Name::new(url).scoped(scope);
    let entry = fixture.store.entry(&name).unwrap();
    assert_eq!(
        (entry.index, entry.manifest),
        (Some(Digest::of("an index")), Some(Digest::of("a manifest")))
    );
    assert_eq!((entry.etag.as_deref(), entry.version.as_deref()), (Some("\"e\""), Some("7")));
    assert_eq!(
        fixture.store.entry_by_digest(&name, &Digest::of("a manifest")),
        Some(entry.clone())
    );
    assert_eq!(fixture.store.module(&entry.module).unwrap().unwrap().size, 8);
    assert!(fixture.store.list().unwrap()[0].pinned);
}

#[test]
fn v1_evidence_is_read_and_goes_only_when_no_entry_has_its_subject() {
    let fixture = Fixture::new(|_| {});
    let (name, store) = (Name::new("url").scoped("scope"), &fixture.store);
    let mut provenance = Provenance::default();
    provenance.manifests = vec!["in use".into()];
    store.commit(store.stage(&b"\0asm\x01\0\0\0"[..]).unwrap(), &name, provenance).unwrap();
    for subject in ["in use", "orphan"].map(digest) {
        let key = sha256(format!("{}@{subject}", digest("scope")));
        let path = fixture.dir.path().join(format!("v1/evidence/{key}.json"));
        fs::write(&path, format!(r#"{{"subject":"{subject}","documents":["a","b"]}}"#)).unwrap();
        fs::File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    store.keep_evidence(&name, Digest::of("on its way"), Vec::new()).unwrap();

    let counts = || {
        ["in use", "orphan", "on its way"]
            .map(|it| store.evidence(&name, &Digest::of(it)).map(|all| all.len()))
    };
    assert_eq!(counts(), [Some(2), Some(2), Some(0)]);
    store.prune(None).unwrap();
    assert_eq!(counts(), [Some(2), None, Some(0)]);
    assert_eq!(store.evidence(&Name::new("elsewhere"), &Digest::of("in use")), None);
}
