//! Delivery to Envoy, through its extension config discovery service (ECDS).

mod fields;
mod file;
mod messages;
mod resource;
mod rewrite;
pub(crate) mod snippet;
mod version_info;
pub(crate) mod xds;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use self::{
    file::{FileContents, file_in},
    resource::{ModuleCode, Resource},
    rewrite::Template,
};

/// What each name stands for now. A pending plugin is absent.
pub(crate) type Board = tokio::sync::watch::Sender<Resources>;
type Resources = BTreeMap<String, Arc<Resource>>;
