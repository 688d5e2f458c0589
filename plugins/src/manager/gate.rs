//! Tells the gate what it may serve.

use std::{collections::BTreeMap, sync::Arc};

use super::Plugins;
use crate::model::{GateOffer, Status};

/// What the gate knows of one plugin. It holds nothing of the plugin's settings or messages.
#[derive(Clone, Default)]
pub struct GateEntry {
    /// The modules that may be pulled.
    pub offer: Arc<GateOffer>,
    /// Whether nothing may be pulled, and attempts at a first version or at a replacement are under way.
    pub is_pending: bool,
    /// Whether the first attempts at the present declaration have ended.
    pub has_tried_all: bool,
    /// The code of the plugin's error, if it has one.
    pub code: Option<String>,
}

impl Plugins {
    /// Returns the declared plugin with this name in any letter case, since the names in a registry
    /// are lower case.
    pub fn gate_entry(&self, name: &str) -> Option<GateEntry> {
        let all = self.startup.statuses.borrow();
        let status = find_declared(&all, name)?;
        Some(GateEntry {
            offer: status.gate_offer.clone(),
            is_pending: status.gate_offer.current.is_none() && !status.has_tried_all,
            has_tried_all: status.has_tried_all,
            code: status.code.clone(),
        })
    }
}

fn find_declared<'a>(all: &'a BTreeMap<String, Status>, name: &str) -> Option<&'a Status> {
    let other_case =
        || all.values().find(|it| it.is_declared && it.name.eq_ignore_ascii_case(name));
    all.get(name).filter(|status| status.is_declared).or_else(other_case)
}
