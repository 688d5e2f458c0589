//! Reads one layer, or one whole file or download.

use std::{
    cell::Cell,
    io::{self, Read},
    sync::Arc,
};

use larder_cache::{Digest, Packaging, Staged, Store};

use super::{
    BodyConsumer, archive,
    format::{self, Content, Format},
    search::{Candidate, FoundFiles},
    whiteouts::Whiteouts,
};
use crate::error::{Code, Error};

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum LayerRole {
    /// The bytes should be the module itself, or an archive that holds it.
    Module,
    /// One layer of an image, with a name to show.
    Layer(String),
}

/// Reads one layer. It has no effect but its result, so a restarted download can read again.
#[derive(Clone)]
pub(crate) struct LayerReader {
    pub(super) store: Store,
    pub(super) role: LayerRole,
    /// The paths that the layers above hide.
    pub(super) above: Arc<Whiteouts>,
    pub(super) budget: ReadBudget,
}

/// What was found in one layer.
pub(crate) struct Layer {
    pub(super) found: FoundFiles,
    pub(super) whiteouts: Whiteouts,
    /// The budget that is left for the layers below.
    pub(super) budget: ReadBudget,
    pub(crate) packaging: Packaging,
    bare_module: Option<Digest>,
}

/// How much more one pull may read.
#[derive(Clone, Copy)]
pub(super) struct ReadBudget {
    pub(super) bytes: u64,
    pub(super) entries: u32,
}

impl ReadBudget {
    /// An image may hold more than its module, but not many times more.
    pub(super) fn new(store: &Store) -> Self {
        Self {
            bytes: store.limits().max_module_size.saturating_mul(4).saturating_add(16 << 20),
            entries: 250_000,
        }
    }
}

impl BodyConsumer for LayerReader {
    type Output = Layer;

    fn proves(layer: &Layer, digest: Digest) -> bool {
        layer.bare_module == Some(digest)
    }

    fn check_size(&self, size: u64) -> Result<(), Error> {
        if size > self.budget.bytes { Err(self.over_budget()) } else { Ok(()) }
    }

    fn read(&self, source: &mut dyn Read) -> Result<Layer, Error> {
        let (packed, unpacked) = (Cell::new(self.budget.bytes), Cell::new(self.budget.bytes));
        let source =
            LimitedReader { bytes: source, left: &packed, limit_error: self.over_budget() };
        let Content { format, compression, bytes } =
            format::open(Box::new(source)).map_err(stream_error)?;
        let mut bytes = LimitedReader { bytes, left: &unpacked, limit_error: self.over_budget() };
        let mut layer = Layer {
            found: FoundFiles::default(),
            whiteouts: self.above.empty_copy(),
            budget: self.budget,
            packaging: Packaging::default(),
            bare_module: None,
        };
        let compressed = !compression.is_empty();
        layer.packaging.compression = compression;
        match (format, &self.role) {
            (Format::Tar, _) => archive::read(self, &mut bytes, &mut layer)?,
            (Format::Wasm, LayerRole::Module) => {
                let staged = self.store.stage(&mut bytes)?;
                layer.bare_module = Some(staged.digest());
                layer.found.add_candidate("plugin.wasm", Candidate::File(Ok(staged)));
            }
            (Format::Wasm, LayerRole::Layer(name)) => {
                layer.found.add_candidate(name, Candidate::File(self.stage(&mut bytes)?))
            }
            (Format::Other(kind), LayerRole::Module) => {
                return Err(self.not_a_module(kind, compressed, &mut bytes));
            }
            (Format::Other(kind), LayerRole::Layer(name)) => {
                layer.found.add_other(&format!("{name} ({kind})"))
            }
        }
        // Decompressors check their checksums only at the end.
        io::copy(&mut bytes, &mut io::sink()).map_err(stream_error)?;
        layer.budget.bytes = packed.get().min(unpacked.get());
        Ok(layer)
    }
}

impl LayerReader {
    /// The size of the largest layer that this reader accepts.
    pub(crate) fn limit(&self) -> u64 {
        self.budget.bytes
    }

    /// Stages one file. The inner error means that the file is invalid or too large, which matters
    /// only if it is chosen as the module.
    pub(super) fn stage(&self, bytes: &mut dyn Read) -> Result<Result<Staged, Error>, Error> {
        use larder_cache::Error::{Invalid, PartTooLarge, TooLarge};
        let mut head = Vec::new();
        bytes.take(512).read_to_end(&mut head).map_err(stream_error)?;
        match self.store.stage(head.chain(bytes)) {
            Ok(staged) => Ok(Ok(staged)),
            Err(Invalid { .. }) if format::is_html(&head) => {
                Ok(Err(self.not_a_module("an HTML page", false, &mut io::empty())))
            }
            Err(error @ (Invalid { .. } | TooLarge { .. } | PartTooLarge { .. })) => {
                Ok(Err(error.into()))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn not_a_module(&self, kind: &str, compressed: bool, bytes: &mut dyn Read) -> Error {
        let limit = self.store.limits().max_module_size;
        match compressed
            .then(|| io::copy(&mut bytes.take(limit.saturating_add(1)), &mut io::sink()))
        {
            Some(Ok(size)) if size > limit => Error::new(
                Code::TooLarge,
                format!(
                    "unpacking: it grows past maxModuleSize ({limit} bytes), and is not WebAssembly"
                ),
            ),
            Some(Err(error)) => stream_error(error),
            _ => Error::new(
                Code::InvalidModule,
                format!(
                    "validating: it is {kind}, not a Wasm module; check that the URL names the module itself"
                ),
            ),
        }
    }

    fn over_budget(&self) -> Error {
        let limit = ReadBudget::new(&self.store).bytes;
        Error::new(
            Code::TooLarge,
            format!("unpacking: the content is larger than the limit of {limit} bytes"),
        )
        .with_note("raise maxModuleSize, which that limit follows, or publish the module alone")
    }
}

/// A reader that fails with `limit_error` once more than `left` bytes have been read.
pub(super) struct LimitedReader<'a, R> {
    pub(super) bytes: R,
    pub(super) left: &'a Cell<u64>,
    pub(super) limit_error: Error,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        let left = self.left.get().checked_sub(count as u64);
        self.left.set(left.ok_or_else(|| io::Error::other(self.limit_error.clone()))?);
        Ok(count)
    }
}

pub(super) fn stream_error(error: io::Error) -> Error {
    Error::from_stream(&error)
}
