//! Validates function bodies, which is most of the work, on several cores.

use std::{
    mem,
    ops::Range,
    sync::mpsc::{Receiver, SyncSender, TrySendError, sync_channel},
    thread::{self, Scope},
};

use parking_lot::Mutex;
use wasmparser::{
    BinaryReader, FuncToValidate, FuncValidatorAllocations, FunctionBody, ValidatorResources,
};

use super::from_parser_error;
use crate::Error;

type Function = FuncToValidate<ValidatorResources>;

/// Runs `read`, and validates the functions that it adds. The error that comes first in the module
/// is the one reported, whichever thread finds it.
pub(super) fn validate(
    read: impl FnOnce(&mut Functions<'_, '_>) -> Result<(), Error>,
) -> Result<(), Error> {
    let (sender, receiver) = sync_channel(MAX_QUEUED_BATCHES);
    let queue = WorkQueue { receiver: Mutex::new(receiver), first_error: Mutex::default() };
    let read_result = thread::scope(|scope| {
        let mut functions =
            Functions { scope, queue: &queue, sender, batch: Batch::default(), has_workers: false };
        let read_result = read(&mut functions);
        let Functions { sender, batch, .. } = functions;
        drop(sender);
        queue.check(batch);
        queue.work();
        read_result
    });
    match (queue.first_error.into_inner(), read_result) {
        (Some(error), Ok(()) | Err(Error::Invalid { .. } | Error::PartTooLarge { .. })) => {
            Err(from_parser_error(error))
        }
        (_, read_result) => read_result,
    }
}

pub(super) struct Functions<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    queue: &'scope WorkQueue,
    sender: SyncSender<Batch>,
    batch: Batch,
    has_workers: bool,
}

impl Functions<'_, '_> {
    /// Queues a function whose `body` starts at `position` in the stream. An error may be about an
    /// earlier function.
    pub(super) fn add(
        &mut self,
        function: Function,
        body: &[u8],
        position: u64,
    ) -> Result<(), Error> {
        if body.len() > MAX_BATCHED_FUNCTION {
            let mut allocations = FuncValidatorAllocations::default();
            let checked = validate_function(function, body, position, &mut allocations);
            return checked.map_err(from_parser_error);
        }
        let start = self.batch.code.len();
        self.batch.code.extend_from_slice(body);
        self.batch.functions.push((function, start..start + body.len(), position));
        if self.batch.code.len() < BATCH_BYTES && self.batch.functions.len() < BATCH_FUNCTIONS {
            return Ok(());
        }
        self.start_workers();
        if let Err(TrySendError::Full(batch)) = self.sender.try_send(mem::take(&mut self.batch)) {
            self.queue.check(batch);
        }
        self.queue.first_error.lock().clone().map_or(Ok(()), |error| Err(from_parser_error(error)))
    }

    fn start_workers(&mut self) {
        if !mem::replace(&mut self.has_workers, true) {
            let queue = self.queue;
            for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS) {
                // If no thread can be started, the reading thread does all the work.
                let _ = thread::Builder::new().spawn_scoped(self.scope, || queue.work());
            }
        }
    }
}

#[derive(Default)]
struct Batch {
    code: Vec<u8>,
    /// Each function, with its range in `code` and its position in the stream.
    functions: Vec<(Function, Range<usize>, u64)>,
}

struct WorkQueue {
    receiver: Mutex<Receiver<Batch>>,
    first_error: Mutex<Option<wasmparser::Error>>,
}

impl WorkQueue {
    fn work(&self) {
        std::iter::from_fn(|| self.receiver.lock().recv().ok()).for_each(|batch| self.check(batch));
    }

    fn check(&self, Batch { code, functions }: Batch) {
        let mut allocations = FuncValidatorAllocations::default();
        let checked = functions.into_iter().try_for_each(|(function, range, position)| {
            validate_function(function, &code[range], position, &mut allocations)
        });
        if let Err(error) = checked {
            let mut first = self.first_error.lock();
            *first = first.take().into_iter().chain([error]).min_by_key(wasmparser::Error::offset);
        }
    }
}

fn validate_function(
    function: Function,
    body: &[u8],
    position: u64,
    allocations: &mut FuncValidatorAllocations,
) -> wasmparser::Result<()> {
    let mut validator = function.into_validator(mem::take(allocations));
    validator.validate(&FunctionBody::new(BinaryReader::new(body, position)))?;
    *allocations = validator.into_allocations();
    Ok(())
}

/// A small plugin is one batch, and starts no thread.
const BATCH_BYTES: usize = 96 << 10;
const BATCH_FUNCTIONS: usize = 2048;
const MAX_QUEUED_BATCHES: usize = 8;
/// A larger function is validated at once without being copied, so that the queue stays small.
const MAX_BATCHED_FUNCTION: usize = 512 << 10;
const MAX_THREADS: usize = 4;
