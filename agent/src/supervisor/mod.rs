//! The supervisor thread carries out a controller's orders, and does everything that is too slow
//! for the time slicer: starting jobs, making cgroups and moving processes into them.
//!
//! There are three kinds of job:
//!
//! | Kind | Started by | Code |
//! |---|---|---|
//! | child | This process, for `lockstep run` and `corun` | [`local`] |
//! | managed | A keeper, on the order of a cluster's controller | [`managed`] |
//! | external | Anything else, such as a plain `mpirun` | [`external`] |
//!
//! [`local`], [`cluster`] and [`scavenging`] each have a main loop. All drive one
//! [`Supervisor`], which treats every kind of job alike.

pub(crate) mod cluster;
mod external;
mod job;
mod leader;
mod leaves;
mod lifecycle;
pub(crate) mod local;
mod managed;
mod meter;
mod progress;
mod rank_search;
pub(crate) mod scavenging;
mod state;
mod usage;

pub(crate) use managed::ManagedJobs;
pub(crate) use state::{Slicing, Supervisor, SupervisorInput};
