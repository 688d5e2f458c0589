//! Caches with thousands of modules, written without waiting for the disk.

use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use serde_json::json;

use crate::{digest, sha256, wasm};

/// Writes `count` images of `oci://registry.test/filler`, in the cache's v1 format. Each is tagged
/// with its number, and number 0 was used most recently, an hour ago. Returns their total size.
pub fn fill(cache: &Path, count: u64) -> u64 {
    let (root, scope) = (cache.join("v1"), "oci://registry.test/filler");
    for dir in ["modules", "records", "aliases", "leases"] {
        fs::create_dir_all(root.join(dir)).unwrap();
    }
    let (plugin, mut bytes) = (wasm::plugin("filler"), 0);
    for number in 0..count {
        let module = [&plugin[..], &wasm::section(0, format!("\x01n{number}").as_bytes())].concat();
        fs::write(root.join(format!("modules/{}.wasm", sha256(&module))), &module).unwrap();
        bytes += module.len() as u64;

        let (url, layer) = (format!("{scope}:{number}"), digest(&module));
        let manifest =
            json!({"layers": [{"digest": layer}], "padding": " ".repeat(500)}).to_string();
        let record =
            json!({"key": digest(&url), "label": url, "module": layer, "manifests": [manifest]});
        let path = root.join(format!("records/{}.json", sha256(&url)));
        fs::write(&path, record.to_string()).unwrap();
        for subject in [layer, digest(&manifest)] {
            let alias = sha256(format!("{}@{subject}", digest(scope)));
            fs::hard_link(&path, root.join(format!("aliases/{alias}.json"))).unwrap();
        }
        let lease =
            fs::File::create(root.join(format!("leases/{}.used", sha256(&module)))).unwrap();
        lease.set_len(1).unwrap();
        lease.set_modified(SystemTime::now() - Duration::from_secs(3600 + number)).unwrap();
    }
    bytes
}
