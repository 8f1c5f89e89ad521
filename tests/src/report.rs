//! The JSON report. Its types are declared again here, so that a change to the public format fails
//! a test.
#![allow(missing_docs, reason = "the fields are those of the documented report")]

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::ledger::{Ledger, LedgerEntry};
use crate::rig::Rig;

/// The tolerance for times that come from clocks read one after another.
const ROUNDING_S: f64 = 0.002;

#[derive(Debug, Deserialize)]
pub struct ReportFile {
    pub schema: u32,
    pub jobs: Vec<ReportedJob>,
}

#[derive(Debug, Deserialize)]
pub struct ReportedJob {
    pub name: String,
    #[serde(deserialize_with = "exit_code")]
    pub exit_code: i32,
    pub world_size: Option<u32>,
    pub wall_s: f64,
    pub probe: Option<String>,
    pub exact: bool,
    pub overhead: Option<f64>,
    pub efficiency: Option<ReportedEfficiency>,
    pub ranks: Vec<ReportedRank>,
    #[serde(default)]
    pub unobserved: Vec<ReportedUnobserved>,
}

#[derive(Debug, Deserialize)]
pub struct ReportedEfficiency {
    pub parallel: f64,
    pub load_balance: f64,
    pub communication: f64,
}

#[derive(Debug, Deserialize)]
pub struct ReportedUnobserved {
    pub pid: u32,
    pub cause: String,
    pub reason: String,
}

#[derive(Debug, Deserialize)]
pub struct ReportedRank {
    pub rank: u32,
    pub world: u32,
    pub host: String,
    pub wall_s: f64,
    pub mpi_s: f64,
    #[serde(default)]
    pub unknown_s: f64,
    pub frozen_s: f64,
    pub parked_s: f64,
    pub exact: bool,
    pub partial: bool,
    pub without_probes: Option<String>,
    pub finalized: bool,
    pub calls: BTreeMap<String, ReportedCall>,
    pub histograms: BTreeMap<String, ReportedHistograms>,
    #[serde(default)]
    pub cpus: Vec<u32>,
    traffic: Option<ReportedTraffic>,
    #[serde(default)]
    pub call_sites: Vec<ReportedCallSite>,
    pub phases: Option<ReportedPhases>,
}

#[derive(Debug, Deserialize)]
pub struct ReportedTraffic {
    pub accuracy: String,
    peers: Vec<ReportedPeer>,
    pub untranslated: BTreeMap<String, u64>,
}

#[derive(Debug, Deserialize)]
struct ReportedPeer {
    rank: u32,
    messages: u64,
    bytes: u64,
}

#[derive(Debug, Deserialize)]
pub struct ReportedCallSite {
    pub function: String,
    pub caller: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub count: Option<u64>,
    pub time_s: f64,
    pub accuracy: String,
}

#[derive(Debug, Deserialize)]
pub struct ReportedPhases {
    pub step_s: f64,
    pub collective: Vec<u8>,
}

#[derive(Debug, Deserialize)]
pub struct ReportedCall {
    pub count: u64,
    pub time_s: f64,
    pub bytes: Option<u64>,
    pub exact: bool,
    #[serde(default)]
    pub at_least: bool,
    pub count_range: Option<[u64; 2]>,
    pub bytes_range: Option<[u64; 2]>,
}

#[derive(Debug, Deserialize)]
pub struct ReportedHistograms {
    pub duration_ns: Vec<ReportedBucket>,
    pub size_bytes: Vec<ReportedBucket>,
}

#[derive(Debug, Deserialize)]
pub struct ReportedBucket {
    pub below: u64,
    pub count: u64,
}

fn exit_code<'de, D: serde::Deserializer<'de>>(from: D) -> Result<i32, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or(ReportedJob::NO_EXIT))
}

impl ReportFile {
    /// Reads a report, and checks what must hold of every report.
    pub fn read(rig: &Rig, name: &str) -> Result<Self> {
        let report: Self = serde_json::from_str(&rig.read(name)?).context(name.to_owned())?;
        ensure!(report.schema == 1);
        for job in &report.jobs {
            job.check_consistency()
                .with_context(|| format!("{name} contradicts itself: {job:?}"))?;
        }
        Ok(report)
    }

    /// The jobs, of which there must be `N`.
    pub fn into_jobs<const N: usize>(self) -> Result<[ReportedJob; N]> {
        let found = self.jobs.len();
        self.jobs.try_into().ok().with_context(|| format!("{found} jobs are reported, not {N}"))
    }
}

impl ReportedJob {
    /// Stands for an exit code of `null`.
    pub const NO_EXIT: i32 = -1;

