//! A task that is a process of its own: a shell command, or in mpi mode a launcher.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use super::context::{WorkerContext, efficiency, scratch_directory};
use super::slot::{Run, Slot};
use super::variables;
use crate::options::Mode;
use crate::protocol::{Assignment, TaskResult};
use crate::rank::{Placement, Times, task_variables};

pub fn run(worker: &WorkerContext, slot: &mut Slot, task: &Assignment) -> Result<TaskResult> {
    let setup = &worker.setup;
    let scratch = (setup.mode == Mode::Mpi).then(scratch_directory).transpose()?;
    let placement = scratch.as_ref().map(|_| Placement {
        id: task.id.clone(),
        cores: task.cores.clone(),
        shim: setup.shim.clone(),
        times: setup.outdir.scratch(task.task),
    });
    let prefix = match scratch.as_ref().zip(placement.as_ref()) {
        Some((scratch, placement)) => {
            worker.launch(task, scratch.path(), ["rank", &serde_json::to_string(placement)?])?
        }
        None => Vec::new(),
    };
    let cores_of_a_process = if setup.mode == Mode::Mpi { 1 } else { task.cores.len() };
    let variables = (task_variables(&task.id, task.cores.len()).into_iter())
        .chain(variables::thread_limits(cores_of_a_process));
    let run = Run {
        outdir: setup.outdir.clone(),
        id: task.id.clone(),
        attempt: task.attempt,
        cpus: task.cpus_here(),
        prefix,
        line: format!("{} {}", setup.program, task.args),
        variables: variables.map(|(name, value)| (name.into(), value)).collect(),
    };

    let began = Instant::now();
    worker.watch.attach(task.task, slot.pid());
    worker.watch.start_clock(task.task);
    let end = slot.run(&run);
    worker.watch.detach(task.task);
    let seconds = began.elapsed().as_secs_f64();

    let times = placement.map_or_else(Vec::new, |placement| {
        (0..task.cores.len()).map(|rank| collect(&placement.times_of(rank))).collect()
    });
    Ok(TaskResult { end: end?, seconds, efficiency: efficiency(times.into_iter()) })
}

fn collect(path: &Path) -> Option<Times> {
    let text = fs::read(path).ok()?;
    fs::remove_file(path).ok()?;
    serde_json::from_slice(&text).ok()
}
