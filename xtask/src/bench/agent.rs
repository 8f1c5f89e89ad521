//! A `node-agent` that observes only this benchmark's processes.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::daemon::Daemon;
use super::rig::BenchRig;

pub struct BenchAgent {
    daemon: Daemon,
    address: SocketAddr,
}

impl BenchAgent {
    pub fn start(rig: &BenchRig) -> Result<Self> {
        let mut agent = rig.product("node-agent");
        agent.args(["--probe", "ebpf", "--metrics", "127.0.0.1:0"]);
        agent.args(["--under", &process::id().to_string(), "--state-dir"]).arg(rig.path("state"));
        let mut daemon = Daemon::start(&mut agent, rig.path("agent.log"))?;
        let address = daemon.wait_for(|log| {
            let (_, rest) = log.split_once("serving metrics on http://")?;
            rest.split_once("/metrics")?.0.parse().ok()
        })?;
        Ok(Self { daemon, address })
    }

    pub fn pid(&self) -> Pid {
        self.daemon.pid()
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.daemon.cpu_time()
    }

    /// One of the memory sizes in the agent's `/proc/PID/status`.
    pub fn megabytes(&self, field: &str) -> Result<f64> {
        self.daemon.megabytes(field)
    }

    pub fn scrape(&self) -> Result<MetricsText> {
        let mut stream = TcpStream::connect(self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
        let mut text = String::new();
        stream.read_to_string(&mut text).context("cannot scrape the agent")?;
        Ok(MetricsText(text))
    }

    /// Stops the agent, and returns how long it took to exit.
    pub fn stop(mut self) -> Result<Duration> {
        self.daemon.stop(Signal::SIGTERM)
    }
}

/// One scrape.
pub struct MetricsText(String);

impl MetricsText {
    /// How many ranks the agent has seen, and how many of them were partial.
    pub fn ranks_and_partial(&self) -> (f64, f64) {
        let ranks = self.sum("lockstep_ranks").unwrap_or(0.0);
        (ranks, self.sum("lockstep_job_partial_ranks").unwrap_or(f64::NAN))
    }

    /// The reported cost of observing the agent's only job, and its ranks' time.
    pub fn overhead_and_wall_seconds(&self) -> Result<(f64, f64)> {
        let metric = |name| self.sum(name).with_context(|| format!("the agent has no {name}"));
        let wall = metric("lockstep_job_wall_seconds_total")?;
        Ok((metric("lockstep_job_overhead_ratio")? * wall, wall))
    }

    /// The total of a labelled metric's series, if it has any.
    pub fn sum(&self, name: &str) -> Option<f64> {
        let series = self.0.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{'));
        series.filter_map(|line| line.rsplit_once(' ')?.1.parse().ok()).reduce(|a: f64, b| a + b)
    }
}
