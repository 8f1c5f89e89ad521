//! A `node-agent` that sees only this test's jobs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};

use crate::command::Cmd;
use crate::job::TestJob;
use crate::ledger::Ledger;
use crate::metrics::{self, CALLS, Scrape};
use crate::process::TestProcess;
use crate::product::{Products, Route};
use crate::rig::Rig;

/// A running agent, with its exporter on a free port of the loopback address.
pub struct TestAgent<'rig> {
    rig: &'rig Rig,
    route: Route,
    shim: String,
    socket: PathBuf,
    /// The agent's process.
    pub process: TestProcess<'rig>,
    /// The address at which the agent serves metrics.
    pub address: String,
}

impl<'rig> TestAgent<'rig> {
    /// Starts an agent on this route, and waits until it is ready.
    pub fn start(rig: &'rig Rig, route: Route) -> Result<Self> {
        Self::start_with(rig, &Products::built()?, route, &["--probe", &route.to_string()])
    }

    /// Starts an agent with these flags, which should lead it to take `route`.
    pub fn start_with(
        rig: &'rig Rig,
        products: &Products,
        route: Route,
        flags: &[&str],
    ) -> Result<Self> {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        route.need()?;
        let state = rig.path(format!("agent-{}", STARTED.fetch_add(1, Ordering::Relaxed)));
        let command = (products.node_agent().args(flags))
            .args(["--under", &std::process::id().to_string(), "--metrics", "127.0.0.1:0"])
            .args(["--state-dir", &state.display().to_string()]);
        let mut process = rig.spawn(&command)?;
        let address = process.logged_address("serving metrics on http://")?;
        let (shim, socket) = (products.shim(), state.join("pmpi.sock"));
        Ok(Self { rig, route, shim, socket, process, address })
    }

    /// The agent's state directory, through which commands find it.
    pub fn state_dir(&self) -> PathBuf {
        self.socket.with_file_name("")
    }

    /// `command` with the PMPI library preloaded and pointed at this agent.
    pub fn with_shim(&self, command: Cmd) -> Cmd {
        command.env("LD_PRELOAD", &self.shim).env("LOCKSTEP_SOCKET", self.socket.display())
    }

    /// `command` set up so that this agent observes it. Only the PMPI library needs a change.
    pub fn visible(&self, command: Cmd) -> Cmd {
        if self.route == Route::Pmpi { self.with_shim(command) } else { command }
    }

    /// Runs a job that must succeed, and checks that the agent exports only that job, with exact
    /// counts.
    pub fn ensure_observes(&self, job: &TestJob) -> Result<()> {
        self.rig.run(&self.visible(job.command()))?.succeeded()?;
        self.ensure_exact(&[job])
    }

    /// A `lockstep` command that asks this agent.
    pub fn ask(&self, subcommand: &str) -> Result<Cmd> {
        let state = self.socket.with_file_name("");
        Ok(Products::built()?.lockstep(subcommand).arg("--state-dir").arg(state.display()))
    }

    /// Scrapes the agent's metrics.
    pub fn metrics(&self) -> Result<Scrape> {
        Scrape::parse(&metrics::get(&self.address, "/metrics")?)
    }

    /// Waits until the agent counts `count` running ranks.
    pub fn wait_for_ranks(&self, count: u32) -> Result<()> {
        self.rig.eventually(|| {
            let metrics = self.metrics()?;
            let running = (metrics.named("lockstep_ranks"))
                .filter(|sample| !["starting", "finished"].contains(&sample.label("phase")))
                .map(|sample| sample.value);
            ensure!(running.sum::<f64>() == f64::from(count));
            Ok(())
        })
    }

    /// The metrics once no job is running and at least `jobs` have been seen.
    pub fn final_metrics(&self, jobs: usize) -> Result<Scrape> {
        self.rig.eventually(|| {
            let metrics = self.metrics()?;
            ensure!(metrics.sum("lockstep_jobs") == 0.0, "a job is still listed as running");
            let seen = metrics.named("lockstep_job_info").count();
            ensure!(seen >= jobs, "the agent lists {seen} jobs, not {jobs}");
            Ok(metrics)
        })
    }

    /// Checks that the metrics have these ended jobs and no other, with exact counts and bytes.
    pub fn ensure_exact(&self, jobs: &[&TestJob]) -> Result<()> {
        let metrics = self.final_metrics(jobs.len())?;
        ensure!(metrics.sum("lockstep_job_partial_ranks") == 0.0, "a rank was observed late");
        let mut unmatched = metrics.by_job(CALLS);
        let mut bytes = metrics.by_job("lockstep_mpi_bytes_total");
        for job in jobs {
            let ledgers = job.ledgers()?;
            let made = Ledger::counts(&ledgers);
            let id = unmatched.iter().find(|(_, calls)| **calls == made).map(|(id, _)| id.clone());
            let Some(id) = id else { anyhow::bail!("made {made:?}\nexported {unmatched:?}") };
            unmatched.remove(&id);
            ensure_bytes(&bytes.remove(&id).unwrap_or_default(), &ledgers)?;
        }
        ensure!(unmatched.is_empty(), "other jobs are exported: {unmatched:?}");
        let inexact: Vec<_> =
            metrics.named("lockstep_mpi_exact").filter(|s| s.value < 1.0).collect();
        ensure!(inexact.is_empty(), "not marked as exact: {inexact:?}");
        Ok(())
    }
}

fn ensure_bytes(exported: &BTreeMap<String, f64>, ledgers: &[Ledger]) -> Result<()> {
    let mut sent = BTreeMap::<String, f64>::new();
    for (function, recorded) in ledgers.iter().flat_map(|ledger| &ledger.calls) {
        if let Some(bytes) = recorded.bytes {
            *sent.entry(function.clone()).or_default() += bytes as f64;
        }
    }
    ensure!(*exported == sent, "bytes sent {sent:?}\nexported {exported:?}");
    Ok(())
}
