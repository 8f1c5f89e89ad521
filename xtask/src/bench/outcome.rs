//! The results of a run: the program's output and Lockstep's report.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

/// A program's output, whose results are `NAME=VALUE` words.
pub struct Printed(pub String);

impl Printed {
    pub fn text(&self, name: &str) -> Result<&str> {
        let mut pairs = self.0.split_whitespace().filter_map(|word| word.split_once('='));
        let found = pairs.find(|&(key, _)| key == name).map(|(_, value)| value);
        found.with_context(|| format!("the program printed no {name}:\n{}", self.0))
    }

    pub fn number(&self, name: &str) -> Result<f64> {
        self.text(name)?.parse().with_context(|| format!("the program's {name} is not a number"))
    }
}

/// A run of `lockstep`.
pub struct Observed {
    pub printed: Printed,
    pub report: BenchReport,
}

#[derive(Deserialize)]
pub struct BenchReport {
    pub wall_s: f64,
    pub jobs: Vec<BenchJob>,
}

impl BenchReport {
    /// The first job, after checking that every job has `ranks` ranks. An unobserved rank has no
    /// overhead, and would make a target seem met.
    pub fn job_with(&self, ranks: usize) -> Result<&BenchJob> {
        for job in &self.jobs {
            ensure!(job.ranks.len() == ranks, "lockstep saw {} of {ranks} ranks", job.ranks.len());
        }
        self.jobs.first().context("the report has no job")
    }
}

#[derive(Deserialize)]
pub struct BenchJob {
    #[serde(default)]
    pub time: BTreeMap<String, f64>,
    #[serde(default)]
    pub cores: f64,
    pub advice: Vec<BenchAdvice>,
    pub lending: Option<BenchLending>,
    pub wall_s: f64,
    pub ranks: Vec<BenchRank>,
}

#[derive(Deserialize)]
pub struct BenchRank {
    pub rank: u32,
    pub wall_s: f64,
    pub mpi_s: f64,
    pub overhead_s: f64,
    pub calls: BTreeMap<String, BenchCalls>,
}

impl BenchRank {
    pub fn count(&self, function: &str) -> f64 {
        self.calls.get(function).map_or(0.0, |calls| calls.count)
    }
}

#[derive(Default, Deserialize)]
pub struct BenchCalls {
    pub count: f64,
    pub count_range: Option<[f64; 2]>,
    pub bytes: Option<f64>,
    pub bytes_range: Option<[f64; 2]>,
    pub exact: bool,
    #[serde(default)]
    pub at_least: bool,
}

#[derive(Deserialize)]
pub struct BenchAdvice {
    pub function: Option<String>,
    pub saving_s: Option<f64>,
}

#[derive(Deserialize)]
pub struct BenchLending {
    pub slowdown: Option<f64>,
}
