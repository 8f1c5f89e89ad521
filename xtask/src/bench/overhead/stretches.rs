//! Rounds of observed and unobserved stretches within one run, in random order.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::hits::HitCounter;
use super::job::LongJob;
use super::pace::Pace;
use crate::bench::agent::BenchAgent;
use crate::bench::rig::BenchRig;
use crate::bench::sample::shuffled;

/// A whole number of seconds, so that work which is done once a second is in each stretch once.
pub const STRETCH: Duration = Duration::from_secs(1);
pub const PLANTED_PERCENT: f64 = 1.0;
/// How long an agent runs before its stretch, so that it has attached and shed its probes.
const SETTLING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Arm {
    Unobserved,
    /// Unobserved too. It must show no cost.
    Control,
    /// Unobserved, with a known cost.
    Planted,
    Observed,
}

/// One stretch of each arm.
#[derive(Default)]
pub struct Round {
    paces: [Pace; 4],
    /// The overhead that the agent reported for the observed stretch, as a fraction.
    pub reported: f64,
    /// The hits of probes in the observed stretch, in all ranks.
    pub hits_a_second: f64,
}

impl Round {
    pub fn run(rig: &BenchRig, job: &LongJob, counter: &HitCounter) -> Result<Self> {
        let mut round = Self::default();
        for arm in shuffled([Arm::Unobserved, Arm::Control, Arm::Planted, Arm::Observed]) {
            round.paces[arm as usize] = match arm {
                Arm::Unobserved | Arm::Control => job.stretch(STRETCH, 0.0)?.pace()?,
                Arm::Planted => job.stretch(STRETCH, PLANTED_PERCENT / 100.0)?.pace()?,
                Arm::Observed => round.observe(rig, job, counter)?,
            };
        }
        Ok(round)
    }

    fn observe(&mut self, rig: &BenchRig, job: &LongJob, counter: &HitCounter) -> Result<Pace> {
        let agent = BenchAgent::start(rig)?;
        sleep(SETTLING);
        let (cost_before, wall_before) = reported_seconds(&agent)?;
        let hits_before = counter.runs(agent.pid())?;
        let stretch = job.stretch(STRETCH, 0.0)?;
        self.hits_a_second =
            (counter.runs(agent.pid())? - hits_before) as f64 / STRETCH.as_secs_f64();
        let (cost, wall) = reported_seconds(&agent)?;
        self.reported = (cost - cost_before) / (wall - wall_before);
        stretch.pace()
    }

    /// The logarithm of an arm's `time` over the unobserved arm's.
    pub fn log_ratio(&self, arm: Arm, time: fn(&Pace) -> f64) -> f64 {
        (time(&self.paces[arm as usize]) / time(&self.paces[Arm::Unobserved as usize])).ln()
    }
}

/// The reported cost of observing so far, and the ranks' time.
fn reported_seconds(agent: &BenchAgent) -> Result<(f64, f64)> {
    let metrics = agent.scrape()?;
    // An unobserved rank has no overhead, and would make the target seem met.
    let (ranks, _) = metrics.ranks_and_partial();
    ensure!(ranks == 2.0, "the agent saw {ranks} of 2 ranks");
    metrics.overhead_and_wall_seconds()
}
