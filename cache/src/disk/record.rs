//! Records, which are the files that say which module a name resolved to.

use std::{fs, path::Path, time::SystemTime};

use serde::{Deserialize, Serialize};

use crate::{Digest, Error, error::DiskResult};

/// The name under which a module is stored, such as its URL.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Name {
    pub(crate) key: Digest,
    scope: Digest,
    label: String,
}

impl Name {
    /// A name that is stored and listed as it is.
    pub fn new(text: &str) -> Self {
        let key = Digest::of(text);
        Self { key, scope: key, label: text.to_owned() }
    }

    /// Stores and lists `label` in place of a name that holds a secret.
    pub fn labelled(self, label: String) -> Self {
        Self { label, ..self }
    }

    /// Replaces the [`key`](Self::key). This rebuilds a name that holds a secret, when only the key
    /// of that name was saved.
    pub fn keyed(self, key: Digest) -> Self {
        Self { key, ..self }
    }

    /// Names in one scope find each other's modules through
    /// [`Store::entry_by_digest`](crate::Store::entry_by_digest).
    pub fn scoped(self, scope: &str) -> Self {
        Self { scope: Digest::of(scope), ..self }
    }

    /// The hash of the name, which suits [`Store::try_lock_download`](crate::Store::try_lock_download).
    pub fn key(&self) -> Digest {
        self.key
    }

    /// The key of the alias under which `digest` is found in the scope of this name.
    pub(crate) fn alias(&self, digest: &Digest) -> Digest {
        Digest::of(format!("{}@{digest}", self.scope))
    }
}

/// What the source said about a module.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Provenance {
    /// The manifests that led to the module, byte for byte, outermost first.
    pub manifests: Vec<String>,
    /// See [`Entry::etag`].
    pub etag: Option<String>,
    /// See [`Entry::last_modified`].
    pub last_modified: Option<String>,
    /// See [`Entry::version`].
    pub version: Option<String>,
    /// When the source last sent the outermost manifest whole.
    pub manifest_read_at: Option<SystemTime>,
    /// How the download, or an image's last layer, was packed. Older records lack it.
    pub packaging: Option<Packaging>,
}

/// How a download or a layer was packed. The store does not keep the packed bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Packaging {
    /// The names of the compression formats, outermost first.
    pub compression: Vec<String>,
    /// The first entry, if the download was a tar archive with any entries.
    pub first_entry: Option<ArchiveEntry>,
    /// The first entry that is named `plugin.wasm`, in any folder.
    pub first_plugin_wasm: Option<ArchiveEntry>,
}

/// An entry of a tar archive.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ArchiveEntry {
    /// The path inside the archive, for messages.
    pub path: String,
    /// The digest of the entry, if the entry is a regular file and a valid module.
    pub module: Option<Digest>,
}

/// What a [`Name`] resolved to. The module itself may be gone.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    pub(crate) key: Digest,
    /// The name, as it is listed.
    pub label: String,
    /// The digest of the module.
    pub module: Digest,
    /// The digest of the innermost manifest.
    pub manifest: Option<Digest>,
    /// The digest of the outermost manifest, if there were several.
    pub index: Option<Digest>,
    /// The source's `ETag` header.
    pub etag: Option<String>,
    /// The source's `Last-Modified` header, as it was sent.
    pub last_modified: Option<String>,
    /// The caller's version string when the source was last asked.
    pub version: Option<String>,
}

impl Entry {
    /// The entry that committing `module` under `name` would make.
    pub fn new(name: &Name, module: Digest, provenance: &Provenance) -> Self {
        Record::new(name, module, provenance.clone()).into()
    }

    /// Whether this entry was stored under `name`.
    pub fn is_of(&self, name: &Name) -> bool {
        self.key == name.key
    }

    /// Whether `digest` is that of the index, the manifest or the module.
    pub fn has_digest(&self, digest: &Digest) -> bool {
        self.digests().any(|known| known == *digest)
    }

    pub(crate) fn digests(&self) -> impl Iterator<Item = Digest> {
        [self.index, self.manifest, Some(self.module)].into_iter().flatten()
    }

    pub(crate) fn read(path: &Path) -> Option<Self> {
        Record::read(path).map(Self::from)
    }
}

impl From<Record> for Entry {
    fn from(record: Record) -> Self {
        let manifests = &record.manifests;
        Self {
            key: record.key,
            label: record.label,
            module: record.module,
            manifest: manifests.last().map(Digest::of),
            index: manifests.first().filter(|_| manifests.len() > 1).map(Digest::of),
            etag: record.etag,
            last_modified: record.last_modified,
            version: record.version,
        }
    }
}

impl From<Record> for Provenance {
    fn from(record: Record) -> Self {
        let Record { manifests, etag, last_modified, version, manifest_read_at, packaging, .. } =
            record;
        Self { manifests, etag, last_modified, version, manifest_read_at, packaging }
    }
}

/// The file format. Later releases must read it, so fields are only ever added.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Record {
    key: Digest,
    label: String,
    pub(crate) module: Digest,
    manifests: Vec<String>,
    etag: Option<String>,
    last_modified: Option<String>,
    pub(crate) version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    manifest_read_at: Option<SystemTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    packaging: Option<Packaging>,
}

/// What is at the path of a record.
pub(crate) enum RecordFile {
    Absent,
    /// The file was read, but does not parse as a record.
    Damaged,
    Valid(Box<Record>),
}

impl RecordFile {
    pub(crate) fn valid(self) -> Option<Record> {
        match self {
            Self::Valid(record) => Some(*record),
            Self::Absent | Self::Damaged => None,
        }
    }
}

impl Record {
    /// A file that cannot be read gives an error and not `Damaged`, since its contents may be fine.
    pub(crate) fn load(path: &Path) -> Result<RecordFile, Error> {
        let parse = |json: Vec<u8>| {
            serde_json::from_slice(&json).map_or(RecordFile::Damaged, RecordFile::Valid)
        };
        Ok(fs::read(path).if_present("read", path)?.map_or(RecordFile::Absent, parse))
    }

    /// A record that cannot be read counts as absent, and the next commit replaces it.
    pub(crate) fn read(path: &Path) -> Option<Self> {
        Self::load(path).ok()?.valid()
    }

    pub(crate) fn new(name: &Name, module: Digest, provenance: Provenance) -> Self {
        let Provenance { manifests, etag, last_modified, version, manifest_read_at, packaging } =
            provenance;
        Self {
            key: name.key,
            label: name.label.clone(),
            module,
            manifests,
            etag,
            last_modified,
            version,
            manifest_read_at,
            packaging,
        }
    }
}
