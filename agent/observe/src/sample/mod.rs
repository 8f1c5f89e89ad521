//! The sampling source: finds where a thread spends its time from periodic copies of its stack.
//!
//! [`sampler`] takes the copies, and [`unwinder`] finds the outermost MPI call on each.

mod sampler;
mod tables;
mod unwinder;

pub(crate) use self::sampler::{Sampler, sample_cost_ns};
pub(crate) use self::tables::UnwindTables;
pub(crate) use self::unwinder::{SampledRegisters, StackUnwinder};
