//! Simulated farms with heavy-tailed costs, by `lockstep farm --check`.

use std::f64::consts::TAU;
use std::fs;

use anyhow::Result;
use fastrand::Rng;
use serde::Deserialize;

use crate::bench::rig::BenchRig;
use crate::bench::sample::Measurements;
use crate::bench::table::{ResultTable, verdict};
use crate::shell::{RunCommand, step};

const MAX_OVER_BOUND: f64 = 1.1;
const TASKS_A_CORE: [u32; 2] = [4, 16];

/// A named distribution of tasks. Its function draws a task's cores and cost, given its size and
/// the most cores allowed.
type Shape = (&'static str, fn(&mut Rng, f64, u32) -> (u32, f64));

const SHAPES: [Shape; 3] = [
    ("one core", |_, size, _| (1, size)),
    ("powers of two, by cost", |random, size, most| {
        (1 << ((size * random.f64()) as u32).clamp(1, most).ilog2(), size)
    }),
    ("half one core, half any", |random, size, most| {
        let cores = if random.bool() { 1 } else { random.u32(1..=most) };
        (cores, size * f64::from(cores))
    }),
];

/// Log-normal with σ = 1.5, and Pareto with α = 1.5.
const SIZES: [fn(&mut Rng) -> f64; 2] = [
    |it| (1.5 * (-2.0 * (1.0 - it.f64()).ln()).sqrt() * (TAU * it.f64()).cos()).exp(),
    |it| (1.0 - it.f64()).powf(-1.0 / 1.5),
];

#[derive(Deserialize)]
struct FarmCheckOutput {
    forecast: SimulatedMakespans,
}

#[derive(Deserialize)]
struct SimulatedMakespans {
    makespan: f64,
    lower_bound: f64,
    mpi_scheduler: f64,
}

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    step("Simulated schedules");
    let mut table = ResultTable::new(
        "Simulated makespans: the median and range over farms with heavy-tailed costs.",
        &["Cores", "Widths", "Over the bound", "MPIScheduler's", "Ours / its", "Targets"],
    );
    for &cores in rig.pick(&[16, 64, 256, 1024][..], &[16]) {
        for (name, shape) in SHAPES {
            let [mut ours, mut theirs]: [Measurements; 2] = Default::default();
            let (mut is_near, mut is_ahead) = (true, true);
            let mut random = Rng::with_seed(cores.into());
            let recipes = SIZES.iter().flat_map(|size| TASKS_A_CORE.map(|each| (size, each)));
            for (size, each) in recipes.cycle().take(if cores < 256 { 12 } else { 4 }) {
                let line = |task| {
                    let size = size(&mut random);
                    let (ranks, cost) = shape(&mut random, size, cores / 4);
                    format!("t{task} {ranks} {:.0}\n", (1000.0 * cost).ceil())
                };
                let farm = forecast(rig, cores, (0..cores * each).map(line).collect())?;
                ours.push(farm.makespan / farm.lower_bound);
                theirs.push(farm.mpi_scheduler / farm.lower_bound);
                is_near &= farm.makespan <= farm.lower_bound * MAX_OVER_BOUND;
                // Allow for rounding: equal schedules can add up their times in different orders.
                is_ahead &= farm.makespan <= farm.mpi_scheduler * (1.0 + 1e-9);
            }
            let mut row = vec![cores.to_string(), name.into()];
            row.extend([&ours, &theirs, &ours.over(&theirs)].map(|ratios| ratios.spread(3)));
            let near = verdict(format!("≤ {MAX_OVER_BOUND}"), is_near);
            row.push(format!("{near}; {}", verdict("never behind", is_ahead)));
            table.row(row);
        }
    }
    Ok(table)
}

fn forecast(rig: &BenchRig, cores: u32, tasks: String) -> Result<SimulatedMakespans> {
    fs::write(rig.path("tasks.txt"), tasks)?;
    let mut check = rig.product("lockstep");
    check.args(["farm", "--check", "--json", "--mode", "fork", "--cores", &cores.to_string()]);
    let printed = check.args(["true", "tasks.txt", "out"]).read()?;
    Ok(serde_json::from_str::<FarmCheckOutput>(&printed)?.forecast)
}
