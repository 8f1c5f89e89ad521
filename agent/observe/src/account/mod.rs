//! Sums what the sources measure into totals.

pub(crate) mod call_sites;
pub(crate) mod detail;
pub(crate) mod estimate;
pub(crate) mod jobs;
pub(crate) mod phase_series;
pub(crate) mod rank;
pub(crate) mod thread;
pub(crate) mod timeline;
pub(crate) mod traffic;
pub(crate) mod window;
