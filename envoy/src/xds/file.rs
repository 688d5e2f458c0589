//! The format of the files that Envoy's `path_config_source` watches: a discovery response as JSON.

use std::{
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
};

use larder_plugins::{FileContents, Publication};
use serde::Deserialize;
use serde_json::{Value, json};

use super::version_info::{self, Labels};
use crate::{filter::composite, proto::messages::EXTENSION_CONFIG};

pub(crate) fn to_json(publication: &Publication) -> Value {
    let mut response = json!({
        "version_info": version_info::of(publication),
        "resources": [{"@type": EXTENSION_CONFIG, "name": publication.name}],
    });
    // `json!` would copy the filter, whose settings may take megabytes.
    response["resources"][0]["typed_config"] = composite::to_json(publication);
    response
}

/// Reads which version and which module the file of the plugin `name` refers to. This blocks.
pub(crate) fn read(path: &Path, name: &str) -> Option<FileContents> {
    /// Any of the nested objects that lead to the module's path. The plugin's settings, which may
    /// be large, are skipped.
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Level {
        version_info: String,
        #[serde(alias = "matchers")]
        resources: Vec<Level>,
        #[serde(alias = "config", alias = "vm_config", alias = "code", alias = "local")]
        #[serde(
            alias = "xds_matcher",
            alias = "matcher_list",
            alias = "on_match",
            alias = "action"
        )]
        typed_config: Option<Box<Level>>,
        filename: Option<PathBuf>,
    }
    let file: Level = serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()?;
    let levels = std::iter::successors(Some(&file), |it| {
        it.typed_config.as_deref().or(it.resources.first())
    });
    Some(FileContents {
        label: Labels::parse([file.version_info.as_str()]).get(name),
        module: levels.last().and_then(|level| level.filename.clone()),
    })
}
