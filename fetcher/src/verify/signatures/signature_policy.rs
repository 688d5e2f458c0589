//! Holds the signature rules in force, and reloads their key files when those change. Every method
//! that verifies blocks.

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

use super::{SignatureRepository, SignatureRule, SignatureSet, cosign::payloads, rule::LoadedRule};
use crate::{
    error::{Code, Error},
    request::{Location, SignatureCheck, Source},
};

pub(crate) struct SignaturePolicy {
    store: Store,
    seeds: Vec<Store>,
    generation: RwLock<Arc<Generation>>,
    /// When the files were last read. It is locked while they are read.
    read_at: Mutex<Instant>,
}

/// The rules and the contents of their files at one time.
struct Generation {
    number: u64,
    rules: Vec<LoadedRule>,
    files: FileContents,
    /// Passes without a warning, by source and subjects. Failures are not kept, since a signature
    /// may be added.
    approved: Mutex<LruCache<(Digest, Vec<Digest>), SignatureCheck>>,
}

type FileContents = BTreeMap<PathBuf, Result<String, String>>;

impl SignaturePolicy {
    pub(crate) fn new(store: Store, seeds: Vec<Store>) -> Self {
        let generation = RwLock::new(Arc::new(Generation::new(0, Vec::new(), FileContents::new())));
        Self { store, seeds, generation, read_at: Mutex::new(Instant::now()) }
    }

    /// The signatures in the cache and in the seed directories. This blocks.
    pub(crate) fn stored(&self, source: &Source, subjects: &[Digest]) -> SignatureSet {
        let mut signatures = SignatureSet::default();
        for store in self.seeds.iter().rev().chain([&self.store]) {
            for subject in subjects {
                store
                    .evidence(source.name(), subject)
                    .into_iter()
                    .for_each(|it| signatures.add(*subject, it));
            }
        }
        signatures
    }

    /// Replaces the rules, unless one of their files is unusable. This blocks.
    pub(crate) fn replace(&self, rules: &[SignatureRule]) -> Result<(), Error> {
        let (_guard, before) = (self.read_at.lock(), self.generation.read().clone());
        if before.declared() == rules {
            return Ok(());
        }
        let files = read_all(rules, &FileContents::new());
        let generation = Generation::new(before.number + 1, rules.to_vec(), files);
        if let Some(problem) = generation.problems().next() {
            return Err(Error::new(Code::InvalidRequest, format!("signatures: {problem}")));
        }
        *self.generation.write() = Arc::new(generation);
        Ok(())
    }

    /// A number that rises with each change of a rule or a file. This blocks.
    pub(crate) fn generation(&self) -> u64 {
        self.current().number
    }

    pub(crate) fn covers(&self, source: &Source) -> bool {
        self.generation.read().matching(source).next().is_some()
    }

    /// The other repositories in which the rules expect the source's signatures.
    pub(crate) fn repositories(&self, source: &Source) -> Vec<SignatureRepository> {
        let (generation, mut distinct) = (self.generation.read(), Vec::new());
        for repository in generation.matching(source).flat_map(|loaded| &loaded.rule.repository) {
            let is_other = source.reference().is_some_and(|image| !repository.is_that_of(image));
            if is_other && !distinct.contains(repository) {
                distinct.push(repository.clone());
            }
        }
        distinct
    }

    pub(crate) fn enforces_any(&self) -> bool {
        self.generation.read().rules.iter().any(|loaded| !loaded.rule.only_warns)
    }

    /// Verifies an image with the stored signatures.
    pub(crate) fn verify_cached(
        &self,
        source: &Source,
        subjects: &[Digest],
    ) -> Result<SignatureCheck, Error> {
        if !self.covers(source) {
            return Ok(SignatureCheck::default());
        }
        let generation = self.current();
        let key = (source.name().key(), subjects.to_vec());
        if let Some(signature_check) = generation.approved.lock().get(&key) {
            return Ok(signature_check.clone());
        }
        let signature_check =
            generation.verify(source, subjects, &self.stored(source, subjects))?;
        if signature_check.warning.is_none() {
            generation.approved.lock().put(key, signature_check.clone());
        }
        Ok(signature_check)
    }

    pub(crate) fn verify(
        &self,
        source: &Source,
        subjects: &[Digest],
        signatures: &SignatureSet,
    ) -> Result<SignatureCheck, Error> {
        self.current().verify(source, subjects, signatures)
    }

