//! Joins the stages, on the observer's own thread.

pub(crate) mod api;
pub(crate) mod diagnosis;
pub(crate) mod observer;
pub(crate) mod probe_control;
pub(crate) mod process;
pub(crate) mod quota;
pub(crate) mod readable;
pub(crate) mod resolver;
pub(crate) mod symbolize;
pub(crate) mod watcher;
pub(crate) mod workers;
