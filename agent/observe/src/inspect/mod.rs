//! Looks at a job's ranks from outside, with no probe and no `ptrace`, while they run.
//!
//! Each [`thread`] is sampled, and its stack is [unwound](unwind) to find its [`place`]. A tripwire
//! says whether a call ever returns. If it does not, [`dataflow`] recovers its arguments, and
//! [`wait`] says whom they name. An observer's [`counters`] add exact times where it has them.

mod address_space;
mod arguments;
mod counters;
mod dataflow;
mod freezer;
mod fuzz_entry;
mod perf_events;
mod position;
mod rank;
mod rank_list;
mod run;
mod thread;
mod unwind;
mod unwind_rules;

pub(crate) use self::counters::{CallProgress, ProbeCounters};
pub(crate) use self::fuzz_entry::fuzz_functions;
pub(crate) use self::rank_list::ListedRank;
pub use self::rank_list::Roster;
