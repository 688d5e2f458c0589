//! Delivery to Envoy, through its extension config discovery service (ECDS).

mod messages;
mod resource;
pub(crate) mod snippet;
pub(crate) mod xds;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use self::resource::{Resource, file_in};

/// What each name stands for now. A pending plugin is absent.
pub(crate) type Board = tokio::sync::watch::Sender<BTreeMap<String, Arc<Resource>>>;
