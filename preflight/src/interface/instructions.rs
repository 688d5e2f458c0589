//! Finds the instructions in a module's code that Envoy may not support. It only decodes the code,
//! which costs far less than validating it again.

use wasmparser::{
    BinaryReader, FunctionBody, OperatorsReader, OperatorsReaderAllocations, VisitOperator,
    VisitSimdOperator, WasmFeatures, for_each_visit_operator, for_each_visit_simd_operator,
};

use super::features::IN_ENVOY;

pub(super) struct Instructions {
    /// `EXCEPTIONS` stands for the new style alone, since `throw` belongs to both.
    pub(super) features: WasmFeatures,
    /// The largest number of targets in one `br_table`.
    pub(super) widest_branch: u32,
    /// Why some function cannot even be decoded with Envoy's features.
    pub(super) undecodable: Option<String>,
    allocations: OperatorsReaderAllocations,
}

impl Default for Instructions {
    fn default() -> Self {
        Self {
            features: WasmFeatures::empty(),
            widest_branch: 0,
            undecodable: None,
            allocations: OperatorsReaderAllocations::default(),
        }
    }
}

impl Instructions {
    pub(super) fn scan(&mut self, body: &[u8]) {
        if let Err(error) = self.decode(body) {
            self.undecodable.get_or_insert_with(|| error.message().to_owned());
        }
    }

    fn decode(&mut self, body: &[u8]) -> wasmparser::Result<()> {
        let body = FunctionBody::new(BinaryReader::new_features(body, 0, IN_ENVOY));
        let mut reader = OperatorsReader::new_with_allocs(
            body.get_binary_reader_for_operators()?,
            std::mem::take(&mut self.allocations),
        );
        while !reader.eof() {
            reader.visit_operator(self)?;
        }
        self.allocations = reader.into_allocations();
        Ok(())
    }
}

macro_rules! visit {
    ($(@$proposal:ident $op:ident $({ $($arg:ident: $ty:ty),* })? => $visit:ident ($($arity:tt)*))*) => {$(
        #[allow(unused_variables)]
        fn $visit(&mut self $($(, $arg: $ty)*)?) {
            visit!(self $proposal $op $($($arg)*)?);
        }
    )*};
    ($seen:ident mvp BrTable $targets:ident) => {
        $seen.widest_branch = $seen.widest_branch.max($targets.len())
    };
    ($seen:ident threads AtomicFence $($ordering:ident)?) => {};
    // The memory ordering is encoded in a bit of the alignment.
    ($seen:ident threads $op:ident $memarg:ident) => {
        if $memarg.align > $memarg.max_align {
            visit!($seen uses ACQUIRE_RELEASE_ATOMICS)
        }
    };
    ($seen:ident exceptions Throw $tag:ident) => {};
    ($seen:ident exceptions $($rest:tt)*) => { visit!($seen uses EXCEPTIONS) };
    ($seen:ident legacy_exceptions $($rest:tt)*) => { visit!($seen uses LEGACY_EXCEPTIONS) };
    ($seen:ident wide_arithmetic $($rest:tt)*) => { visit!($seen uses WIDE_ARITHMETIC) };
    ($seen:ident memory_control $($rest:tt)*) => { visit!($seen uses MEMORY_CONTROL) };
    ($seen:ident stack_switching $($rest:tt)*) => { visit!($seen uses STACK_SWITCHING) };
    ($seen:ident custom_descriptors $($rest:tt)*) => { visit!($seen uses CUSTOM_DESCRIPTORS) };
    ($seen:ident shared_everything_threads $($rest:tt)*) => {
        visit!($seen uses SHARED_EVERYTHING_THREADS)
    };
    ($seen:ident acquire_release_atomics $($rest:tt)*) => {
        visit!($seen uses ACQUIRE_RELEASE_ATOMICS)
    };
    ($seen:ident uses $feature:ident) => { $seen.features |= WasmFeatures::$feature };
    ($($other:ident)*) => {};
}

impl<'a> VisitOperator<'a> for Instructions {
    type Output = ();

    fn simd_visitor(&mut self) -> Option<&mut dyn VisitSimdOperator<'a, Output = ()>> {
        Some(self)
    }

    for_each_visit_operator!(visit);
}

impl VisitSimdOperator<'_> for Instructions {
    for_each_visit_simd_operator!(visit);
}
