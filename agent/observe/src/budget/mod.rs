//! Decides what observing a rank may cost. Pure: spending and time go in, decisions come out.

mod governor;
mod selection;
mod share;

pub(crate) use self::governor::{DEPTH_NS, FREE_CALLS, Governor};
pub(crate) use self::selection::ProbeSelection;
pub use self::share::Budget;
