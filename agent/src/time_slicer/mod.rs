//! The time slicer: carries out the controller's plans, on its own thread and by its own clock.
//!
//! This is the only thread that freezes and thaws. It does nothing slow: the supervisor makes
//! cgroups, moves processes and hands over open leaves. [`eligibility`] and [`turns`] decide when a
//! job is frozen; the system calls are in [`freezer`](crate::freezer).

mod command_queue;
mod eligibility;
mod freeze_state;
mod job;
mod main_loop;
mod messages;
mod parking;
mod turns;
mod warning;

pub(crate) use eligibility::{FreezeUnit, MPI_INIT_GRACE, ProcessStage};
pub(crate) use main_loop::TimeSlicerThread;
pub(crate) use messages::{SlicerCommand, SlicerEvent};
pub(crate) use parking::ParkingStyle;
