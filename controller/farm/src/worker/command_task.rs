//! Runs a task that is a command: a line of shell text, in mpi mode behind `mpirun`.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use super::context::{WorkerContext, scratch_directory};
use super::slot::{SlotProcess, SlotRequest};
use super::variables;
use crate::options::FarmMode;
use crate::protocol::{TaskAssignment, TaskResult};
use crate::rank::{RankSetup, RankTimes, efficiency, task_variables};

pub fn run(
    worker: &WorkerContext,
    slot: &mut SlotProcess,
    task: &TaskAssignment,
) -> Result<TaskResult> {
    let setup = &worker.setup;
    let scratch = (setup.mode == FarmMode::Mpi).then(scratch_directory).transpose()?;
    let rank_setup = scratch.as_ref().map(|_| RankSetup {
        id: task.id.clone(),
        cores: task.cores.clone(),
        is_measured: setup.is_measured,
        times: setup.outdir.scratch(task.task),
    });
    let prefix = match scratch.as_ref().zip(rank_setup.as_ref()) {
        Some((scratch, rank_setup)) => {
            worker.launch(task, scratch.path(), ["rank", &serde_json::to_string(rank_setup)?])?
        }
        None => Vec::new(),
    };
    let cores_of_a_process = if setup.mode == FarmMode::Mpi { 1 } else { task.cores.len() };
    let variables = (task_variables(&task.id, task.cores.len()).into_iter())
        .chain(variables::thread_limits(cores_of_a_process));
    let run = SlotRequest {
        outdir: setup.outdir.clone(),
        id: task.id.clone(),
        attempt: task.attempt,
        cpus: task.cpus_here(),
        prefix,
        line: format!("{} {}", setup.program, task.args),
        variables: variables.map(|(name, value)| (name.into(), value)).collect(),
    };

    let began = Instant::now();
    worker.watchdog.attach(task.task, slot.pid());
    worker.watchdog.start_clock(task.task);
    let end = slot.run(&run);
    worker.watchdog.detach(task.task);
    let seconds = began.elapsed().as_secs_f64();

    let times = rank_setup.map_or_else(Vec::new, |rank_setup| {
        (0..task.cores.len()).map(|rank| collect(&rank_setup.times_of(rank))).collect()
    });
    Ok(TaskResult { end: end?, seconds, efficiency: efficiency(times.into_iter()) })
}

/// Reads and removes the file to which a rank wrote its times.
fn collect(path: &Path) -> Option<RankTimes> {
    let text = fs::read(path).ok()?;
    fs::remove_file(path).ok()?;
    serde_json::from_slice(&text).ok()
}
