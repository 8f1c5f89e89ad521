//! The sampling source: finds where a rank spends its time from periodic copies of its stacks.
//!
//! [`sampler`] follows a rank's threads, and each [`thread`] takes the copies. [`unwinder`] turns a
//! copy into frames by the files' [`tables`], and [`placer`] decides from the frames and from each
//! file's [`owner`] whether the thread was in MPI.

mod code_map;
mod findings;
mod lifecycle;
mod no_counters;
mod owner;
mod placer;
mod sampler;
mod tables;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod thread;
mod unwinder;

pub(crate) use self::code_map::{CodeMap, MpiCode};
pub(crate) use self::findings::JobFindings;
pub(crate) use self::no_counters::NoCounters;
pub(crate) use self::placer::Placer;
pub(crate) use self::sampler::{SampleRate, Sampler};
pub(crate) use self::tables::CodeFiles;
pub(crate) use self::thread::sample_cost_ns;
pub(crate) use self::unwinder::{SampledRegisters, StackCopy};
