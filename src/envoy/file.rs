//! Delivery through the files that Envoy's `path_config_source` watches. All of this blocks.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::json;

use super::{Resource, messages::EXTENSION_CONFIG, version_info};
use crate::plugins::VersionLabel;

impl Resource {
    /// Replaces the file by a rename, which is all that Envoy notices.
    pub(crate) fn write_to(&self, dir: &Path) -> io::Result<()> {
        let resource =
            json!({"@type": EXTENSION_CONFIG, "name": self.name, "typed_config": self.filter});
        let version = version_info::of(self, []);
        let text = format!("{:#}\n", json!({"version_info": version, "resources": [resource]}));
        let path = file_in(dir, &self.name);
        if fs::read(&path).is_ok_and(|old| old == text.as_bytes()) {
            return Ok(());
        }
        fs::create_dir_all(dir)?;
        let draft = dir.join(format!(".{}.new", self.name));
        let mut file = File::create(&draft)?;
        file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
        fs::rename(draft, path)
    }
}

pub(crate) fn file_in(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.json"))
}

/// The version that a plugin's file names, and that an Envoy which reads the file presumably runs.
pub(crate) fn label_in_file(dir: &Path, name: &str) -> Option<VersionLabel> {
    #[derive(Deserialize)]
    struct Response {
        version_info: String,
    }
    let file: Response = serde_json::from_slice(&fs::read(file_in(dir, name)).ok()?).ok()?;
    version_info::label_of(&file.version_info, name)
}
