//! The public JSON, field for field as `docs/report.md` describes it, and its conversions.
//!
//! Users' scripts read these fields, so they do not follow changes to the model's totals. Records
//! within a rank, such as a call site, are the model's own; a test pins their fields to a stored
//! report. A field with a default is one that a report made by another tool may leave out.

use std::collections::BTreeMap;
use std::sync::Arc;

use lockstep_model::inspection::RankInspection;
use lockstep_model::{
    Accuracy, CallSite, CallTotals, CoreTime, Efficiency, FileBytes, FunctionTime, Hotspot,
    JobSummary, JobTotals, KindHistograms, Lending, NodeCoverage, Phase, PhaseSeries, RankTotals,
    Route, Threading, TimePart, Timeline, Traffic, Unobserved, WithoutProbes, WorldName,
};
use serde::{Deserialize, Serialize, Serializer};

use crate::advice::{Advice, JobVerdict};
use crate::hang::JobDiagnosis;
use crate::report::{JobReport, Report};
use crate::sharing::SharingReport;
use crate::slurm::SlurmDetails;

/// The version of the JSON. It rises when a field is removed or changes its meaning, but not when
/// one is added.
pub const SCHEMA: u32 = 1;
/// The most functions in a job's `hotspots`.
const MAX_HOTSPOTS: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct ReportJson {
    schema: u32,
    #[serde(flatten)]
    pub sharing: SharingReport,
    #[serde(default)]
    pub wall_s: f64,
    pub jobs: Vec<JobJson>,
}

#[derive(Serialize, Deserialize)]
pub struct JobJson {
    /// These three follow from the ranks, so they are never read back.
    #[serde(skip_deserializing)]
    verdict: String,
    #[serde(skip_deserializing)]
    advice: Vec<Advice>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    hang: Option<JobDiagnosis>,
    #[serde(default)]
    id: u64,
    name: String,
    #[serde(default)]
    command: String,
    exit_code: Option<u8>,
    signal: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    wall_s: f64,
    #[serde(default)]
    frozen_s: f64,
    #[serde(default)]
    parked_s: f64,
    #[serde(default)]
    interactive: bool,
    #[serde(default)]
    stop_with: String,
    probe: Option<Route>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mpi_version: Option<String>,
    overhead: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lending: Option<LendingJson>,
    /// These four are absent where threads were not followed. Only `cores` is read back.
    #[serde(skip_serializing_if = "Option::is_none")]
    cores: Option<u32>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    useful: Option<f64>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    time: Option<CoreTime>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    hotspots: Option<Vec<Hotspot>>,
    efficiency: Option<Efficiency>,
    #[serde(default = "yes")]
    exact: bool,
    world_size: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    worlds: Vec<WorldName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    slurm: Option<SlurmDetails>,
    #[serde(default)]
    unobserved: Vec<Unobserved>,
    ranks: Vec<RankJson>,
}

#[derive(Serialize, Deserialize)]
struct LendingJson {
    #[serde(flatten)]
    bill: Lending,
    /// These two follow from the bill.
    #[serde(skip_deserializing)]
    slowdown: Option<f64>,
    #[serde(skip_deserializing)]
    slowdown_range: Option<[f64; 2]>,
}

impl From<Lending> for LendingJson {
    fn from(bill: Lending) -> Self {
        let slowdown_range = bill.slowdown().map(|(it, error)| [it - error, it + error]);
        Self { bill, slowdown: bill.slowdown().map(|it| it.0), slowdown_range }
    }
}

