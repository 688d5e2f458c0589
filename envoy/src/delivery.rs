//! The [`Delivery`] through which `larder-plugins` builds filters and publishes them to Envoy.

use std::{path::Path, sync::Arc};

use larder_plugins::{
    Delivery, FileContents, FilterSlot, ModuleCode, Publication, Settings, Template,
    TemplateSettings,
};

use crate::{
    filter::{encode, rewrite::template},
    xds::{SnapshotSender, file},
};

/// Encodes plugins as Envoy filters, and holds the published ones for the gRPC streams.
///
/// Clones share the published filters.
#[derive(Clone, Default)]
pub struct EnvoyDelivery {
    pub(crate) snapshot: SnapshotSender,
}

impl Delivery for EnvoyDelivery {
    fn encode_plugin(&self, name: &str, code: ModuleCode, settings: &Settings) -> Vec<u8> {
        encode::plugin(name, code, settings)
    }

    fn encode_stand_in(&self, name: &str, slot: FilterSlot) -> Vec<u8> {
        encode::stand_in(name, slot)
    }

    fn read_template(&self, template: &Template) -> Option<TemplateSettings> {
        template::settings(template)
    }

    fn publish(&self, key: &str, publication: Arc<Publication>) {
        self.snapshot.send_if_modified(|snapshot| {
            let has_changed = snapshot.get(key) != Some(&publication);
            if has_changed {
                snapshot.insert(key.to_owned(), publication);
            }
            has_changed
        });
    }

    fn remove(&self, key: &str) {
        self.snapshot.send_if_modified(|snapshot| snapshot.remove(key).is_some());
    }

    fn wake_streams(&self) {
        self.snapshot.send_modify(|_| {});
    }

    fn file_json(&self, publication: &Publication) -> serde_json::Value {
        file::to_json(publication)
    }

    fn read_file(&self, path: &Path, name: &str) -> Option<FileContents> {
        file::read(path, name)
    }
}
