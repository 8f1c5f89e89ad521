//! The costs that a workload's rounds show, in percent of its time.

use super::pace::Pace;
use super::stretches::{Arm, Round};
use crate::bench::interval::Interval;
use crate::bench::workload::Workload;

pub struct MeasuredCosts {
    /// The time that observing took from the job.
    pub lost: Interval,
    /// The same measure of the two arms whose cost is known.
    pub control: Interval,
    pub planted: Interval,
    /// By how much observing slowed the job's progress.
    pub progress: Interval,
    pub reported: f64,
    pub hits_a_second: f64,
}

impl MeasuredCosts {
    /// `hit_s` is the cost of one hit of a probe.
    ///
    /// A loop consists of even segments, so these show all that it loses. An application's are
    /// between its calls. They show neither a hit nor the wait for a rank that was interrupted, so
    /// the job is taken to lose all hits and both ranks' interruptions.
    pub fn of(workload: Workload, rounds: &[Round], hit_s: f64) -> Self {
        let percent = |log: &dyn Fn(&Round) -> f64| {
            Interval::of_differences(rounds.iter().map(log)).map(|log| 100.0 * log.exp_m1())
        };
        let (ranks, hit_s) = if workload.is_loop() { (1.0, 0.0) } else { (2.0, hit_s) };
        let interruptions = |round: &Round, arm| ranks * round.log_ratio(arm, Pace::interrupted);
        let mean = |of: fn(&Round) -> f64| rounds.iter().map(of).sum::<f64>() / rounds.len() as f64;
        Self {
            lost: percent(&|it| interruptions(it, Arm::Observed) + it.hits_a_second * hit_s),
            control: percent(&|it| interruptions(it, Arm::Control)),
            planted: percent(&|it| interruptions(it, Arm::Planted)),
            progress: percent(&|it| it.log_ratio(Arm::Observed, Pace::step_ns)),
            reported: 100.0 * mean(|it| it.reported),
            hits_a_second: mean(|it| it.hits_a_second),
        }
    }
}
