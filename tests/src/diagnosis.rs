//! The output of `lockstep why --json`, and jobs that hang in known ways.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use serde::Deserialize;
use serde_json::Value;

use crate::command::Cmd;
use crate::job::TestJob;
use crate::mpi::Mpi;
use crate::rig::Rig;
use crate::{cmd, host};

const SOURCE: &str = include_str!("../programs/hang.c");

/// A job's diagnosis.
#[derive(Debug, Deserialize)]
pub struct WhyOutput {
    /// The daemon's name for the job.
    pub job: Option<String>,
    /// The verdict, such as `deadlock`.
    pub verdict: String,
    /// The finding for each MPI world.
    pub worlds: Vec<Value>,
    /// The state of each rank, in rank order.
    pub ranks: Vec<Value>,
}

impl WhyOutput {
    /// Checks that a rank is in this function, called from the line of `hang.c` with this mark.
    pub fn ensure_call(&self, rank: usize, function: &str, mark: &str) -> Result<()> {
        let rank = self.ranks.get(rank).context("a rank is missing")?;
        let line = SOURCE.lines().position(|line| line.contains(&format!("[{mark}]")));
        let frame = &rank["frames"][0];
        ensure!(rank["function"] == function, "not in {function}: {rank}");
        ensure!(frame["file"] == "hang.c" && frame["line"] == line.context("no such mark")? + 1);
        Ok(())
    }
}

impl Rig {
    /// A job that runs one scenario of `hang.c`.
    pub fn hang(&self, mpi: Mpi, scenario: &str) -> Result<TestJob<'_>> {
        self.job_of(mpi, cmd![mpi.compile(self, "hang.c", &["-g"])?, scenario])
    }

    /// Waits until both ranks of the `hang.c` job with this name have reached the point where they
    /// hang.
    pub fn hanging(&self, job: &str) -> Result<[Pid; 2]> {
        let pid = |rank| {
            let text = self.read(&format!("{job}.{rank}.pid"))?;
            anyhow::Ok(Pid::from_raw(text.strip_suffix('\n').context("half written")?.parse()?))
        };
        let pids = self.eventually(|| Ok([pid(0)?, pid(1)?]))?;
        for pid in pids {
            // A rank hangs microseconds after writing its pid file, with no sleep in between. So it
            // is there once it sleeps, or has used 100 ms of CPU time.
            let (before, _) = host::cpu_time_and_sleep(pid)?;
            self.until(|| {
                let (used, is_asleep) = host::cpu_time_and_sleep(pid)?;
                Ok(is_asleep || used - before > Duration::from_millis(100))
            })?;
        }
        Ok(pids)
    }

    /// Runs a `lockstep why` command once.
    pub fn diagnose(&self, why: &Cmd) -> Result<WhyOutput> {
        let output = self.run(&why.clone().args(["--json", "--watch", "0.5"]))?.succeeded()?;
        Ok(serde_json::from_str(&output.stdout)?)
    }

    /// Runs `lockstep why` until it answers, and checks that the answer is `verdict`.
    pub fn expect_verdict(&self, why: &Cmd, verdict: &str) -> Result<WhyOutput> {
        let diagnosis = self.eventually(|| self.diagnose(why))?;
        ensure!(diagnosis.verdict == verdict, "{diagnosis:?}");
        Ok(diagnosis)
    }
}
