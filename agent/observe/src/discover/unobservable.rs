//! Why a process cannot be observed. `docs/observing.md` lists the causes.

use super::identity::OPT_OUT_VARIABLE;

/// The cause for a process that was started as a rank, but was never seen to call MPI.
pub(crate) const NO_CALLS: &str = "no_calls";

#[derive(Clone, Debug)]
pub(crate) struct Unobservable {
    /// A fixed word for programs, such as `stripped`.
    pub cause: &'static str,
    /// A sentence for people.
    pub reason: String,
}

impl Unobservable {
    pub fn opted_out() -> Self {
        Self::new("opted_out", format!("it has {OPT_OUT_VARIABLE}=off"))
    }

    pub fn new(cause: &'static str, reason: impl ToString) -> Self {
        Self { cause, reason: reason.to_string() }
    }
}
