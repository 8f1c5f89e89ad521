//! Sums over ranks: of their time, and of their MPI calls by function.

use std::collections::BTreeMap;
use std::iter::Sum;

use serde::Serialize;

use crate::accuracy::Accuracy;
use crate::totals::{CallTotals, RankTotals};

/// The time of some ranks, in seconds summed over the ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeSum {
    /// From the end of `MPI_Init` to the start of `MPI_Finalize`.
    pub wall_s: f64,
    /// Not frozen.
    pub running_s: f64,
    /// Neither frozen nor in MPI.
    pub useful_s: f64,
    /// In MPI, without frozen time.
    pub mpi_s: f64,
    /// Frozen for other jobs' slices or by suspension.
    pub frozen_s: f64,
    /// Parked, which is part of `mpi_s`.
    pub parked_s: f64,
    /// Taken by probes, the sampler or the PMPI library.
    pub overhead_s: f64,
}

impl TimeSum {
    /// Adds up the time of `ranks`.
    pub fn of<'a>(ranks: impl IntoIterator<Item = &'a RankTotals>) -> Self {
        let mut sum = Self::default();
        for rank in ranks {
            sum.wall_s += rank.wall_s;
            sum.running_s += rank.running_s();
            sum.useful_s += rank.useful_s();
            sum.mpi_s += rank.mpi_s;
            sum.frozen_s += rank.frozen_s;
            sum.parked_s += rank.parked_s;
            sum.overhead_s += rank.overhead_s;
        }
        sum
    }

    /// How the time is divided, or `None` until a rank has run.
    pub fn shares(&self) -> Option<TimeShares> {
        let all_s = self.useful_s + self.mpi_s + self.frozen_s;
        (all_s > 0.0).then(|| TimeShares {
            compute: self.useful_s / all_s,
            mpi: self.mpi_s / all_s,
            frozen: self.frozen_s / all_s,
        })
    }

    /// `seconds`, such as one function's time, as a fraction of the ranks' wall time.
    pub fn share_of_wall(&self, seconds: f64) -> f64 {
        if self.wall_s > 0.0 { seconds / self.wall_s } else { 0.0 }
    }
}

/// Fractions of some ranks' time, which add up to 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct TimeShares {
    /// Neither frozen nor in MPI.
    pub compute: f64,
    /// In MPI.
    pub mpi: f64,
    /// Frozen by Lockstep.
    pub frozen: f64,
}

/// MPI calls, summed over ranks or over functions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallSum {
    /// The number of calls begun.
    pub count: u64,
    /// Seconds inside the calls.
    pub time_s: f64,
    /// Bytes sent, if every term of the sum has a known size.
    pub bytes: Option<u64>,
    /// The accuracy of `count` and `bytes`. It is never better than `time_accuracy`.
    pub count_accuracy: Accuracy,
    /// The accuracy of `time_s`.
    pub time_accuracy: Accuracy,
}

impl CallSum {
    const ZERO: Self = Self {
        count: 0,
        time_s: 0.0,
        bytes: Some(0),
        count_accuracy: Accuracy::Exact,
        time_accuracy: Accuracy::Exact,
    };

    /// One rank's term. In a job with missing ranks, even exact terms add up to a lower bound.
    fn of(calls: &CallTotals, job: Accuracy) -> Self {
        let time_accuracy =
            if job.is_complete() { Accuracy::exact_if(calls.exact) } else { Accuracy::Incomplete };
        Self {
            count: calls.count,
            time_s: calls.time_s,
            bytes: calls.bytes,
            count_accuracy: if calls.at_least { Accuracy::Incomplete } else { time_accuracy },
            time_accuracy,
        }
    }

    /// The calls of both sums together.
    pub fn plus(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            time_s: self.time_s + other.time_s,
            bytes: self.bytes.zip(other.bytes).and_then(|(a, b)| a.checked_add(b)),
            count_accuracy: self.count_accuracy.max(other.count_accuracy),
            time_accuracy: self.time_accuracy.max(other.time_accuracy),
        }
    }
}

impl Sum for CallSum {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::ZERO, Self::plus)
    }
}

/// The calls of one MPI function by all of a job's ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct FunctionSum {
    /// The function's C name, such as `MPI_Send`.
    pub name: String,
    /// The sum over ranks.
    pub calls: CallSum,
    /// The most seconds that any one rank spent in the function.
    pub max_rank_s: f64,
}

/// Sums the calls of a job with the given accuracy. The function with the most time comes first.
pub(crate) fn by_function(ranks: &[RankTotals], job: Accuracy) -> Vec<FunctionSum> {
    let mut by_name = BTreeMap::new();
    for (name, calls) in ranks.iter().flat_map(|rank| &rank.calls) {
        let empty = || FunctionSum { name: name.clone(), calls: CallSum::ZERO, max_rank_s: 0.0 };
        let function = by_name.entry(name).or_insert_with(empty);
        function.calls = function.calls.plus(CallSum::of(calls, job));
        function.max_rank_s = function.max_rank_s.max(calls.time_s);
    }
    let mut functions: Vec<_> = by_name.into_values().collect();
    functions.sort_by(|a, b| b.calls.time_s.total_cmp(&a.calls.time_s));
    functions
}
