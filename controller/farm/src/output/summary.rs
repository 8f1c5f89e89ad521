//! The result of one run of a farm, and its file `summary.json`.

use std::io::{self, Write};

use anyhow::Result;
use lockstep_model::Efficiency;
use lockstep_text::figures::{elapsed, plural};
use serde::Serialize;

use super::directory::{Outdir, replace};
use super::journal::{Journal, TaskState};
use crate::input::commands::TaskList;
use crate::options::FarmMode;

pub const FILE_NAME: &str = "summary.json";
const SCHEMA: u32 = 1;

/// Why a farm ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FarmStatus {
    /// Every task is done.
    Done,
    /// A task failed.
    Failed,
    /// The farm got a signal or lost its nodes. The next run resumes it.
    Unfinished,
    /// Ctrl-C stopped the farm. The next run resumes it.
    Cancelled,
}

impl FarmStatus {
    /// The farm's exit code. 75 is `EX_TEMPFAIL`, and 130 is what shells expect after Ctrl-C.
    pub const fn exit_code(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Failed => 1,
            Self::Unfinished => 75,
            Self::Cancelled => 130,
        }
    }
}

/// How many tasks of the commands file are in each state, counting earlier runs too.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct TaskCounts {
    pub total: usize,
    pub done: usize,
    pub failed: usize,
    pub unfinished: usize,
}

impl TaskCounts {
    pub fn of(entries: &[TaskState]) -> Self {
        let unfinished = entries.iter().filter(|entry| entry.is_due).count();
        let failed = entries.iter().filter(|entry| !entry.is_due && entry.has_failed()).count();
        Self { total: entries.len(), done: entries.len() - unfinished - failed, failed, unfinished }
    }
}

/// The core-seconds that tasks held in this run.
#[derive(Default)]
pub struct CoreUsage {
    held: f64,
    /// The part of `held` whose tasks have a measured efficiency.
    measured: f64,
    /// The part of `measured` that was spent outside MPI.
    useful: f64,
}

impl CoreUsage {
    pub fn add(&mut self, core_seconds: f64, efficiency: Option<Efficiency>) {
        self.held += core_seconds;
        if let Some(efficiency) = efficiency {
            self.measured += core_seconds;
            self.useful += core_seconds * efficiency.parallel;
        }
    }
}

#[derive(Debug, Serialize)]
pub struct FarmSummary {
    schema: u32,
    pub status: FarmStatus,
    pub mode: FarmMode,
    pub cores: u32,
    pub wall_s: f64,
    pub counts: TaskCounts,
    /// The share of the cores' time in which they held a task. `None` if no task ran.
    pub load_balance: Option<f64>,
    /// The mean parallel efficiency of the measured tasks, weighted by their core-seconds.
    pub mpi_efficiency: Option<f64>,
}

impl FarmSummary {
    pub fn new(
        status: FarmStatus,
        mode: FarmMode,
        cores: u32,
        wall_s: f64,
        counts: TaskCounts,
        usage: &CoreUsage,
    ) -> Self {
        let load_balance = (usage.held > 0.0).then(|| usage.held / (f64::from(cores) * wall_s));
        let mpi_efficiency = (usage.measured > 0.0).then(|| usage.useful / usage.measured);
        Self { schema: SCHEMA, status, mode, cores, wall_s, counts, load_balance, mpi_efficiency }
    }

    /// The time, cores and efficiencies on one line, for the log and the timeline.
    pub fn figures(&self) -> String {
        let balance = self.load_balance.map(|ratio| format!(" · load balance {ratio:.2}"));
        let mpi = self.mpi_efficiency.map(|ratio| format!(" · MPI efficiency {ratio:.2}"));
        let (time, cores) = (elapsed(self.wall_s), plural(self.cores as usize, "core"));
        format!("{time} on {cores}{}{}", balance.unwrap_or_default(), mpi.unwrap_or_default())
    }

    /// Writes `summary.json`. Tasks are streamed one by one, since there can be millions.
    pub fn save(&self, outdir: &Outdir, commands: &TaskList, journal: &Journal) -> Result<()> {
        replace(&outdir.join(FILE_NAME), |file: &mut dyn Write| -> io::Result<()> {
            let head = serde_json::to_string(self)?;
            write!(file, "{},\"tasks\":[", &head[..head.len() - 1])?;
            for (id, task) in commands.since(0) {
                file.write_all(if id.0 == 0 { b"\n" } else { b",\n" })?;
                journal.write_task(id, &task, file)?;
            }
            file.write_all(b"\n]}\n")
        })
    }
}
