//! The causes that errors expose through `source()`.

use std::{
    error::Error as _,
    fs,
    io::{self, Read},
};

use larder_cache::{Error, Name, Provenance};
use larder_testkit::wasm::{plugin, wat};

use crate::Fixture;

/// Returns the kind of the cause, after checking that the error does not show the secret.
#[track_caller]
fn cause_of(error: &Error) -> io::ErrorKind {
    let cause = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert!(!format!("{error} {error:?} {cause} {cause:?}").contains("hunter2"), "{error:?}");
    assert_eq!(error.to_string().matches(&cause.to_string()).count(), 1, "{error}");
    cause.kind()
}

#[test]
fn a_failed_write_has_the_system_error_as_its_cause() {
    let (fixture, name) = (Fixture::new(|_| {}), Name::new("https://a.example/?token=hunter2"));
    let staged = fixture.store.stage(&plugin("hunter2")[..]).unwrap();
    let record = fixture.dir.path().join(format!("v1/records/{}.json", name.key().hex()));
    fs::create_dir(record).unwrap();
    let error = fixture.store.commit(staged, &name, Provenance::default()).unwrap_err();
    assert_eq!(cause_of(&error), io::ErrorKind::IsADirectory);
}

#[test]
fn a_failed_read_has_the_error_of_the_reader_as_its_cause() {
    let fixture = Fixture::new(|_| {});
    let unreadable = fs::File::open(fixture.dir.path()).unwrap();
    let error = fixture.store.stage(plugin("hunter2").as_slice().chain(unreadable)).unwrap_err();
    assert!(matches!(error, Error::Read(_)));
    assert_eq!(cause_of(&error), io::ErrorKind::IsADirectory);
}

#[test]
fn an_invalid_module_has_no_cause_since_the_validator_quotes_its_names() {
    let module = wat(r#"(module (func (export "hunter2")) (func (export "hunter2")))"#);
    let error = Fixture::new(|_| {}).store.stage(&module[..]).unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }) && error.source().is_none(), "{error:?}");
}
