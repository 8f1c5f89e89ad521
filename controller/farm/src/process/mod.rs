//! Process handling that the coordinator, the workers and the ranks share.

pub mod cpus;
pub mod helper;
pub mod reaper;
pub mod shell;
pub mod signals;
