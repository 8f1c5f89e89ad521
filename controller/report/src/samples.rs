//! Reports for tests, in this crate and in the crates that read reports.

use std::time::Duration;

use lockstep_model::{
    CallTotals, CoreTime, Exit, FunctionTime, JobId, JobResult, JobTotals, RankTotals, Route,
    SharingTotals, TimePart,
};
use lockstep_sched::{AdaptiveMode, AdaptiveStats};

use crate::command::JobCommand;
use crate::report::JobReport;

/// The JSON that the first release wrote of a real run. The file must never be regenerated.
#[cfg(test)]
pub const STORED: &str = include_str!("../../../tests/samples/report-1.json");

/// The JSON of a real run of a rank with OpenMP threads.
#[cfg(test)]
pub const WITH_THREADS: &str = include_str!("../../../tests/samples/report-threads.json");

/// The report of a job with these ranks, after `change` has edited its [`result`].
pub fn job(command: &str, ranks: Vec<RankTotals>, change: impl Fn(&mut JobResult)) -> JobReport {
    let mut result = result(ranks);
    change(&mut result);
    JobReport::of_local_job(&JobCommand::Shell(command.into()), result)
}

/// The result of a job that ran for 4.12 s with these ranks, and exited with 0.
pub fn result(ranks: Vec<RankTotals>) -> JobResult {
    let is_mpi = !ranks.is_empty();
    let totals = JobTotals {
        program: is_mpi.then(|| "lmp".into()),
        route: is_mpi.then_some(Route::Ebpf),
        world_size: is_mpi.then_some(ranks.len() as u32),
        ranks,
        ..JobTotals::default()
    };
    let (wall, frozen) = (Duration::from_millis(4120), Duration::ZERO);
    JobResult {
        job: JobId(1),
        exit: Some(Exit::Code(0)),
        trouble: None,
        wall,
        frozen,
        description: Default::default(),
        totals,
    }
}

/// The adaptive policy's record of a run of 4.2 s, most of it spent in sharing.
pub fn stats() -> AdaptiveStats {
    let modes = [
        (AdaptiveMode::Sharing, 3600),
        (AdaptiveMode::Measuring, 200),
        (AdaptiveMode::Uncontended, 400),
    ];
    let modes = modes.map(|(mode, ms)| (mode, Duration::from_millis(ms))).into();
    AdaptiveStats {
        modes,
        trials: 1,
        failed_trials: 0,
        gained_s: 2.1,
        unmeasured: Duration::from_millis(400),
    }
}

/// A time slicer's counters, with one switch and some parks.
pub fn totals() -> SharingTotals {
    let mut totals = SharingTotals { parks: 352, missed_deadlines: 2, ..Default::default() };
    totals.add_switch(Duration::from_micros(90));
    totals
}

/// An exact rank that ran for 4 s, of which `mpi_s` in `MPI_Send` and `MPI_Wait`.
pub fn rank(rank: u32, mpi_s: f64) -> RankTotals {
    let call = |count, share: f64, bytes| CallTotals {
        count,
        time_s: mpi_s * share,
        bytes,
        exact: true,
        ..CallTotals::default()
    };
    let calls = [
        ("MPI_Send".into(), call(8130, 0.75, Some(96_000_000))),
        ("MPI_Wait".into(), call(12, 0.25, None)),
    ];
    RankTotals {
        rank,
        host: "n1".into(),
        wall_s: 4.0,
        mpi_s,
        overhead_s: 0.016,
        exact: true,
        finalized: true,
        calls: calls.into(),
        ..RankTotals::default()
    }
}

/// A rank of one thread with these shares of core time. Each part outside MPI is in a function that
/// is named after it, such as `in_sleep`.
pub fn with_time(rank: RankTotals, shares: &[(TimePart, f64)]) -> RankTotals {
    let time: CoreTime = shares.iter().copied().collect();
    let function = |(part, share): (TimePart, f64)| FunctionTime {
        part,
        function: Some(format!("in_{}", part.name())),
        object: Some("lmp".into()),
        offset: part as u64,
        entry_offset: 0,
        time_s: share * rank.wall_s,
        serial_s: 0.0,
        formatting_s: 0.0,
    };
    let has_code = |part| !matches!(part, TimePart::Mpi | TimePart::Starved | TimePart::Unknown);
    let profile =
        time.parts().filter(|&(part, share)| share > 0.0 && has_code(part)).map(function).collect();
    RankTotals { time: Some(time), threads: Some(1), cores: Some(1), profile, ..rank }
}

/// As [`rank`], but the count and the bytes of `MPI_Send` are estimates with ranges.
pub fn estimated(number: u32, mpi_s: f64) -> RankTotals {
    let mut rank = RankTotals { exact: false, ..rank(number, mpi_s) };
    rank.calls.entry("MPI_Send".into()).and_modify(|sends| {
        (sends.exact, sends.count_range) = (false, Some([7500, 9000]));
        sends.bytes_range = Some([72_000_000, 100_000_000]);
    });
    rank
}

/// The report of a job whose ranks spent `mpi_s` in MPI, and were observed by the sampler alone.
pub fn sampled_job(mpi_s: &[f64]) -> JobReport {
    let ranks = (0..).zip(mpi_s).map(|(number, &mpi_s)| rank(number, mpi_s)).collect();
    job("x", ranks, |result| {
        result.totals.route = Some(Route::Sample);
        for rank in &mut result.totals.ranks {
            rank.exact = false;
            for calls in rank.calls.values_mut() {
                *calls = CallTotals { time_s: calls.time_s, at_least: true, ..Default::default() };
            }
        }
    })
}
