//! Patterns of calls for `programs/phases.c`, whose counts and bytes are known beforehand.

use super::tally::{TrueCalls, TrueTotals};

/// The work before each call.
pub const WORK_US: f64 = 20.0;

/// A name, a count and a size, as the program reads them.
type Phase = (&'static str, u32, u32);

pub struct CallPattern {
    pub name: &'static str,
    /// Enough for about 10 s.
    pub cycles: u32,
    phases: &'static [Phase],
}

pub const PATTERNS: [CallPattern; 6] = [
    CallPattern {
        name: "steady",
        cycles: 4_800,
        phases: &[("MPI_Sendrecv", 100, 8), ("MPI_Allreduce", 1, 4)],
    },
    CallPattern {
        name: "three phases of 0.3 s",
        cycles: 11,
        phases: &[
            ("MPI_Sendrecv", 15_000, 8),
            ("MPI_Allreduce", 15_000, 8),
            ("MPI_Bcast", 15_000, 8),
        ],
    },
    CallPattern {
        name: "three phases of 0.1 s",
        cycles: 33,
        phases: &[("MPI_Sendrecv", 5_000, 8), ("MPI_Allreduce", 5_000, 8), ("MPI_Bcast", 5_000, 8)],
    },
    CallPattern {
        name: "bursts",
        cycles: 25,
        phases: &[("MPI_Sendrecv", 3_000, 64), ("MPI_Allreduce", 1_000, 8), ("work", 16_000, 0)],
    },
    CallPattern {
        name: "periodic, in step with the clock",
        cycles: 10,
        phases: &[("clock", 1_000, 0), ("MPI_Bcast", 10_000, 8), ("MPI_Allreduce", 25_000, 8)],
    },
    CallPattern {
        name: "rare large messages",
        cycles: 48,
        phases: &[("MPI_Bcast", 5_000, 8), ("MPI_Bcast", 5, 1 << 18), ("MPI_Allreduce", 5_000, 8)],
    },
];

impl CallPattern {
    /// The program's arguments, given the iterations of work in a microsecond.
    pub fn arguments(&self, rate: f64, cycles: u32) -> String {
        let phases =
            self.phases.iter().map(|(name, count, bytes)| format!("{name}:{count}:{bytes}"));
        format!("{:.0} {cycles} {}", WORK_US * rate, Vec::from_iter(phases).join(" "))
    }

    /// What each rank calls.
    pub fn truth(&self, cycles: u32) -> TrueTotals {
        let mut totals = TrueTotals::new();
        for &(function, count, bytes) in self.phases.iter().filter(|it| it.0.starts_with("MPI_")) {
            let TrueCalls { count: all_calls, bytes: all_bytes } =
                totals.entry(function.into()).or_default();
            let calls = f64::from(cycles) * f64::from(count);
            *all_calls += calls;
            *all_bytes.get_or_insert(0.0) += calls * f64::from(bytes);
        }
        totals
    }
}
