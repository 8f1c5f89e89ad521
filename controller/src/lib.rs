//! The controller, as a service (`server`), in one process (`local`) or in a batch job (`pilot`).

pub mod cli;
mod client;
mod exit;
mod launch;
mod local;
mod pilot;
mod server;
mod terminal;
