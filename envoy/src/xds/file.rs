//! Delivery through the files that Envoy's `path_config_source` watches. All of this blocks.

use std::{
    fs::{self, File},
    io::{self, BufReader},
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::json;

use super::{Resource, messages::EXTENSION_CONFIG, version_info};
use crate::{json_file, plugins::VersionLabel};

impl Resource {
    /// Replaces the file by a rename, which is all that Envoy notices.
    pub(crate) fn write_to(&self, dir: &Path) -> io::Result<()> {
        let mut response = json!({
            "version_info": version_info::of(self, []),
            "resources": [{"@type": EXTENSION_CONFIG, "name": self.name}],
        });
        response["resources"][0]["typed_config"] = self.filter();
        let (path, draft) = (file_in(dir, &self.name), dir.join(format!(".{}.new", self.name)));
        if !json_file::holds(&path, &response) {
            json_file::write(File::create(&draft)?, &response)?;
            fs::rename(draft, path)?;
        }
        Ok(())
    }
}

pub(crate) fn file_in(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.json"))
}

/// What a plugin's file names, and what an Envoy that reads the file presumably runs.
pub(crate) struct FileContents {
    version_info: String,
    /// `None` if the filter loads no file.
    pub(crate) module: Option<PathBuf>,
}

impl FileContents {
    pub(crate) fn read(path: &Path) -> Option<Self> {
        /// Each step on the way to the module's path. The settings, which may be large, are skipped.
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Step {
            version_info: String,
            resources: Vec<Step>,
            #[serde(alias = "config", alias = "vm_config", alias = "code", alias = "local")]
            typed_config: Option<Box<Step>>,
            filename: Option<PathBuf>,
        }
        let file: Step = serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()?;
        let steps = std::iter::successors(file.resources.first(), |it| it.typed_config.as_deref());
        let module = steps.last().and_then(|step| step.filename.clone());
        Some(Self { version_info: file.version_info, module })
    }

    pub(crate) fn label(&self, name: &str) -> Option<VersionLabel> {
        version_info::label_of(&self.version_info, name)
    }
}
