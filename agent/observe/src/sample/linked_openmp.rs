//! Finds an OpenMP runtime that is linked into a program, so that its spinning does not pass for the
//! program's own work.

use std::ops::Range;

use memchr::memmem;

use crate::binary::{Image, SymbolTable, UnwindTable, has_pause};

/// The runtime's C functions, by the start of their names.
const PREFIXES: [&str; 4] = ["GOMP_", "gomp_", "__kmp", "omp_get_"];
/// Parts of the mangled names of its C++ functions.
const CPP_PARTS: [&str; 2] = ["__kmp_", "kmp_flag"];
/// Environment variables that libgomp, and libomp or libiomp5, read. Their names survive stripping.
const VARIABLES: [&str; 2] = ["GOMP_SPINCOUNT", "KMP_BLOCKTIME"];

/// What is known of one of the runtime's functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RuntimeCode {
    /// Such as `omp_get_wtime`, which a program may call all the time.
    Query,
    Internal,
    /// Code with no name that may be one of the runtime's waiting loops.
    MaySpin,
}

/// The addresses of the runtime's functions in the file. Empty if it has no runtime of its own.
pub(super) fn functions(image: &Image) -> Vec<(Range<u64>, RuntimeCode)> {
    if !may_hold_runtime(image) {
        return Vec::new();
    }
    let named = named_functions(image);
    if !named.is_empty() || !names_a_variable(image) {
        return named;
    }
    spinning_functions(image).into_iter().map(|it| (it, RuntimeCode::MaySpin)).collect()
}

/// A runtime starts threads. Asking that of the imports spares most programs the reading of their
/// whole symbol table.
fn may_hold_runtime(image: &Image) -> bool {
    let (mut is_dynamic, mut starts_threads, mut imports_runtime) = (false, false, false);
    SymbolTable::imports(image, |name| {
        is_dynamic |= !name.is_empty();
        starts_threads |= name == b"pthread_create";
        imports_runtime |= name.starts_with(b"GOMP_") || name.starts_with(b"__kmpc_");
    });
    !is_dynamic || starts_threads && !imports_runtime
}

fn named_functions(image: &Image) -> Vec<(Range<u64>, RuntimeCode)> {
    let mut found = Vec::new();
    SymbolTable::definitions(image, |name, addresses| {
        let is_runtimes = PREFIXES.iter().any(|it| name.starts_with(it.as_bytes()))
            || name.starts_with(b"_Z")
                && CPP_PARTS.iter().any(|it| memmem::find(name, it.as_bytes()).is_some());
        if is_runtimes && !addresses.is_empty() {
            let is_query = name.starts_with(b"omp_");
            found.push((
                addresses,
                if is_query { RuntimeCode::Query } else { RuntimeCode::Internal },
            ));
        }
    });
    found
}

fn names_a_variable(image: &Image) -> bool {
    let text = image.read_named(".rodata").unwrap_or_default();
    VARIABLES.iter().any(|it| memmem::find(&text, it.as_bytes()).is_some())
}

/// On x86-64 every waiting loop of these runtimes has a `pause`. On arm64 nothing marks them, so all
/// the program's code is in doubt, as it is without an unwind table to give the functions' bounds.
fn spinning_functions(image: &Image) -> Vec<Range<u64>> {
    let Some(text) = image.section(".text") else { return Vec::new() };
    let marked = || {
        let (table, code) = (UnwindTable::read(image).ok()?, image.read(text).ok()?);
        // Functions that overlap, as in a crafted file, would be decoded over and over.
        let mut end = text.address;
        let pauses = |function: &Range<u64>| {
            let start = end.max(function.start);
            end = end.max(function.end);
            let [from, to] =
                [start, function.end].map(|it| it.saturating_sub(text.address) as usize);
            code.get(from..to).is_some_and(has_pause)
        };
        Some(table.functions().filter(pauses).collect())
    };
    cfg!(target_arch = "x86_64").then(marked).flatten().unwrap_or_else(|| vec![text.addresses()])
}
