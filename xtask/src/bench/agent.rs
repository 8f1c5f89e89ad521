//! A `node-agent` that observes only this benchmark's processes.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::daemon::Daemon;
use super::rig::{BenchRig, cpu_time};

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

    /// The fraction of a core that the agent uses over the next `span`, including one scrape if
    /// `is_scraped`.
    pub fn load(&self, span: Duration, is_scraped: bool) -> Result<f64> {
        let (start, before) = (Instant::now(), cpu_time(self.daemon.pid())?);
        if is_scraped {
            self.scrape()?;
        }
        sleep(span);
        Ok((cpu_time(self.daemon.pid())? - before).div_duration_f64(start.elapsed()))
    }

    pub fn resident_mb(&self) -> Result<f64> {
        self.daemon.megabytes("VmRSS")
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
    /// The total of a labelled metric's series, if it has any.
    pub fn sum(&self, name: &str) -> Option<f64> {
        let series = self.0.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{'));
        series.filter_map(|line| line.rsplit_once(' ')?.1.parse().ok()).reduce(|a: f64, b| a + b)
    }
}