#[derive(Serialize, Deserialize)]
struct RankJson(#[serde(with = "RankFields")] RankTotals);

/// A rank's fields in the JSON. Serde converts them from and to [`RankTotals`] by name, so a field
/// that the model gains or renames is a compile error here.
#[derive(Serialize, Deserialize)]
#[serde(remote = "RankTotals")]
struct RankFields {
    rank: u32,
    #[serde(default)]
    world: u32,
    host: String,
    #[serde(default)]
    pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    program: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    spawned: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    started_at: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gap_s: Option<f64>,
    wall_s: f64,
    mpi_s: f64,
    #[serde(default, skip_serializing_if = "is_zero")]
    unknown_s: f64,
    frozen_s: f64,
    parked_s: f64,
    #[serde(default)]
    overhead_s: f64,
    #[serde(default = "yes")]
    exact: bool,
    #[serde(default)]
    partial: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    without_probes: Option<WithoutProbes>,
    #[serde(default = "yes")]
    finalized: bool,
    #[serde(default, skip_serializing_if = "is_zero")]
    stalled_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    stuck: Option<Box<RankInspection>>,
    calls: BTreeMap<String, CallTotals>,
    #[serde(default)]
    histograms: BTreeMap<String, KindHistograms>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    cpus: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    runqueue_s: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<CoreTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    threads: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cores: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    threading: Option<Threading>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peak_rss_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_limit_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    files: Option<FileBytes>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    profile: Vec<FunctionTime>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traffic: Option<Traffic>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    call_sites: Vec<CallSite>,
    #[serde(skip_serializing_if = "Option::is_none")]
    phases: Option<PhaseSeries>,
    #[serde(skip)]
    uncounted_s: f64,
    #[serde(skip)]
    phase: Phase,
    #[serde(skip)]
    timeline: Option<Arc<Timeline>>,
}

fn yes() -> bool {
    true
}

fn is_zero(seconds: &f64) -> bool {
    *seconds == 0.0
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let jobs = self.jobs.iter().cloned().map(JobJson::from).collect();
        let (sharing, wall_s) = (self.sharing.clone(), self.wall_s);
        ReportJson { schema: SCHEMA, sharing, wall_s, jobs }.serialize(to)
    }
}

impl From<JobReport> for JobJson {
    fn from(job: JobReport) -> Self {
        let verdict = JobVerdict::of(&job);
        let cores = Some(job.summary.cores).filter(|cores| cores.is_sampled);
        let hottest = |_| job.hotspots(TimePart::Compute).into_iter().take(MAX_HOTSPOTS).collect();
        Self {
            cores: cores.map(|cores| cores.count),
            useful: cores.and(job.summary.useful()),
            time: cores.and_then(|cores| cores.seconds.shares()),
            hotspots: cores.map(hottest),
            mpi_version: job.mpi_version,
            verdict: verdict.headline,
            advice: verdict.advice,
            hang: job.hang,
            id: job.id,
            name: job.name,
            command: job.command,
            exit_code: job.exit_code,
            signal: job.signal,
            note: job.note,
            wall_s: job.wall_s,
            frozen_s: job.frozen_s,
            parked_s: job.summary.time.parked_s,
            interactive: job.interactive,
            stop_with: job.stop_with,
            probe: job.probe,
            overhead: job.summary.overhead,
            lending: job.summary.lending.map(Into::into),
            efficiency: job.summary.efficiency,
            exact: job.summary.accuracy.is_exact(),
            world_size: job.world_size,
            worlds: job.world_names,
            slurm: job.slurm,
            unobserved: job.unobserved,
            ranks: job.ranks.into_iter().map(RankJson).collect(),
        }
    }
}

impl From<JobJson> for JobReport {
    fn from(job: JobJson) -> Self {
        let mut totals = JobTotals {
            program: Some(job.name.clone()),
            allocated_cores: job.cores,
            lending: job.lending.map(|it| it.bill),
            world_names: job.worlds,
            world_size: job.world_size,
            unobserved: job.unobserved,
            ranks: job.ranks.into_iter().map(|RankJson(rank)| rank).collect(),
            ..JobTotals::default()
        };
        for rank in &mut totals.ranks {
            rank.exact &= rank.calls.values().all(|calls| calls.exact);
        }
        totals.ranks.sort_by_key(|rank| (rank.world, rank.rank));
        let mut summary = JobSummary::of(&totals, NodeCoverage::All);
        // If the ranks do not explain why the job is inexact, then some nodes' ranks were in doubt.
        if !job.exact && summary.accuracy == Accuracy::Exact {
            summary = JobSummary::of(&totals, NodeCoverage::Uncertain);
        }
        // The file's own figures stand: its ranks lack the agent's cost, and may be only a sample.
        summary.overhead = job.overhead;
        summary.is_part &= !job.exact;
        summary.efficiency = job.efficiency.filter(|_| !summary.is_part);
        summary.time.parked_s = job.parked_s;
        Self {
            hang: JobDiagnosis::of_stall(&totals),
            id: job.id,
            name: job.name,
            command: job.command,
            exit_code: job.exit_code,
            signal: job.signal,
            note: job.note,
            wall_s: job.wall_s,
            frozen_s: job.frozen_s,
            interactive: job.interactive,
            stop_with: job.stop_with,
            probe: job.probe,
            mpi_version: job.mpi_version,
            world_size: totals.world_size,
            world_names: totals.world_names,
            slurm: job.slurm,
            unobserved: totals.unobserved,
            ranks: totals.ranks,
            summary,
        }
    }
}