    /// Verifies an image with signatures that were just fetched, and stores them if it passes.
    pub(crate) fn verify_and_store(
        &self,
        source: &Source,
        subjects: &[Digest],
        signatures: SignatureSet,
    ) -> Result<SignatureCheck, Error> {
        if signatures.is_empty() {
            return self.verify_cached(source, subjects);
        }
        let signature_check = self.verify(source, subjects, &signatures)?;
        signatures.save(&self.store, source.name())?;
        // There may be more signers now.
        self.generation.read().approved.lock().clear();
        Ok(signature_check)
    }

    fn current(&self) -> Arc<Generation> {
        let mut read_at = self.read_at.lock();
        let before = self.generation.read().clone();
        if before.files.is_empty() || read_at.elapsed() < RELOAD_INTERVAL {
            return before;
        }
        let rules = before.declared();
        let mut files = read_all(&rules, &before.files);
        if files != before.files {
            // Read again, since a file that is half written looks as if a key had been removed.
            thread::sleep(REREAD_DELAY);
            files = read_all(&rules, &before.files);
        }
        if files != before.files {
            let generation = Generation::new(before.number + 1, rules, files);
            tracing::info!("reloaded the keys of the signature rules");
            generation.problems().for_each(|problem| tracing::warn!("signatures: {problem}"));
            *self.generation.write() = Arc::new(generation);
        }
        *read_at = Instant::now();
        self.generation.read().clone()
    }
}

impl Generation {
    fn new(number: u64, rules: Vec<SignatureRule>, files: FileContents) -> Self {
        let read = |path: &Path| files.get(path).cloned().unwrap_or(Ok(String::new()));
        let rules = rules.into_iter().map(|rule| LoadedRule::new(rule, read)).collect();
        Self { number, rules, files, approved: Mutex::new(LruCache::sparse(CAPACITY)) }
    }

    fn declared(&self) -> Vec<SignatureRule> {
        self.rules.iter().map(|loaded| loaded.rule.clone()).collect()
    }

    fn problems(&self) -> impl Iterator<Item = &String> {
        self.rules.iter().flat_map(|loaded| &loaded.problems)
    }

    fn matching(&self, source: &Source) -> impl Iterator<Item = &LoadedRule> {
        self.rules.iter().filter(|loaded| loaded.rule.pattern.covers(source))
    }

    fn verify(
        &self,
        source: &Source,
        subjects: &[Digest],
        signatures: &SignatureSet,
    ) -> Result<SignatureCheck, Error> {
        let payloads: Vec<_> = signatures.by_subject().flat_map(|(_, all)| payloads(all)).collect();
        let (mut signers, mut warning) = (BTreeSet::new(), None);
        for loaded in self.matching(source) {
            let failures = match loaded.signers(&payloads, subjects) {
                Ok(more) => {
                    signers.extend(more);
                    continue;
                }
                Err(failures) => failures,
            };
            let reason = match subjects.first() {
                _ if !matches!(source.location, Location::Registry(_)) => {
                    "this kind of source cannot carry signatures; push the module to a registry"
                        .into()
                }
                _ if !failures.is_empty() => failures.join("; "),
                Some(subject) if !signatures.is_empty() => {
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
        Ok(SignatureCheck { signers: signers.into_iter().collect(), warning })
    }
}

/// Reads the rules' files. After a passing error, such as a lack of file descriptors, a file keeps
/// its earlier contents.
fn read_all(rules: &[SignatureRule], before: &FileContents) -> FileContents {
    let contents = |path: &PathBuf| match (read(path), before.get(path)) {
        (Ok(text), _) => Ok(text),
        (Err(error), Some(known)) if !PERMANENT_ERRORS.contains(&error.kind()) => known.clone(),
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

const PERMANENT_ERRORS: [ErrorKind; 4] = [
    ErrorKind::NotFound,
    ErrorKind::NotADirectory,
    ErrorKind::PermissionDenied,
    ErrorKind::InvalidData,
];
const MAX_FILE: u64 = 1 << 20;
const RELOAD_INTERVAL: Duration = Duration::from_millis(250);
const REREAD_DELAY: Duration = Duration::from_millis(100);
const CAPACITY: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
