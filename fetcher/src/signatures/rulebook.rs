//! The rules in force, kept in step with their files. All that judges blocks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, ErrorKind, Read},
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use larder_cache::{Digest, Store};
use lru::LruCache;
use parking_lot::{Mutex, RwLock};

use super::{Approval, Dossier, SignatureRepository, SignatureRule, claims::claims, rule::Loaded};
use crate::{Code, Error, Source, source::Location};

pub(crate) struct Rulebook {
    store: Store,
    seeds: Vec<Store>,
    edition: RwLock<Arc<Edition>>,
    /// Held while the files are read.
    read_at: Mutex<Instant>,
}

/// The rules at one time.
struct Edition {
    number: u64,
    rules: Vec<Loaded>,
    files: Files,
    /// By source and subjects. Only a full pass lasts, since signatures can be added.
    approved: Mutex<LruCache<(Digest, Vec<Digest>), Approval>>,
}

type Files = BTreeMap<PathBuf, Result<String, String>>;

impl Rulebook {
    pub(crate) fn new(store: Store, seeds: Vec<Store>) -> Self {
        let edition = RwLock::new(Arc::new(Edition::new(0, Vec::new(), Files::new())));
        Self { store, seeds, edition, read_at: Mutex::new(Instant::now()) }
    }

    /// The signatures in the cache and in the seeds. This blocks.
    pub(crate) fn known(&self, source: &Source, subjects: &[Digest]) -> Dossier {
        let mut dossier = Dossier::default();
        for store in self.seeds.iter().rev().chain([&self.store]) {
            for subject in subjects {
                store
                    .evidence(source.name(), subject)
                    .into_iter()
                    .for_each(|it| dossier.add(*subject, it));
            }
        }
        dossier
    }

    /// Changes nothing if a file is of no use. This blocks.
    pub(crate) fn replace(&self, rules: &[SignatureRule]) -> Result<(), Error> {
        let (_turn, before) = (self.read_at.lock(), self.edition.read().clone());
        if before.declared() == rules {
            return Ok(());
        }
        let files = read_all(rules, &Files::new());
        let edition = Edition::new(before.number + 1, rules.to_vec(), files);
        if let Some(problem) = edition.problems().next() {
            return Err(Error::new(Code::InvalidRequest, format!("signatures: {problem}")));
        }
        *self.edition.write() = Arc::new(edition);
        Ok(())
    }

    /// Rises with each change of a rule or a file. This blocks.
    pub(crate) fn number(&self) -> u64 {
        self.current().number
    }

    pub(crate) fn covers(&self, source: &Source) -> bool {
        self.edition.read().matching(source).next().is_some()
    }

    /// The repositories besides its own in which the rules expect the source's signatures.
    pub(crate) fn repositories(&self, source: &Source) -> Vec<SignatureRepository> {
        let (edition, mut distinct) = (self.edition.read(), Vec::new());
        for repository in edition.matching(source).flat_map(|loaded| &loaded.rule.repository) {
            let is_other = source.reference().is_some_and(|image| !repository.is_that_of(image));
            if is_other && !distinct.contains(repository) {
                distinct.push(repository.clone());
            }
        }
        distinct
    }

    pub(crate) fn enforces_any(&self) -> bool {
        self.edition.read().rules.iter().any(|loaded| !loaded.rule.only_warns)
    }

    /// Judges by what is known.
    pub(crate) fn recall(&self, source: &Source, subjects: &[Digest]) -> Result<Approval, Error> {
        if !self.covers(source) {
            return Ok(Approval::default());
        }
        let edition = self.current();
        let key = (source.name().key(), subjects.to_vec());
        if let Some(approval) = edition.approved.lock().get(&key) {
            return Ok(approval.clone());
        }
        let approval = edition.judge(source, subjects, &self.known(source, subjects))?;
        if approval.warning.is_none() {
            edition.approved.lock().put(key, approval.clone());
        }
        Ok(approval)
    }

    /// What [`recall`](Self::recall) has approved, unless the files are due to be read.
    pub(crate) fn recall_at_hand(
        &self,
        source: &Source,
        subjects: impl FnOnce() -> Vec<Digest>,
    ) -> Option<Approval> {
        if !self.covers(source) {
            return Some(Approval::default());
        }
        self.current_at_hand()?.approved.lock().get(&(source.name().key(), subjects())).cloned()
    }

    pub(crate) fn number_at_hand(&self) -> Option<u64> {
        Some(self.current_at_hand()?.number)
    }

    pub(crate) fn judge(
        &self,
        source: &Source,
        subjects: &[Digest],
        dossier: &Dossier,
    ) -> Result<Approval, Error> {
        self.current().judge(source, subjects, dossier)
    }

    /// Judges by what a source has just given, and keeps that if it passes.
    pub(crate) fn file(
        &self,
        source: &Source,
        subjects: &[Digest],
        dossier: Dossier,
    ) -> Result<Approval, Error> {
        if dossier.is_empty() {
            return self.recall(source, subjects);
        }
        let approval = self.judge(source, subjects, &dossier)?;
        dossier.save(&self.store, source.name())?;
        // There may be more signers now.
        self.edition.read().approved.lock().clear();
        Ok(approval)
    }

