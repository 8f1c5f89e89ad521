//! What the BPF programs, the PMPI library and the agent must agree on.
//!
//! [`Function`] is the only table of MPI functions. [`RankBlock`] and [`ThreadBlock`] are the
//! counters that the probes and the PMPI library both fill, by the same code. The agent reads the
//! counters while they change.
#![cfg_attr(not(test), no_std)]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]

mod blocks;
pub mod communicator;
mod function;
mod keys;
mod kind;
mod mpi;
pub mod mpich;
pub mod persistent;
pub mod probe;
mod ranking;
pub mod shim;
mod signature;
mod spans;
mod table;
mod word;

pub use blocks::{BUCKETS, CallState, Histogram, RankBlock, Tally, ThreadBlock};
pub use function::{Function, FunctionSet};
pub use keys::{Addressee, CallSiteKey, MessagePeer};
pub use kind::CallKind;
pub use mpi::MpiAbi;
pub use persistent::Prepared;
pub use ranking::{Ranked, Ranking};
pub use signature::{Items, Persistence, Signature, count_in};
pub use spans::{CallSpan, SpanRing};
pub use word::{Stopwatch, Word, halves};
