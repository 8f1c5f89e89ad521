//! The resources that an idle cluster uses, and whether they grow from round to round.

use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use lockstep_tests::cluster::HEAD;
use lockstep_tests::host::{self, BpfObject, frozen_by};
use lockstep_tests::{Rig, TestCluster};
use nix::unistd::Pid;

/// This host's agent is never killed, since a restart would hide its leaks.
pub const STABLE_HOST: usize = 1;
/// This host's agent is killed and stopped at random.
pub const FAULTY_HOST: usize = 2;

/// Waits until no job is left, on any list or disk, and nothing is frozen.
pub fn ensure_at_rest(rig: &Rig, cluster: &TestCluster) -> Result<()> {
    rig.eventually(|| {
        let listing = cluster.json(&["jobs"])?;
        ensure!(listing["jobs"][0].is_null(), "jobs are left: {listing}");
        for host in [STABLE_HOST, FAULTY_HOST] {
            let left = below(&cluster.state_dir(host).join("jobs"));
            ensure!(left.is_empty(), "{left:?} is left");
            let running = cluster.agent_metrics(host)?.sum("lockstep_jobs");
            ensure!(running == 0.0, "n{host} counts {running} running jobs");
        }
        let frozen = host::descendants().into_iter().find(|&pid| frozen_by(pid).is_some());
        ensure!(frozen.is_none(), "{frozen:?} is frozen");
        Ok(())
    })
}

fn below(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|it| it.path());
    paths.flat_map(|path| below(&path).into_iter().chain([path])).collect()
}

/// How far a quantity may rise without counting as a leak: a fraction, plus an absolute amount.
#[derive(Clone, Copy)]
struct Slack(f64, f64);

const COUNT: Slack = Slack(0.0, 2.0);
const KILOBYTES: Slack = Slack(0.1, 1024.0);
/// The number of series varies with the mix of jobs in the last five minutes.
const SERIES: Slack = Slack(0.25, 0.0);

struct Gauge {
    name: String,
    slack: Slack,
    /// One value for each round.
    values: Vec<f64>,
}

impl Gauge {
    /// The medians of the middle fifth of the rounds and of the last fifth.
    fn middle_and_end(&self) -> [f64; 2] {
        let rounds = self.values.len();
        [2, 4].map(|fifth| {
            let mut part =
                self.values[rounds * fifth / 5..(rounds * (fifth + 1)).div_ceil(5)].to_vec();
            part.sort_by(f64::total_cmp);
            part[part.len() / 2]
        })
    }

    fn grows(&self) -> bool {
        let ([middle, end], Slack(share, amount)) = (self.middle_and_end(), self.slack);
        end > middle * (1.0 + share) + amount
    }
}

#[derive(Default)]
pub struct History(Vec<Gauge>);

impl History {
    pub fn measure(&mut self, rig: &Rig, cluster: &TestCluster) -> Result<()> {
        let agent_pid = cluster.daemon(STABLE_HOST)?.pid();
        for (host, daemon) in [(HEAD, "controller"), (STABLE_HOST, "agent")] {
            let pid = cluster.daemon(host)?.pid();
            let entries = |name| fs::read_dir(format!("/proc/{pid}/{name}")).map(Iterator::count);
            let files = below(&cluster.state_dir(host));
            let bytes: u64 = files.iter().flat_map(fs::metadata).map(|it| it.len()).sum();
            self.note(format!("{daemon} kB"), KILOBYTES, own_kilobytes(pid)?);
            self.note(format!("{daemon} descriptors"), COUNT, entries("fd")?);
            self.note(format!("{daemon} threads"), COUNT, entries("task")?);
            self.note(format!("{daemon} files"), COUNT, files.len());
            self.note(format!("{daemon} kB on disk"), KILOBYTES, bytes as usize / 1024);
        }
        let maps = fs::read_to_string(format!("/proc/{agent_pid}/maps"))?;
        self.note("agent mappings", Slack(0.1, 0.0), maps.lines().count());
        self.note("BPF links and programs", COUNT, BpfObject::held_by(agent_pid).len());
        self.note("agent series", SERIES, cluster.agent_metrics(STABLE_HOST)?.0.len());
        self.note("controller series", COUNT, cluster.metrics()?.0.len());
        let inner = |cgroup: &PathBuf| below(cgroup).iter().filter(|path| path.is_dir()).count();
        self.note("cgroups", COUNT, rig.cgroups().iter().map(|it| 1 + inner(it)).sum());
        self.note("processes", COUNT, host::descendants().len());
        Ok(())
    }

    fn note(&mut self, name: impl Into<String>, slack: Slack, value: usize) {
        let (name, value) = (name.into(), value as f64);
        match self.0.iter_mut().find(|gauge| gauge.name == name) {
            Some(gauge) => gauge.values.push(value),
            None => self.0.push(Gauge { name, slack, values: vec![value] }),
        }
    }

    /// The latest values, as one line.
    pub fn last(&self) -> String {
        let last = |gauge: &Gauge| Some(format!("{} {}", gauge.values.last()?, gauge.name));
        self.0.iter().filter_map(last).collect::<Vec<_>>().join(", ")
    }

    pub fn ensure_flat(&self) -> Result<()> {
        let growing: Vec<_> = self.0.iter().filter(|it| it.grows()).map(|it| &it.name).collect();
        ensure!(growing.is_empty(), "these grow: {growing:?}");
        Ok(())
    }
}

impl Display for History {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "| At rest | Middle fifth | Last fifth | |\n|---|---|---|---|")?;
        self.0.iter().try_for_each(|gauge| {
            let [middle, end] = gauge.middle_and_end();
            let verdict = if gauge.grows() { "GROWS" } else { "flat" };
            writeln!(out, "| {} | {middle} | {end} | {verdict} |", gauge.name)
        })
    }
}

/// Resident memory without file-backed pages, which come and go with the page cache.
fn own_kilobytes(pid: Pid) -> Result<usize> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let field = |name: &str| -> Result<usize> {
        let (_, rest) = status.split_once(name).with_context(|| format!("no {name}"))?;
        Ok(rest.split_whitespace().next().unwrap_or_default().parse()?)
    };
    Ok(field("RssAnon:")? + field("RssShmem:")?)
}

pub fn tells_a_leak_from_noise() -> Result<()> {
    let judge = |value: fn(usize) -> usize| {
        let mut history = History::default();
        for round in 0..120 {
            history.note("descriptors", COUNT, value(round));
        }
        history.ensure_flat()
    };
    ensure!(judge(|round| 40 + round / 10).is_err(), "one lost in ten rounds is a leak");
    judge(|round| 40 + round.min(30)).context("warming up")?;
    judge(|round| if round % 7 == 0 { 90 } else { 40 + round % 2 }).context("noise")
}
