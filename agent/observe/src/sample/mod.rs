//! The sampling source: finds where a rank spends its time from periodic copies of its stacks.
//!
//! [`sampler`] lists a rank's threads, and [`followed`] keeps each one's time. [`events`] chooses the
//! perf events, a [`ring`] takes the copies, and [`unwinder`] turns a copy into frames by the files'
//! [`tables`]. [`placer`] decides from the frames and from each file's [`owner`] whether the thread
//! was in MPI. [`activity`] decides what else it did, by the files' [`landmarks`], and [`sleeper`]
//! why it was off the CPU. A stack in newly loaded code is [`held`] until that code has been read.

mod activity;
mod code_map;
mod dispatches;
mod events;
mod filter;
mod findings;
mod followed;
mod held;
mod landmarks;
mod lifecycle;
mod linked_openmp;
mod no_counters;
mod owner;
mod placer;
mod poll_bias;
mod resources;
mod ring;
mod sampler;
mod sleeper;
mod tables;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod unwinder;

pub(crate) use self::code_map::{CodeMap, MpiCode};
pub(crate) use self::events::SampleRate;
pub(crate) use self::findings::JobFindings;
pub(crate) use self::no_counters::NoCounters;
pub(crate) use self::placer::Placer;
pub(crate) use self::ring::{SampleAccess, sample_access};
pub(crate) use self::sampler::Sampler;
pub(crate) use self::tables::CodeFiles;
pub(crate) use self::unwinder::{SampledRegisters, StackCopy};
