//! Reads the programs and libraries that ranks map, and MPI's structures in their memory.
//!
//! - [`elf`]: headers, symbols, unwind tables and source lines of any ELF file.
//! - [`sites`]: decodes a function and chooses the instructions to probe.
//! - [`mpi`]: what a file has to do with MPI, and how an MPI library stores communicators.
//!
//! Users control these files. They are read and never mapped, since a truncated mapping would kill
//! the agent, and every size in them is checked against a limit. A file can be on a dead server, so
//! call this module only from a worker thread.

mod elf;
mod mapped;
pub(crate) mod mapping;
mod mpi;
mod sites;
#[cfg(all(test, target_arch = "x86_64"))]
pub(crate) mod tests;

pub(crate) use self::elf::dynamic::Dependencies;
pub(crate) use self::elf::image::{FileVersion, Image, Section, open_regular};
pub(crate) use self::elf::symbols::SymbolTable;
pub(crate) use self::elf::unwind_table::{
    EhFrameReader, FRAME_POINTER, STACK_POINTER, UnwindTable,
};
pub(crate) use self::mapped::Binary;
pub(crate) use self::mpi::communicators::Communicators;
pub(crate) use self::mpi::file_cache::FileCache;
pub(crate) use self::mpi::globals::MpiGlobals;
pub(crate) use self::mpi::library::{MpiLibrary, ProbePlan};
pub(crate) use self::mpi::page_cache::{MAX_PAGES, PAGE, PageCache};
pub(crate) use self::mpi::symbols::{MpiSymbols, defines_mpi, function_named, reachable_functions};
pub(crate) use self::sites::decode::has_pause;
pub(crate) use self::sites::return_sites::return_sites;
