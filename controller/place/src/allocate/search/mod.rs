//! `search`: tries many layouts of a job, and keeps the best.
//!
//! The cheapest layout for one job is often dear for those that follow, and how dear depends on
//! the site's work. So there are three [strategies](Strategy), and [`Trials`] finds out from the
//! site's own jobs which of them to follow.

mod divide;
mod evidence;
mod judge;
mod reorder;
mod strategy;
mod trials;

pub use self::strategy::Strategy;
pub(super) use self::trials::Trials;
