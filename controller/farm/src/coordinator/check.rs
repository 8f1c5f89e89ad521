//! `--check`: validates a farm's input, and forecasts how well its tasks would fill the cores.

use std::fmt;

use anyhow::Result;
use lockstep_sched::farm::CorePool;
use lockstep_sched::farm::simulation::{self, MpiSchedulerMode, SimulatedTask};
use lockstep_text::figures::plural;
use serde::Serialize;

use super::plan;
use crate::input::commands_file::CommandsFile;
use crate::input::demands::DemandFitter;
use crate::options::{FarmOptions, Warn};

/// The result of a successful `--check`.
#[derive(Debug, Serialize)]
pub struct FarmCheck {
    tasks: usize,
    /// Present if `--cores` was given.
    forecast: Option<FarmForecast>,
}

/// Makespans on one node, in units of cost, if the costs are true and tasks scale perfectly.
#[derive(Debug, Serialize)]
struct FarmForecast {
    cores: u32,
    load_balance: f64,
    makespan: f64,
    lower_bound: f64,
    /// MPIScheduler's makespan, in the better of its two allocation modes.
    mpi_scheduler: f64,
}

/// Checks the commands file and the program. Nothing is run or written.
pub fn check(options: &FarmOptions, warn: Warn) -> Result<FarmCheck> {
    let (program, _) = plan::examine(options)?;
    let (mut source, commands) = CommandsFile::open(&options.commands, program.mode, warn)?;
    let Some(cores) = options.cores.filter(|_| commands.len() > 0) else {
        return Ok(FarmCheck { tasks: commands.len(), forecast: None });
    };
    let (mut demands, mut tasks) =
        (DemandFitter::new(program.mode, cores, options.shrinks), Vec::new());
    for (_, task) in commands.since(0) {
        match demands.of(&task) {
            Ok(demand) => {
                tasks.push(SimulatedTask { demand, core_seconds: task.cost.max(1) as f64 })
            }
            Err(problem) => source.refuse(problem, warn),
        }
    }
    source.ensure_no_bad_lines()?;
    let makespan = simulation::makespan(CorePool::new([vec![0; cores as usize]], false), &tasks);
    let work: f64 = tasks.iter().map(|task| task.core_seconds).sum();
    let [split, fork] =
        [MpiSchedulerMode::Split, MpiSchedulerMode::Fork].map(|it| it.makespan(cores, &tasks));
    let forecast = FarmForecast {
        cores,
        load_balance: work / (f64::from(cores) * makespan),
        makespan,
        lower_bound: simulation::lower_bound(cores, &tasks),
        mpi_scheduler: split.min(fork),
    };
    Ok(FarmCheck { tasks: commands.len(), forecast: Some(forecast) })
}

impl fmt::Display for FarmCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}, and no bad line", plural(self.tasks, "task"))?;
        let Some(forecast) = &self.forecast else { return Ok(()) };
        let (cores, balance) = (plural(forecast.cores as usize, "core"), forecast.load_balance);
        writeln!(f, "If the costs are true, the load balance on {cores} will be {balance:.2}.")?;
        writeln!(
            f,
            "In units of cost the farm takes {:.1}; the lower bound is {:.1}, and MPIScheduler takes {:.1}.",
            forecast.makespan, forecast.lower_bound, forecast.mpi_scheduler
        )
    }
}
