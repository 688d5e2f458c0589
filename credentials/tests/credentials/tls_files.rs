//! Certificates and keys in PEM files.

use std::{fs, time::UNIX_EPOCH};

use larder_credentials::TlsFiles;
use larder_testkit::certs::{Identity, expired};

#[test]
fn certificates_load_however_they_were_pasted() {
    let (dir, authority) = (tempfile::tempdir().unwrap(), Identity::authority());
    let load = |text: &str| {
        fs::write(dir.path().join("ca.crt"), text).unwrap();
        TlsFiles::new(Some(dir.path().join("ca.crt")), None, None)
            .reload()
            .map_err(|error| error.to_string())
    };
    let pem = authority.pem();
    for text in [
        pem.clone(),
        format!("\u{feff}{}", pem.replace('\n', "\r\n")),
        format!("# Ours\n  {}", pem.replace('\n', " \n  ")),
    ] {
        let loaded = load(&text).unwrap();
        assert!(
            loaded
                .value()
                .unwrap()
                .authorities()
                .unwrap()
                .certificates()
                .eq([&authority.certificate.der()[..]])
        );
    }
    for (text, problem) in [
        (&authority.key.serialize_pem()[..], "no PEM certificate"),
        (&pem[..100], "cut short"),
        ("", "is empty"),
    ] {
        let message = load(text).err().unwrap();
        assert!(message.contains("ca.crt") && message.contains(problem), "{message}");
    }
}

#[test]
fn a_pair_that_is_replaced_file_by_file_is_never_seen_half_done() {
    let (dir, authority) = (tempfile::tempdir().unwrap(), Identity::authority());
    let (old, new) = (authority.issue("old", expired), authority.issue("new", |_| {}));
    let (certificate, key) = (dir.path().join("client.crt"), dir.path().join("client.key"));
    let files = TlsFiles::new(None, Some(certificate.clone()), Some(key.clone()));
    let identity =
        || files.reload().map(|loaded| loaded.value().unwrap().identity().unwrap().clone());

    fs::write(&certificate, old.pem()).unwrap();
    fs::write(&key, new.key.serialize_pem()).unwrap();
    assert!(
        identity()
            .unwrap_err()
            .to_string()
            .contains("client.key does not belong to the certificate")
    );
    fs::write(&key, old.key.serialize_pem()).unwrap();
    let first = identity().unwrap();
    assert_eq!(first.expiry().duration_since(UNIX_EPOCH).unwrap().as_secs(), 978_307_200);

    fs::remove_file(&certificate).unwrap();
    assert_eq!(identity().unwrap(), first);
    fs::write(&certificate, new.pem()).unwrap();
    assert_eq!(identity().unwrap(), first);
    fs::write(&key, new.key.serialize_pem()).unwrap();
    assert_ne!(identity().unwrap(), first);
}

#[test]
fn a_damaged_key_is_never_quoted() {
    let (dir, client) = (tempfile::tempdir().unwrap(), Identity::authority());
    let (path, key) = (dir.path().join("both.pem"), client.key.serialize_pem());
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..500 {
        let mut text = format!("{key}{}", client.pem());
        let at = rng.usize(..text.len());
        text.replace_range(at..=at, rng.choice(["A", "/", "-", "\n", "=", "é", ""]).unwrap());
        fs::write(&path, text).unwrap();
        let loaded = TlsFiles::new(None, Some(path.clone()), Some(path.clone())).reload();
        let shown = format!("{:?}", loaded.map(|loaded| loaded.value().cloned()));
        assert!(
            key.lines().filter(|line| line.len() == 64).all(|line| !shown.contains(&line[30..50])),
            "{shown}"
        );
    }
}