    /// Pairs each rank with its ledger. Fails unless every rank was observed from its start.
    pub fn with_ledgers<'a>(
        &'a self,
        ledgers: &'a [Ledger],
    ) -> Result<Vec<(&'a ReportedRank, &'a Ledger)>> {
        let numbers: Vec<_> = self.ranks.iter().map(|rank| (rank.world, rank.rank)).collect();
        let size = self.world_size.unwrap_or(2);
        let expected: Vec<_> = (0..ledgers.len() as u32).map(|n| (n / size, n % size)).collect();
        ensure!(numbers == expected, "worlds and ranks are {numbers:?}; {:?}", self.unobserved);
        ensure!(self.unobserved.is_empty(), "{:?}", self.unobserved);
        ensure!(self.ranks.iter().all(|rank| !rank.partial), "a rank was observed late");
        Ok(self.ranks.iter().zip(ledgers).collect())
    }

    /// Checks that every count and size is true, and that every figure is marked as exact.
    pub fn ensure_exact(&self, ledgers: &[Ledger]) -> Result<()> {
        for (rank, ledger) in self.with_ledgers(ledgers)? {
            rank.ensure_counts(ledger)?;
            let inexact: Vec<_> = rank.calls.iter().filter(|(_, call)| !call.exact).collect();
            ensure!(rank.exact, "rank {} is not marked as exact: {inexact:?}", rank.rank);
        }
        Ok(())
    }

    /// Checks that every figure marked as exact is right, and that no lower bound is above the
    /// truth. An estimate must be within its range, which may miss the truth one time in 20.
    pub fn ensure_honest(&self, ledgers: &[Ledger]) -> Result<()> {
        self.with_ledgers(ledgers)?
            .into_iter()
            .try_for_each(|(rank, ledger)| rank.ensure_honest(ledger))
    }

    /// Like [`Self::ensure_honest`], but allows ranks that are missing or were found late because
    /// an agent restarted.
    pub fn ensure_honest_despite_gaps(&self, ledgers: &[Ledger]) -> Result<()> {
        let is_whole = self.ranks.len() == ledgers.len() && self.ranks.iter().all(|it| it.exact);
        ensure!(is_whole || !self.exact, "the job is marked as exact: {self:?}");
        ensure!(self.ranks.is_sorted_by(|a, b| a.rank < b.rank), "a rank is listed twice");
        self.ranks.iter().try_for_each(|rank| {
            let ledger = ledgers.get(rank.rank as usize).context("a rank was made up")?;
            rank.ensure_honest(ledger)
        })
    }

    fn check_consistency(&self) -> Result<()> {
        if self.ranks.is_empty() {
            ensure!(self.efficiency.is_none(), "efficiencies without ranks");
            return Ok(());
        }
        ensure!(self.overhead.is_none_or(|overhead| (0.0..=1.0).contains(&overhead)));
        for rank in &self.ranks {
            ensure!(!rank.host.is_empty());
            ensure!(rank.wall_s <= self.wall_s + ROUNDING_S);
            ensure!(rank.mpi_s >= 0.0 && rank.frozen_s >= 0.0 && rank.parked_s <= rank.mpi_s);
            ensure!(rank.unknown_s >= 0.0);
            ensure!(rank.mpi_s + rank.unknown_s + rank.frozen_s <= rank.wall_s + ROUNDING_S);
            ensure!(!rank.exact || rank.calls.values().all(|call| call.exact));
            ensure!(rank.calls.values().all(|call| !(call.exact && call.at_least)));
        }
        Ok(())
    }
}

impl ReportedCall {
    fn ensure_honest(&self, made: LedgerEntry) -> Result<()> {
        let holds = |range: Option<[u64; 2]>, value| {
            range.is_none_or(|[low, high]| (low..=high).contains(&value))
        };
        ensure!(holds(self.count_range, self.count), "the count is outside its range");
        ensure!(
            holds(self.bytes_range, self.bytes.unwrap_or(0)),
            "the bytes are outside their range"
        );
        ensure!(!self.at_least || self.count <= made.count, "the count is no lower bound");
        let bounds_bytes =
            self.at_least || (self.count_range.is_some() && self.bytes_range.is_none());
        if let (true, Some(bytes), Some(sent)) = (bounds_bytes, self.bytes, made.bytes) {
            ensure!(bytes <= sent, "the bytes are no lower bound");
        }
        Ok(())
    }
}

impl ReportedTraffic {
    /// Each peer with its messages and bytes.
    pub fn rows(&self) -> Vec<(u32, u64, u64)> {
        self.peers.iter().map(|peer| (peer.rank, peer.messages, peer.bytes)).collect()
    }
}

impl ReportedRank {
    /// The rank's messages by peer.
    pub fn traffic(&self) -> Result<&ReportedTraffic> {
        self.traffic.as_ref().with_context(|| format!("rank {} has no traffic", self.rank))
    }

    /// The entry of a function.
    pub fn call(&self, function: &str) -> Result<&ReportedCall> {
        self.calls.get(function).with_context(|| format!("rank {} has no {function}", self.rank))
    }

    /// The seconds in which the rank was not frozen.
    pub fn running_s(&self) -> f64 {
        self.wall_s - self.frozen_s
    }

    /// Checks that the functions, counts and sizes are those of the ledger.
    pub fn ensure_counts(&self, ledger: &Ledger) -> Result<()> {
        self.compare(ledger, |_| true)
    }

    fn ensure_honest(&self, ledger: &Ledger) -> Result<()> {
        self.compare(ledger, |call| call.map_or(self.exact, |call| call.exact))?;
        for (name, call) in &self.calls {
            let made =
                ledger.calls.get(name).copied().unwrap_or(LedgerEntry { count: 0, bytes: Some(0) });
            call.ensure_honest(made).with_context(|| {
                format!("rank {}, {name}: made {made:?}, reported {call:?}", self.rank)
            })?;
        }
        Ok(())
    }

    fn compare(
        &self,
        ledger: &Ledger,
        matters: impl Fn(Option<&ReportedCall>) -> bool,
    ) -> Result<()> {
        let only_recorded = ledger.calls.keys().filter(|name| !self.calls.contains_key(*name));
        let mut differences = String::new();
        for name in self.calls.keys().chain(only_recorded) {
            let (call, recorded) = (self.calls.get(name), ledger.calls.get(name));
            let agree = call.zip(recorded).is_some_and(|(call, recorded)| {
                call.count == recorded.count && call.bytes == recorded.bytes
            });
            if !agree && matters(call) {
                differences += &format!("\n  {name}: made {recorded:?}, reported {call:?}");
            }
        }
        if !differences.is_empty() {
            bail!("rank {} differs from its ledger:{differences}", self.rank);
        }
        Ok(())
    }
}
