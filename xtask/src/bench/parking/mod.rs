//! Parking on a full node, in a model that is checked against real runs with two ranks.

mod model;

use std::time::Duration;

use anyhow::Result;

use self::model::{ModelJob, ParkCosts, StepEnd};
use super::rig::BenchRig;
use super::sharing::adaptive_ratio;
use super::sharing::mixes::MixProgram::Step;
use super::sharing::mixes::{Mix, skewed};
use super::table::{ResultTable, percent, verdict};
use crate::shell::step;

/// The real runs, each with its heavy rank's milliseconds in a step.
const PAIRS: [(Mix, f64); 2] = [
    (skewed("2 ranks, allreduce, 2 ms", &[Step("--step-us 2000"); 2]), 2.0),
    (skewed("2 ranks, allreduce, 10 ms", &[Step("--step-us 10000"); 2]), 10.0),
];
/// The share of a skewed pair's core time that is waiting.
const PAIR_WAITING: f64 = 0.4;

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    step("The costs of a park");
    let printed = rig.native(&format!("./park.{}", rig.mpis[0].suffix()))?;
    let cost = |name: &str| {
        printed.number(&format!("{name}_us")).map(|us| Duration::from_secs_f64(us / 1e6))
    };
    let costs = ParkCosts {
        freeze: cost("freeze")?,
        thaw: cost("thaw")?,
        resume: cost("resume")?,
        wake: cost("wake")?,
        wake_cpu: cost("wake_cpu")?,
        look: cost("look")?,
        migration: cost("migration")?,
    };
    let mut table = ResultTable::new(
        format!("Parking, in a model with these measured costs: {}", printed.0.trim()),
        &[
            "Job",
            "Waiting",
            "Recovered",
            "Slowdown",
            "Agent, cores",
            "Recovered in real runs",
            "Target",
        ],
    );
    let mut row = |name: &str, job: ModelJob, real: Option<f64>| {
        let outcome = job.compare(costs, rig.pick(200, 20));
        let target = match real {
            Some(real) => verdict("within 15 points", (outcome.recovered - real).abs() <= 0.15),
            None => {
                verdict("≥ 60%, < 1 core", outcome.recovered >= 0.6 && outcome.agent_cores < 1.0)
            }
        };
        let shares = [outcome.waiting, outcome.recovered, outcome.slowdown].map(percent);
        let rest =
            [format!("{:.2}", outcome.agent_cores), real.map(percent).unwrap_or_default(), target];
        table.row([name.into()].into_iter().chain(shares).chain(rest));
    };
    for (name, end) in [
        ("128 ranks, stencil, 10 ms", StepEnd::Halo),
        ("128 ranks, allreduce, 10 ms", StepEnd::Allreduce),
    ] {
        row(name, ModelJob { work_ms: vec![5.0..15.0; 128], end }, None);
    }
    for (mix, heavy_ms) in PAIRS {
        // The runs are long, so that their start counts for little.
        let mix = Mix { length: 3.0, ..mix };
        let real = (1.0 - adaptive_ratio(rig, &mix, rig.rounds(3))?.median()) / PAIR_WAITING;
        let work_ms = [heavy_ms, heavy_ms / 5.0].map(|ms| ms..ms).into();
        row(mix.name, ModelJob { work_ms, end: StepEnd::Allreduce }, Some(real));
    }
    Ok(table)
}
