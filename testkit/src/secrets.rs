//! Builds Kubernetes Secrets, kubeconfigs and scripts that act as credential helpers.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Map, Value, json};

/// The keys and values of a Secret.
pub type Keys = Vec<(&'static str, String)>;

pub fn pull_keys(host: &str, password: &str) -> Keys {
    vec![(".dockerconfigjson", crate::docker_config(host, password))]
}

pub fn tls_keys(client: &crate::certs::Identity, authority: &crate::certs::Identity) -> Keys {
    vec![
        ("tls.crt", client.pem()),
        ("tls.key", client.key.serialize_pem()),
        ("ca.crt", authority.pem()),
    ]
}

/// A Secret as the API has it, with the type that its keys suggest.
pub fn object(name: &str, keys: &Keys) -> Value {
    let data: Map<_, _> =
        keys.iter().map(|(key, value)| (key.to_string(), STANDARD.encode(value).into())).collect();
    let kind = match keys.first().map(|(key, _)| *key) {
        Some(".dockerconfigjson") => "kubernetes.io/dockerconfigjson",
        Some(".dockercfg") => "kubernetes.io/dockercfg",
        Some("tls.crt") => "kubernetes.io/tls",
        _ => "Opaque",
    };
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": kind, "data": data})
}

/// Writes or updates a mounted Secret as kubelet does: a new folder, and a swap of `..data`.
pub fn mount(dir: &Path, keys: &[(&str, String)]) {
    let (old, new) = (fs::canonicalize(dir.join("..data")), format!("..{}", fastrand::u64(..)));
    fs::create_dir_all(dir.join(&new)).unwrap();
    for (key, value) in keys {
        fs::write(dir.join(&new).join(key), value).unwrap();
    }
    symlink(&new, dir.join("..data_tmp")).unwrap();
    fs::rename(dir.join("..data_tmp"), dir.join("..data")).unwrap();
    for (key, _) in keys {
        let _ = symlink(Path::new("..data").join(key), dir.join(key));
    }
    old.into_iter().for_each(|old| fs::remove_dir_all(old).unwrap());
}

/// A shell script that notes its arguments and input in `<path>.calls`, and then runs `body`.
pub fn script(path: &Path, body: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let draft = path.with_extension("draft");
    fs::write(&draft, format!("#!/bin/sh\necho \"$* $(cat)\" >>\"$0.calls\"\n{body}\n")).unwrap();
    // A file that this process wrote may still be open in another test's child, and then cannot run.
    crate::process::run(std::process::Command::new("cp").args([&draft, path]));
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// The calls that a [`script`] has recorded.
pub fn calls(script: &Path) -> Vec<String> {
    fs::read_to_string(script.with_extension("calls"))
        .unwrap_or_default()
        .lines()
        .map(Into::into)
        .collect()
}

pub fn kubeconfig(server: &str, authority: Option<&Path>, token: &str) -> String {
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": server, "certificate-authority": authority}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "team"}}],
    })
    .to_string()
}
