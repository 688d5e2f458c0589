//! Finds the module in what was downloaded, going by the bytes and not by their label.
//!
//! Archives are read and never unpacked: an entry's name is never a path on disk.

mod archive;
mod format;
mod layer;
mod search;
mod shadow;

pub(crate) use self::{
    archive::normalised,
    format::is_html,
    layer::{Layer, LayerReader, Role},
    search::Search,
};
