//! Helpers for tests and examples. They panic on failure, and are not published.
#![allow(missing_docs)]

pub mod archive;
pub mod cases;
pub mod certs;
pub mod client;
pub mod fuzz;
pub mod large_cache;
mod ports;
pub mod process;
pub mod real;
pub mod registry;
pub mod secrets;
pub mod server;
pub mod signing;
pub mod sigstore;
pub mod wasm;
pub mod xds;

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use sha2::{Digest, Sha256};

pub const USER: &str = "ci";
pub const PASSWORD: &str = "correct:horse battery";

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    format!("sha256:{}", sha256(bytes))
}

pub fn unbase64(text: &str) -> Vec<u8> {
    STANDARD.decode(text).unwrap()
}

/// The `Authorization` header for [`USER`].
pub fn basic(password: &str) -> String {
    format!("Basic {}", STANDARD.encode(format!("{USER}:{password}")))
}

pub fn docker_config(host: &str, password: &str) -> String {
    serde_json::json!({"auths": {host: {"auth": basic(password)["Basic ".len()..]}}}).to_string()
}

/// Polls until `ready` gives a value. The deadline only ends a test that hangs.
#[track_caller]
pub fn eventually<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Every file below `dir`, sorted.
pub fn files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    found.sort();
    found
}

/// Flips a bit in a read-only file, and keeps its size and mtime.
pub fn damage(path: impl AsRef<Path>) {
    use std::os::unix::fs::PermissionsExt;
    let path = path.as_ref();
    let modified = fs::metadata(path).unwrap().modified().unwrap();
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    // Older kernels stamp files with a clock that ticks every few milliseconds.
    thread::sleep(Duration::from_millis(20));
    fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
    // Write and set the time through one handle, since a sidecar may delete the file once it
    // changes.
    let mut file = fs::File::options().write(true).open(path).unwrap();
    std::io::Write::write_all(&mut file, &bytes).unwrap();
    file.set_modified(modified).unwrap();
}

/// Makes it look as if a module was last used `seconds` ago.
pub fn age(cache: &Path, sha256: &str, seconds: u64) {
    let path = cache.join(format!("v1/leases/{sha256}.used"));
    // A module that was only pulled for a plugin has no lease yet.
    let lease = fs::File::create(path).unwrap();
    // A lease with no reading of the monotonic clock in it is judged by its mtime alone.
    lease.set_len(1).unwrap();
    lease.set_modified(std::time::SystemTime::now() - Duration::from_secs(seconds)).unwrap();
}

/// The items of a JSON array, and none if it is absent.
pub fn items(list: &serde_json::Value) -> &[serde_json::Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
