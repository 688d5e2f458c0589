//! Simulates what a kubelet keeps on disk: images and volumes.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::ApiServer;
use crate::{items, process::run, secrets, unbase64};

/// A node with larder's image, and the API server of its cluster.
pub struct Node {
    pub api: ApiServer,
    pub(super) dir: TempDir,
}

impl Node {
    /// `larder` is the binary to put in the image.
    pub fn start(larder: &str) -> Self {
        let node = Self { api: ApiServer::start(), dir: TempDir::new().unwrap() };
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/image-root");
        run(Command::new(script).arg(larder).arg(node.in_image("/")));
        // The controller manager would make these two.
        let default = json!({"metadata": {"name": "default"}});
        node.api.create(&format!("{TEAM}/serviceaccounts"), default);
        let data = json!({"ca.crt": node.api.authority.pem()});
        let authority = json!({"metadata": {"name": "kube-root-ca.crt"}, "data": data});
        node.api.create(&format!("{TEAM}/configmaps"), authority);
        node
    }

    /// Where a file of larder's image is.
    pub fn in_image(&self, path: &str) -> PathBuf {
        below(&self.dir.path().join("image"), path)
    }

    /// Creates or updates a volume of the pod `spec` in `dir`, and returns where it is.
    #[track_caller]
    pub(super) fn volume(
        &self,
        volume: &Value,
        spec: &Value,
        dir: PathBuf,
        translate: impl Fn(&str) -> String,
    ) -> PathBuf {
        let on_host = volume["hostPath"]["path"].as_str();
        let dir = on_host.map_or(dir, |path| below(&self.dir.path().join("host"), path));
        fs::create_dir_all(&dir).unwrap();
        if on_host.is_none() && !volume["emptyDir"].is_object() {
            let sources = match items(&volume["projected"]["sources"]) {
                [] => std::slice::from_ref(volume),
                sources => sources,
            };
            let files: Vec<_> = sources.iter().flat_map(|it| self.files(it, spec)).collect();
            let files = files.iter().map(|(name, text)| (name.as_str(), translate(text)));
            secrets::mount(&dir, &files.collect::<Vec<_>>());
        }
        dir
    }

    #[track_caller]
    fn files(&self, source: &Value, spec: &Value) -> Vec<(String, String)> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let data = |kind: &str, name: &Value, is_optional: bool| {
            let reply =
                self.api.send("GET", &format!("{TEAM}/{kind}/{}", text(name)), &Value::Null);
            assert!(reply.status == 200 || is_optional, "{}", reply.text());
            let data = reply.json()["data"].as_object().cloned().unwrap_or_default();
            data.into_iter().map(|(key, value)| (key, text(&value)))
        };
        if let Some(map) = source.get("configMap") {
            data("configmaps", &map["name"], false).collect()
        } else if let Some(secret) = source.get("secret") {
            let data = data("secrets", &secret["secretName"], secret["optional"] == true);
            data.map(|(key, value)| (key, String::from_utf8(unbase64(&value)).unwrap())).collect()
        } else if let Some(token) = source.get("serviceAccountToken") {
            vec![(text(&token["path"]), self.api.token(&text(&spec["serviceAccountName"])))]
        } else {
            let field = &source["downwardAPI"]["items"][0];
            assert_eq!(field["fieldRef"]["fieldPath"], "metadata.namespace", "{source}");
            vec![(text(&field["path"]), "team".into())]
        }
    }
}

pub(super) fn below(root: &Path, absolute: &str) -> PathBuf {
    root.join(absolute.trim_start_matches('/'))
}

pub(super) const TEAM: &str = "/api/v1/namespaces/team";
