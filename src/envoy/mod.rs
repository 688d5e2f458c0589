//! Delivery to Envoy, through its extension config discovery service (ECDS).

mod fields;
mod messages;
mod resource;
mod rewrite;
pub(crate) mod snippet;
pub(crate) mod xds;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use self::{
    resource::{Resource, file_in},
    rewrite::Template,
};

/// What each name stands for now. A pending plugin is absent.
pub(crate) type Board = tokio::sync::watch::Sender<Resources>;
type Resources = BTreeMap<String, Arc<Resource>>;
