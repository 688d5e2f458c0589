//! Validates function bodies, which is most of the work, on several cores.

use std::{
    mem,
    ops::Range,
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, SyncSender, TrySendError, sync_channel},
    },
    thread::{self, Scope},
};

use parking_lot::Mutex;
use wasmparser::{
    BinaryReader, FuncToValidate, FuncValidatorAllocations, FunctionBody, ValidatorResources,
    WasmFeatures,
};

use super::malformed;
use crate::Error;

type Function = FuncToValidate<ValidatorResources>;

/// Runs `read`, and validates the functions that it adds. The first fault in the module is the
/// one reported, however the threads ran. Returns whether the module is plain.
pub(super) fn validate(
    read: impl FnOnce(&mut Functions<'_, '_>) -> Result<(), Error>,
) -> Result<bool, Error> {
    let (sender, queue) = sync_channel(QUEUED);
    let shared =
        Shared { queue: Mutex::new(queue), fault: Mutex::default(), is_plain: true.into() };
    let rest = thread::scope(|scope| {
        let mut functions =
            Functions { scope, shared: &shared, sender, batch: Batch::default(), has_help: false };
        let rest = read(&mut functions);
        let Functions { sender, batch, .. } = functions;
        drop(sender);
        shared.check(batch);
        shared.work();
        rest
    });
    match (shared.fault.into_inner(), rest) {
        (Some(fault), Ok(()) | Err(Error::Invalid { .. } | Error::PartTooLarge { .. })) => {
            Err(malformed(fault))
        }
        (_, rest) => rest.map(|()| shared.is_plain.into_inner()),
    }
}

pub(super) struct Functions<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    shared: &'scope Shared,
    sender: SyncSender<Batch>,
    batch: Batch,
    has_help: bool,
}

impl Functions<'_, '_> {
    pub(super) fn expect_any_feature(&self) {
        self.shared.is_plain.store(false, Ordering::Relaxed);
    }

    /// `body` stands at `position` in the stream. An error may be an earlier function's.
    pub(super) fn add(
        &mut self,
        function: Function,
        body: &[u8],
        position: u64,
    ) -> Result<(), Error> {
        if body.len() > MAX_COPIED {
            let mut allocations = FuncValidatorAllocations::default();
            let checked = self.shared.check_one(function, body, position, &mut allocations);
            return checked.map_err(malformed);
        }
        let start = self.batch.code.len();
        self.batch.code.extend_from_slice(body);
        self.batch.functions.push((function, start..start + body.len(), position));
        if self.batch.code.len() < BATCH_BYTES && self.batch.functions.len() < BATCH_FUNCTIONS {
            return Ok(());
        }
        self.call_for_help();
        if let Err(TrySendError::Full(batch)) = self.sender.try_send(mem::take(&mut self.batch)) {
            self.shared.check(batch);
        }
        self.shared.fault.lock().clone().map_or(Ok(()), |fault| Err(malformed(fault)))
    }

    fn call_for_help(&mut self) {
        if !mem::replace(&mut self.has_help, true) {
            let shared = self.shared;
            for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) {
                // If none starts, the reader does all of the work.
                let _ = thread::Builder::new().spawn_scoped(self.scope, || shared.work());
            }
        }
    }
}

#[derive(Default)]
struct Batch {
    code: Vec<u8>,
    /// With their places in `code` and in the stream.
    functions: Vec<(Function, Range<usize>, u64)>,
}

struct Shared {
    queue: Mutex<Receiver<Batch>>,
    fault: Mutex<Option<wasmparser::Error>>,
    is_plain: AtomicBool,
}

impl Shared {
    fn work(&self) {
        std::iter::from_fn(|| self.queue.lock().recv().ok()).for_each(|batch| self.check(batch));
    }

    fn check(&self, Batch { code, functions }: Batch) {
        let mut allocations = FuncValidatorAllocations::default();
        let checked = functions.into_iter().try_for_each(|(function, place, position)| {
            self.check_one(function, &code[place], position, &mut allocations)
        });
        if let Err(fault) = checked {
            let mut first = self.fault.lock();
            *first = first.take().into_iter().chain([fault]).min_by_key(wasmparser::Error::offset);
        }
    }

    fn check_one(
        &self,
        function: Function,
        body: &[u8],
        position: u64,
        allocations: &mut FuncValidatorAllocations,
    ) -> wasmparser::Result<()> {
        let FuncToValidate { resources, index, ty, features } = function;
        let mut check = |features| {
            let function = FuncToValidate { resources: &resources, index, ty, features };
            let mut validator = function.into_validator(mem::take(allocations));
            validator.validate(&FunctionBody::new(BinaryReader::new(body, position)))?;
            *allocations = validator.into_allocations();
            Ok(())
        };
        if self.is_plain.load(Ordering::Relaxed) && check(PLAIN).is_ok() {
            return Ok(());
        }
        self.is_plain.store(false, Ordering::Relaxed);
        check(features)
    }
}

pub(super) const PLAIN: WasmFeatures = WasmFeatures::WASM2;

/// A small plugin is one batch, and starts no thread.
const BATCH_BYTES: usize = 96 << 10;
const BATCH_FUNCTIONS: usize = 2048;
const QUEUED: usize = 8;
/// Larger functions are validated where they lie, so that the queue stays small.
const MAX_COPIED: usize = 512 << 10;
const MAX_THREADS: usize = 4;
