//! Which functions of a library get one link for all its ranks.
//!
//! With a link for each rank, attaching takes time in the square of their number, and every hit
//! runs every rank's handler. One link for all has neither cost, but it traps every process that
//! maps the library, so it can hold only what none of them refuses.

use lockstep_abi::FunctionSet;

/// Up to this many ranks on a library each have links of their own.
pub(crate) const MAX_UNSHARED_RANKS: usize = 4;

/// What one rank asks of its library's probes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ProbeDemand {
    /// The functions that should have probes now, and whose probes are all in the library.
    pub wanted: FunctionSet,
    /// The functions that must have none now.
    pub refused: FunctionSet,
    pub hot: FunctionSet,
}

/// The functions for the shared link. The ranks of one job have their windows together, so their
/// hot functions can come and go in it. With several jobs, each rank probes those for itself.
pub(crate) fn shared_functions(ranks: &[ProbeDemand], is_one_job: bool) -> FunctionSet {
    let any = |set: fn(&ProbeDemand) -> FunctionSet| {
        ranks.iter().fold(FunctionSet::default(), |all, rank| all | set(rank))
    };
    let contended = if is_one_job { FunctionSet::default() } else { any(|rank| rank.hot) };
    any(|rank| rank.wanted) - any(|rank| rank.refused) - contended
}

#[cfg(test)]
mod tests {
    use lockstep_abi::Function;

    use super::*;

    fn set(stems: &str) -> FunctionSet {
        stems.split_whitespace().map(|stem| Function::from_stem(stem).unwrap()).collect()
    }

    #[test]
    fn a_function_that_is_hot_in_one_job_is_not_shared_with_another() {
        let rank = |wanted, refused, hot| ProbeDemand {
            wanted: set(wanted),
            refused: set(refused),
            hot: set(hot),
        };
        let calm = rank("Test Bcast", "", "");
        let (shed, in_window) = (rank("Send", "Test", "Test"), rank("Send Test", "", "Test"));
        assert!(shared_functions(&[calm, shed], false) == set("Send Bcast"));
        assert!(shared_functions(&[calm, in_window], false) == set("Send Bcast"));
        assert!(shared_functions(&[in_window; 2], true) == set("Send Test"));
    }
}
