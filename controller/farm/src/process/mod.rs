//! Process handling that the coordinator, the workers and the ranks share.

pub mod helper;
pub mod host;
pub mod reaper;
pub mod shell;
pub mod signals;
