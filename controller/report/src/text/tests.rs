use std::time::Duration;

use lockstep_model::{Exit, FreezerKind, JobId, Unobserved};
use lockstep_sched::Policy;

use super::*;
use crate::SharingReport;
use crate::report::JobReport;
use crate::samples::{job, rank, stats, totals};

fn plain(text: &str) -> String {
    anstream::adapter::strip_str(text).to_string()
}

fn healthy() -> JobReport {
    job("mpirun lmp", vec![rank(0, 1.2), rank(1, 0.4)], |_| {})
}

/// A job with every kind of caveat, long names and huge numbers.
fn troubled() -> JobReport {
    job("x", (0..9).map(|index| rank(index, 1.0)).collect(), |result| {
        result.exit = Some(Exit::Signal(9));
        result.totals.program = Some("\x1b]0;a very long name indeed".repeat(3));
        result.totals.world_size = Some(16);
        let (cause, reason) = ("unreadable".into(), format!("cannot read /{}", "x".repeat(99)));
        result.totals.unobserved.push(Unobserved { pid: 7, cause, reason });
        for rank in &mut result.totals.ranks {
            (rank.exact, rank.finalized, rank.partial) = (false, false, rank.rank == 2);
            let mut call = rank.calls["MPI_Send"].clone();
            (call.count, call.bytes, call.exact) = (u64::MAX, Some(u64::MAX / 81), false);
            let name = |n| format!("MPI_Neighbor_alltoallw_init_{n}_c");
            rank.calls.extend((0..9).map(|n| (name(n), call.clone())));
        }
    })
}

fn corun(jobs: Vec<JobReport>) -> String {
    let sharing =
        SharingReport::new(Policy::Adaptive, Duration::from_millis(100), Some(FreezerKind::V2))
            .after(Some(&stats()), Some(totals()));
    plain(&of_corun(&Report { sharing, wall_s: 4.2, jobs }))
}

#[test]
fn the_manual_shows_what_run_prints() {
    let text = plain(&of_job(&healthy()));
    assert!(include_str!("../../../../docs/profile.md").contains(text.trim()), "{text}");
}

#[test]
fn the_manual_shows_what_corun_prints() {
    let shared = |id, name: &'static str, mpi_s| {
        job("x", vec![rank(0, mpi_s), rank(1, mpi_s / 2.0)], move |result| {
            (result.job, result.frozen) = (JobId(id), Duration::from_millis(100));
            result.totals.program = Some(name.into());
            for rank in &mut result.totals.ranks {
                (rank.frozen_s, rank.parked_s) = (0.1, rank.mpi_s * 0.9);
            }
        })
    };
    let text = corun(vec![shared(1, "ocean", 1.8), shared(2, "atmosphere", 2.0)]);
    assert!(include_str!("../../../../docs/sharing.md").contains(text.trim()), "{text}");
}

#[test]
fn trouble_is_told_within_80_columns() {
    for text in [plain(&of_job(&troubled())), corun(vec![troubled(), healthy()])] {
        assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
        let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for phrase in [
            "?]0;a very",
            "Ranks 0, 1, 2, 3, 4 and 4 more ended before MPI_Finalize",
            "Rank 2: observation began late",
            "1 process was not observed: cannot read",
            "leave out 6 of 16 ranks",
            "~ estimated",
        ] {
            assert!(words.contains(phrase), "no {phrase:?} in {text}");
        }
    }
}

#[test]
fn one_ranks_estimate_marks_the_sum_and_leaves_other_calls_exact() {
    let text = plain(&of_job(&job("x", vec![rank(0, 1.0), rank(1, 1.0)], |result| {
        result.totals.ranks[1].exact = false;
        let send = result.totals.ranks[1].calls.get_mut("MPI_Send").unwrap();
        (send.exact, send.at_least) = (false, true);
    })));
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.contains("MPI_Send ≥16.3k ~1.50 s ~75% ≥192 MB MPI_Wait 24 500 ms ~25% -"),
        "{text}"
    );
    assert!(words.contains("~75% parallel"), "{text}");
}

#[test]
fn a_command_that_is_not_mpi_gets_words_and_no_figures() {
    let text = plain(&of_job(&job("sleep 4", Vec::new(), |_| {})));
    assert!(text.contains("not an MPI program") && !text.contains('%'), "{text}");
}
