//! A controller and an agent in one process, for `lockstep run` and `corun`.

mod batch;
mod controller;
mod interrupt;

pub use batch::{LocalBatch, run};
