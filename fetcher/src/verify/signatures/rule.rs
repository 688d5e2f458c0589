//! One signature rule, and whether a set of signatures satisfies it.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use larder_cache::Digest;
use wildmatch::WildMatchPattern;

use super::{
    SignatureRepository,
    cosign::{SignedPayload, SignerKind},
    keyless::{Identity, TrustRoot},
    keys::PublicKey,
};
use crate::{error::printable, request::Pattern};

/// Modules from the matching sources need a cosign signature by one of these keys or identities.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct SignatureRule {
    /// The sources that the rule covers, however their URLs are spelled.
    pub pattern: Pattern,
    /// Lets a module pass without a signature, with
    /// [`SignatureCheck::warning`](crate::SignatureCheck::warning).
    pub only_warns: bool,
    /// PEM files of public keys. They are read again when they change.
    pub keys: Vec<PathBuf>,
    /// The identities whose keyless signatures count.
    pub keyless: Vec<KeylessSigner>,
    /// The Sigstore `trusted_root.json` that `keyless` needs. It is read again when it changes.
    pub trust_root: Option<PathBuf>,
    /// Where signatures are looked for before the image's own repository.
    pub repository: Option<SignatureRepository>,
}

impl SignatureRule {
    /// A rule with no keys or identities, which nothing satisfies until some are added.
    pub fn new(pattern: Pattern) -> Self {
        Self {
            pattern,
            only_warns: false,
            keys: Vec::new(),
            keyless: Vec::new(),
            trust_root: None,
            repository: None,
        }
    }

    pub(super) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.keys.iter().chain(&self.trust_root)
    }
}

/// The issuer and subject that a Sigstore certificate must name.
#[derive(Debug, Clone, PartialEq)]
pub struct KeylessSigner {
    issuer: String,
    subject: String,
}

impl KeylessSigner {
    /// The issuer must match exactly. In the subject, `*` stands for any text.
    pub fn new(issuer: impl Into<String>, subject: impl Into<String>) -> Self {
        Self { issuer: issuer.into(), subject: subject.into() }
    }

    fn matches(&self, identity: &Identity) -> bool {
        self.issuer == identity.issuer
            && WildMatchPattern::<'*', '\0'>::new(&self.subject).matches(&identity.subject)
    }
}

/// A rule with the contents of its files.
pub(super) struct LoadedRule {
    pub(super) rule: SignatureRule,
    keys: Vec<PublicKey>,
    trust_root: Option<TrustRoot>,
    /// What is wrong with each unusable file. Such a file verifies nothing.
    pub(super) problems: Vec<String>,
}

impl LoadedRule {
    pub(super) fn new(rule: SignatureRule, read: impl Fn(&Path) -> Result<String, String>) -> Self {
        let mut problems = Vec::new();
        let mut note = |path: &Path, problem| {
            let path = printable(&path.to_string_lossy(), 300);
            problems.push(format!("{path} cannot be used: {problem}"));
        };
        let mut keys = Vec::new();
        for path in &rule.keys {
            let name = printable(&path.file_name().unwrap_or_default().to_string_lossy(), 100);
            match read(path).and_then(|text| PublicKey::parse_all(&name, &text)) {
                Ok(more) => keys.extend(more),
                Err(problem) => note(path, problem),
            }
        }
        let trust_root = rule.trust_root.as_ref().and_then(|path| {
            let trust_root = read(path).and_then(|text| TrustRoot::parse(&text));
            trust_root.map_err(|problem| note(path, problem)).ok()
        });
        Self { rule, keys, trust_root, problems }
    }

    /// Returns who has signed one of `subjects`, or else why no signature counts.
    pub(super) fn signers(
        &self,
        payloads: &[Result<SignedPayload, String>],
        subjects: &[Digest],
    ) -> Result<BTreeSet<String>, Vec<String>> {
        let (mut signers, mut failures) = (BTreeSet::new(), BTreeSet::new());
        for payload in payloads {
            let payload =
                payload.as_ref().map_err(|what| VerifyFailure::Unverifiable(what.clone()));
            match payload.and_then(|payload| self.signer(payload, subjects)) {
                Ok(signer) => signers.insert(signer),
                Err(failure) => failures.insert(failure),
            };
        }
        if !signers.is_empty() {
            return Ok(signers);
        }
        let failures = failures.iter().take(MAX_REASONS).map(VerifyFailure::describe);
        Err(failures.collect())
    }

    fn signer(
        &self,
        payload: &SignedPayload,
        subjects: &[Digest],
    ) -> Result<String, VerifyFailure> {
        let own = payload.subjects.iter().find(|name| subjects.contains(name));
        let named = *own.or(payload.subjects.first()).ok_or_else(|| {
            VerifyFailure::Unverifiable("a signature that names no SHA-256 digest".into())
        })?;
        let unverifiable = |what: &str| Err(VerifyFailure::Unverifiable(what.into()));
        let key = self.keys.iter().find(|key| key.verifies(payload));
        let signer = match (key, &payload.signer_kind, &self.trust_root) {
            (Some(key), ..) => key.name.clone(),
            (None, SignerKind::Keyed, _) => return Err(VerifyFailure::OtherKey),
            (None, SignerKind::Keyless(bundle), Some(trust_root)) => {
                let identity = trust_root.signer(bundle, named).map_err(|cause| {
                    let what = "a keyless signature that does not verify against trustRoot";
                    VerifyFailure::Unverifiable(format!("{what} ({cause})"))
                })?;
                if !self.rule.keyless.iter().any(|signer| signer.matches(&identity)) {
                    return Err(VerifyFailure::OtherIdentity(identity.to_string()));
                }
                identity.to_string()
            }
            (None, SignerKind::Keyless(_), None) => {
                return unverifiable("a keyless signature, and the rule has no trustRoot for it");
            }
            (None, SignerKind::LegacyKeyless, _) => {
                return unverifiable(
                    "a keyless signature in cosign's legacy layout, which cannot be verified; \
                     sign it again with `--new-bundle-format`",
                );
            }
        };
        own.map(|_| signer).ok_or(VerifyFailure::Copied(named))
    }
}

/// Why a signature does not count. The order puts the most informative first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum VerifyFailure {
    Copied(Digest),
    OtherIdentity(String),
    OtherKey,
    Unverifiable(String),
}

impl VerifyFailure {
    fn describe(&self) -> String {
        match self {
            Self::Copied(named) => {
                format!("its signature was copied from another image: it names {named}")
            }
            Self::OtherIdentity(identity) => {
                format!("it is signed by another identity: {identity}")
            }
            Self::OtherKey => "it is signed with another key".into(),
            Self::Unverifiable(what) => format!("it has {what}"),
        }
    }
}

const MAX_REASONS: usize = 4;
