//! The eBPF source: loads the BPF programs, attaches them to ranks as uprobes, and reads their maps.
//!
//! Nothing here decides which functions to probe. The budget does, and the service carries it out.

mod breakpoints;
mod calibrate;
mod link_set;
mod links;
mod programs;
mod rank;
mod slots;
mod wakeup;
mod watchdog;

pub(crate) use self::breakpoints::LinkSites;
pub(crate) use self::link_set::{LinkSet, Relinked};
pub(crate) use self::links::{LinkKind, ProbeLink};
pub(crate) use self::programs::BpfPrograms;
pub(crate) use self::rank::RankProbes;
pub(crate) use self::slots::RankLease;
