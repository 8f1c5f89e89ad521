//! `lockstep top`: a live view of the running jobs.
//!
//! [`snapshot`] asks the daemon for the jobs, and the model summarizes each. [`view`] holds the
//! selection and draws the [`list`] of jobs or the [`detail`] of one. [`live`] is the event loop.

mod canvas;
mod detail;
mod job;
mod list;
mod live;
mod marks;
mod screen;
mod snapshot;
#[cfg(test)]
mod tests;
mod view;

pub use list::plain_table;
pub use live::watch;
pub use snapshot::TopSource;
pub use view::TopView;
