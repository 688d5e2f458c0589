//! What this crate needs from the code that speaks a proxy's protocol.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use crate::model::{FilterSlot, Publication, Settings, Template, TemplateSettings, VersionLabel};

/// Encodes filters for a proxy, and hands them to it.
pub trait Delivery: Send + Sync {
    /// Encodes the filter that runs `code` with `settings`.
    fn encode_plugin(&self, name: &str, code: ModuleCode, settings: &Settings) -> Vec<u8>;

    /// Encodes the stand-in, which is the filter for a plugin that has no version to run. It denies
    /// or passes all traffic, as the fail strategy says.
    fn encode_stand_in(&self, name: &str, slot: FilterSlot) -> Vec<u8>;

    /// Reads a relayed plugin's settings. Returns `None` if the template is no Wasm filter.
    fn read_template(&self, template: &Template) -> Option<TemplateSettings>;

    /// Offers a filter to the proxies that subscribe to the plugin `key`.
    fn publish(&self, key: &str, publication: Arc<Publication>);

    /// Stops offering anything for the plugin `key`.
    fn remove(&self, key: &str);

    /// Makes all streams check again what they should send, though no publication has changed.
    fn wake_streams(&self);

    /// The contents of the filter file for a publication.
    fn file_json(&self, publication: &Publication) -> serde_json::Value;

    /// Reads the filter file of the plugin `name`, unless it is missing or damaged. This blocks.
    fn read_file(&self, path: &Path, name: &str) -> Option<FileContents>;
}

/// Where Envoy finds a module. It is never a URL, because requests bypass a plugin while Envoy
/// downloads it.
pub enum ModuleCode {
    /// In a local file.
    File(PathBuf),
    /// Inside the filter.
    Inline(Vec<u8>),
}

/// What a filter file names, which is presumably what an Envoy that reads the file runs.
pub struct FileContents {
    /// `None` for the stand-in.
    pub label: Option<VersionLabel>,
    /// `None` if the filter loads no file.
    pub module: Option<PathBuf>,
}
