//! What the gate serves under a plugin's name.

use larder_cache::Digest;
use larder_fetcher::ModuleImage;

/// The modules of a plugin that may be pulled.
#[derive(Clone, Default, PartialEq)]
pub struct GateOffer {
    /// What the tag `current` names. It is `None` if no version may run.
    pub current: Option<GateModule>,
    /// What may be pulled by digest, newest first. This includes `current`.
    pub saved: Vec<GateModule>,
}

impl GateOffer {
    /// The module with this digest, if it may be pulled.
    pub fn find(&self, digest: Digest) -> Option<GateModule> {
        self.saved.iter().find(|module| module.digest == digest).copied()
    }
}

/// A cached module.
#[derive(Clone, Copy, PartialEq)]
pub struct GateModule {
    /// The module's digest.
    pub digest: Digest,
    /// Its size in bytes.
    pub size: u64,
    /// The digest of the manifest of its [`ModuleImage`].
    pub image: Digest,
}

impl GateModule {
    /// Describes the module with this digest and size.
    pub fn new(digest: Digest, size: u64) -> Self {
        Self { digest, size, image: ModuleImage::new(digest, size).digest }
    }
}
