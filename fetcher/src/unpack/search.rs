//! Chooses the module among the files of all layers, which come topmost first.
//!
//! `plugin.wasm` at the root wins, then a lone `plugin.wasm` in a folder, then
//! a lone `*.wasm`.

use std::sync::Arc;

use larder_cache::{Staged, Store};

use super::{Layer, LayerReader, LayerRole, layer::ReadBudget, whiteouts::Whiteouts};
use crate::error::{Code, Error, printable};

pub(crate) struct ModuleSearch {
    store: Store,
    whiteouts: Arc<Whiteouts>,
    budget: ReadBudget,
    found: FoundFiles,
    /// Candidates that lost to a higher layer. Dropping a staged file blocks, so they are kept
    /// until `finish`.
    outranked: Vec<(String, Candidate)>,
}

impl ModuleSearch {
    pub(crate) fn new(store: &Store) -> Self {
        Self {
            store: store.clone(),
            whiteouts: Arc::default(),
            budget: ReadBudget::new(store),
            found: FoundFiles::default(),
            outranked: Vec::new(),
        }
    }

    /// A reader for the next layer down.
    pub(crate) fn reader(&self, role: LayerRole) -> LayerReader {
        LayerReader {
            store: self.store.clone(),
            role,
            above: self.whiteouts.clone(),
            budget: self.budget,
        }
    }

    pub(crate) fn add(&mut self, layer: Layer) {
        Arc::make_mut(&mut self.whiteouts).extend(layer.whiteouts);
        self.budget = layer.budget;
        for (ours, theirs) in self.found.ranks.iter_mut().zip(layer.found.ranks) {
            ours.names.append(theirs.names);
            match ours.first {
                None => ours.first = theirs.first,
                Some(_) => self.outranked.extend(theirs.first),
            }
        }
        self.found.others.append(layer.found.others);
    }

    /// Whether no lower layer can change the choice.
    pub(crate) fn is_decided(&self) -> bool {
        matches!(self.found.ranks[0].first, Some((_, Candidate::File(_))))
    }

    /// Returns the chosen module, or says why there is none. This blocks.
    pub(crate) fn finish(self) -> Result<Staged, Error> {
        let refuse = |problem: String| {
            Err(Error::new(Code::NoModule, format!("finding the module: {problem}")))
        };
        let FoundFiles { ranks, others } = self.found;
        let mut ranks = ranks.into_iter().filter(|rank| rank.names.count > 0);
        let Some(best) = ranks.next() else {
            return refuse(format!(
                "there is no plugin.wasm or other *.wasm; it holds {}",
                others.show()
            ));
        };
        match best.first.filter(|_| best.names.count == 1) {
            Some((_, Candidate::File(staged))) => staged,
            Some((path, Candidate::Link(target))) => {
                match ranks.filter_map(|rank| rank.first).find(|(path, _)| *path == target) {
                    Some((_, Candidate::File(staged))) => staged,
                    _ => refuse(printable(
                        &format!("{path} is a link to {target}; publish it as a regular file"),
                        400,
                    )),
                }
            }
            _ => refuse(format!(
                "there are several ({}); put the right one at /plugin.wasm",
                best.names.show()
            )),
        }
    }
}

/// The visible files of one or more layers.
#[derive(Default)]
pub(super) struct FoundFiles {
    ranks: [Rank; 3],
    others: NameList,
}

/// The candidates of one level of preference. Only the first is staged, since a second makes the
/// choice ambiguous anyway.
#[derive(Default)]
struct Rank {
    first: Option<(String, Candidate)>,
    names: NameList,
}

pub(super) enum Candidate {
    File(Result<Staged, Error>),
    Link(String),
    /// A further file of the same rank, which is only counted.
    Unread,
}

impl FoundFiles {
    pub(super) fn wants(&self, path: &str) -> bool {
        self.ranks[rank(path)].first.as_ref().is_none_or(|(first, _)| first == path)
    }

    /// Within one archive, a later entry replaces an earlier one of the same name.
    pub(super) fn add_candidate(&mut self, path: &str, candidate: Candidate) {
        let (wanted, rank) = (self.wants(path), rank(path));
        // `latest.wasm -> v2.wasm` is another name, not another module.
        if rank == ANY_NAME && matches!(candidate, Candidate::Link(_)) {
            return self.add_other(path);
        }
        let rank = &mut self.ranks[rank];
        if !wanted || rank.first.replace((path.to_owned(), candidate)).is_none() {
            rank.names.push(path);
        }
    }

    pub(super) fn add_other(&mut self, path: &str) {
        self.others.push(path);
    }
}

fn rank(path: &str) -> usize {
    match path {
        "plugin.wasm" => 0,
        _ if path.ends_with("/plugin.wasm") => 1,
        _ => ANY_NAME,
    }
}

/// The first few of many names, for a message.
#[derive(Default)]
struct NameList {
    shown: Vec<String>,
    count: usize,
}

impl NameList {
    fn push(&mut self, name: &str) {
        self.count += 1;
        if self.shown.len() < MAX_SHOWN {
            self.shown.push(printable(name, 120));
        }
    }

    fn append(&mut self, more: Self) {
        self.count += more.count;
        self.shown.extend(more.shown);
        self.shown.truncate(MAX_SHOWN);
    }

    fn show(&self) -> String {
        match self.count - self.shown.len() {
            _ if self.count == 0 => "no files".to_owned(),
            0 => self.shown.join(", "),
            more => format!("{} and {more} more", self.shown.join(", ")),
        }
    }
}

const ANY_NAME: usize = 2;
const MAX_SHOWN: usize = 20;
