//! A controller and an agent in one process, for `lockstep run` and `corun`.

mod batch;
mod controller;
mod deadlock;
mod interrupt;
mod other_nodes;
mod scratch;
pub mod site;

pub use batch::{LocalBatch, run};
pub use other_nodes::{NODE_COMMAND, observe_for_run};