    fn current_at_hand(&self) -> Option<Arc<Edition>> {
        let (read_at, edition) = (self.read_at.try_lock()?, self.edition.read());
        (edition.files.is_empty() || read_at.elapsed() < RECHECK).then(|| edition.clone())
    }

    fn current(&self) -> Arc<Edition> {
        let mut read_at = self.read_at.lock();
        let before = self.edition.read().clone();
        if before.files.is_empty() || read_at.elapsed() < RECHECK {
            return before;
        }
        let rules = before.declared();
        let mut files = read_all(&rules, &before.files);
        if files != before.files {
            // A file that is being written looks like a key that was removed.
            thread::sleep(SETTLE);
            files = read_all(&rules, &before.files);
        }
        if files != before.files {
            let edition = Edition::new(before.number + 1, rules, files);
            tracing::info!("reloaded the keys of the signature rules");
            edition.problems().for_each(|problem| tracing::warn!("signatures: {problem}"));
            *self.edition.write() = Arc::new(edition);
        }
        *read_at = Instant::now();
        self.edition.read().clone()
    }
}

impl Edition {
    fn new(number: u64, rules: Vec<SignatureRule>, files: Files) -> Self {
        let read = |path: &Path| files.get(path).cloned().unwrap_or(Ok(String::new()));
        let rules = rules.into_iter().map(|rule| Loaded::new(rule, read)).collect();
        Self { number, rules, files, approved: Mutex::new(LruCache::sparse(REMEMBERED)) }
    }

    fn declared(&self) -> Vec<SignatureRule> {
        self.rules.iter().map(|loaded| loaded.rule.clone()).collect()
    }

    fn problems(&self) -> impl Iterator<Item = &String> {
        self.rules.iter().flat_map(|loaded| &loaded.problems)
    }

    fn matching(&self, source: &Source) -> impl Iterator<Item = &Loaded> {
        self.rules.iter().filter(|loaded| loaded.rule.pattern.covers(source))
    }

    fn judge(
        &self,
        source: &Source,
        subjects: &[Digest],
        dossier: &Dossier,
    ) -> Result<Approval, Error> {
        let claims: Vec<_> = dossier.by_subject().flat_map(|(_, all)| claims(all)).collect();
        let (mut signers, mut warning) = (BTreeSet::new(), None);
        for loaded in self.matching(source) {
            let obstacles = match loaded.signers(&claims, subjects) {
                Ok(more) => {
                    signers.extend(more);
                    continue;
                }
                Err(obstacles) => obstacles,
            };
            let reason = match subjects.first() {
                _ if !matches!(source.location, Location::Registry(_)) => {
                    "this kind of source cannot carry signatures; push the module to a registry"
                        .into()
                }
                _ if !obstacles.is_empty() => obstacles.join("; "),
                Some(subject) if !dossier.is_empty() => {
                    let variable = loaded.rule.repository.as_ref();
                    let variable = variable.map(|it| format!("COSIGN_REPOSITORY={it} "));
                    let command = variable.unwrap_or_default() + "cosign sign";
                    format!("there is no signature on {subject}; sign it with `{command}`")
                }
                _ => "no signature is cached for it, and its registry has yet to be asked".into(),
            };
            let step = format!("checking the signature rule for {}", loaded.rule.pattern);
            let error = Error::unapproved([&loaded.problems[..], &[reason]].concat().join("; "));
            if !loaded.rule.only_warns {
                return Err(error.during(step));
            }
            warning.get_or_insert(error.during(step + ", which only warns"));
        }
        Ok(Approval { signers: signers.into_iter().collect(), warning })
    }
}

/// Running out of file descriptors for a moment is no reason to distrust a key.
fn read_all(rules: &[SignatureRule], before: &Files) -> Files {
    let contents = |path: &PathBuf| match (read(path), before.get(path)) {
        (Ok(text), _) => Ok(text),
        (Err(error), Some(known)) if !LASTING.contains(&error.kind()) => known.clone(),
        (Err(error), _) => Err(error.to_string()),
    };
    rules.iter().flat_map(SignatureRule::files).map(|path| (path.clone(), contents(path))).collect()
}

fn read(path: &Path) -> io::Result<String> {
    let metadata = fs::metadata(path)?;
    // Opening a pipe could block for ever.
    if !metadata.is_file() || metadata.len() > MAX_FILE {
        return Err(io::Error::new(ErrorKind::InvalidData, "it is no regular file of up to 1 MiB"));
    }
    let text = io::read_to_string(File::open(path)?.take(MAX_FILE))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

const LASTING: [ErrorKind; 4] = [
    ErrorKind::NotFound,
    ErrorKind::NotADirectory,
    ErrorKind::PermissionDenied,
    ErrorKind::InvalidData,
];
const MAX_FILE: u64 = 1 << 20;
const RECHECK: Duration = Duration::from_millis(250);
const SETTLE: Duration = Duration::from_millis(100);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
