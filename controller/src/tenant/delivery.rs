//! Tells the controller when a plugin's status has changed.

use std::{collections::HashMap, path::Path, sync::Arc};

use kube::runtime::reflector::ObjectRef;
use larder_plugins::{
    Delivery, FileContents, FilterSlot, ModuleCode, Publication, Settings, Template,
    TemplateSettings,
};
use parking_lot::Mutex;
use serde_json::Value;

use crate::{
    cluster::Triggers,
    resource::{Plugin, Resource},
};

/// The mesh builds its own filters, so this encodes none. To publish is to have the plugin's
/// resource reconciled.
pub(crate) struct TriggerDelivery {
    triggers: Triggers,
    /// The resource of each plugin, by the plugin's name.
    pub(crate) owners: Mutex<HashMap<String, ObjectRef<Resource>>>,
}

impl TriggerDelivery {
    pub(super) fn new(triggers: Triggers) -> Self {
        Self { triggers, owners: Mutex::default() }
    }
}

impl Delivery for TriggerDelivery {
    fn encode_plugin(&self, _: &str, _: ModuleCode, _: &Settings) -> Vec<u8> {
        Vec::new()
    }

    fn encode_stand_in(&self, _: &str, _: FilterSlot) -> Vec<u8> {
        Vec::new()
    }

    fn read_template(&self, template: &Template) -> Option<TemplateSettings> {
        Some(TemplateSettings {
            plugin: Plugin::read_template(template)?,
            host_variables: Vec::new(),
        })
    }

    fn publish(&self, key: &str, _: Arc<Publication>) {
        if let Some(owner) = self.owners.lock().get(key) {
            let _ = self.triggers.send(owner.clone());
        }
    }

    fn remove(&self, _: &str) {}

    fn wake_streams(&self) {}

    fn file_json(&self, _: &Publication) -> Value {
        Value::Null
    }

    fn read_file(&self, _: &Path, _: &str) -> Option<FileContents> {
        None
    }
}
