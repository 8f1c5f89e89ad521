//! Follows Slurm's jobs, gives each run that has ended its row in the history, and prunes the store.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use lockstep_launcher::squeue::SlurmJob;
use lockstep_model::{Lending, TimePart};
use lockstep_report::JobReport;
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::Collector;
use super::report::{RunParts, assemble};
use super::runs::{JobRun, owner, unknown_job};
use super::store::{RunSummary, StoreReader, StoredPart, unix_time};
use crate::server::learned_profile;

/// The time between two listings of Slurm's jobs: after a part has arrived, and at most. By default
/// Slurm lists a job for 300 s after its end.
const INTERVAL: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];
/// A busy `slurmctld` is given this many times as long to rest as it took to answer.
const REST_FACTOR: u32 = 20;
/// A run is summed up once no part of it has arrived for this long.
const QUIET_S: f64 = 1.0;
/// A large run waits longer, so that it is not in memory once more while its mail is made.
const QUIET_S_PER_PART: f64 = 0.05;
const MAX_QUIET_S: f64 = 60.0;
/// While Slurm does not answer, a part waits this long for its job's record.
const RECORD_TIMEOUT_S: f64 = 600.0;
const PRUNE_INTERVAL: Duration = Duration::from_secs(600);

impl Collector {
    pub async fn keep_up(self: Arc<Self>) -> Infallible {
        let (mut interval, mut last_logged, mut prune_at) =
            (INTERVAL[0], String::new(), Instant::now());
        loop {
            let (began, asked_at) = (Instant::now(), unix_time());
            let listing = self.slurm.jobs(None).await;
            let rest = (began.elapsed() * REST_FACTOR).clamp(INTERVAL[0], INTERVAL[1]);
            let trouble = listing.as_ref().err().map(|it| format!("{it:#}")).unwrap_or_default();
            if std::mem::replace(&mut last_logged, trouble.clone()) != trouble
                && !trouble.is_empty()
            {
                warn!(
                    "{trouble}; reports lack allocations, accounts and names until Slurm answers"
                );
            }
            let is_due = prune_at <= began;
            let work = self.blocking(move |it| {
                let known_until =
                    if listing.is_ok() { asked_at } else { asked_at - RECORD_TIMEOUT_S };
                listing.map_or(Ok(()), |jobs| it.store.update_jobs(jobs, Some(asked_at)))?;
                it.sum_up_all(known_until)?;
                Ok(is_due && !it.store.prune(asked_at)?)
            });
            match work.await {
                Ok(true) => prune_at = began + PRUNE_INTERVAL,
                Ok(false) => {}
                Err(error) => warn!("{error}"),
            }
            sleep(rest).await;
            let has_news =
                timeout(interval.saturating_sub(rest), self.arrivals.notified()).await.is_ok();
            interval = if has_news { INTERVAL[0] } else { (2 * interval).min(INTERVAL[1]) };
        }
    }

    /// Slurm has had its say on the jobs of the parts that arrived before `known_until`.
    fn sum_up_all(&self, known_until: f64) -> Result<()> {
        let (reader, mut by_job) = (self.store.reader()?, BTreeMap::<u32, Vec<StoredPart>>::new());
        self.nodes.forget_lost(|part| {
            let runs = reader.runs_of(part.name.job).unwrap_or_default();
            owner(&part.name, &runs).is_none_or(|job| {
                job.ended_at.is_some_and(|at| (at as f64) < known_until - RECORD_TIMEOUT_S)
            })
        });
        for part in reader.parts_to_sum()? {
            by_job.entry(part.name.job).or_default().push(part);
        }
        for (id, parts) in by_job {
            let (mut records, mut runs) = (reader.jobs_around(id)?, Vec::new());
            let quiet_s = QUIET_S + QUIET_S_PER_PART * parts.len() as f64;
            if parts.iter().any(|part| part.received_at > unix_time() - quiet_s.min(MAX_QUIET_S)) {
                continue;
            }
            for part in parts {
                if owner(&part.name, &records).is_none() && part.received_at < known_until {
                    records.push(unknown_job(&part.name, Some(part.received_at as u64)));
                    records.last().map_or(Ok(()), |job| self.store.add_job(job))?;
                }
                let run = owner(&part.name, &records).map(|job| JobRun::around(job, &records));
                runs.extend(run.filter(|run| !runs.contains(run)));
            }
            runs.iter().try_for_each(|run| self.sum_up(&reader, run, &records))?;
        }
        Ok(())
    }

    fn sum_up(&self, reader: &StoreReader, run: &JobRun, records: &[SlurmJob]) -> Result<()> {
        let Some(ended_at) = run.ended_at() else { return Ok(()) };
        let parts = RunParts::stored(reader, run, records)?;
        let ids: Vec<u64> = parts.stored.iter().map(|part| part.name.id).collect();
        let report = assemble(&self.store, run, parts, None, None, true).inspect_err(|error| {
            warn!(job = run.leader().id, "it is left out of the history: {error:#}");
        });
        let summary = report.ok().flatten().and_then(|report| summarize(&report));
        self.store.sum_up(run.leader(), ended_at, summary.as_ref(), &ids)
    }
}

/// `None` if no rank of the job was observed.
fn summarize(report: &JobReport) -> Option<RunSummary> {
    let time = report.summary.cores.seconds.running();
    let (core_s, useful_s) = (time.total(), time[TimePart::Compute]);
    let wasted_s = (core_s - useful_s - time[TimePart::Unknown]).max(0.0);
    let (summary, bill) = (&report.summary, report.summary.lending.unwrap_or_default());
    // Each node measures the job's time. A scavenger's bill repeats that of the jobs beside it.
    let is_lender = !summary.is_scavenger();
    let cores =
        if is_lender { f64::from(summary.cores.count) / summary.hosts.max(1) as f64 } else { 0.0 };
    (core_s > 0.0).then(|| RunSummary {
        core_s,
        useful_s,
        wasted_s,
        hung_s: report.hung_core_s().min(wasted_s),
        lent_s: bill.lent_core_s,
        borrowed_s: bill.borrowed_core_s,
        lendable_s: summary
            .lending
            .map_or_else(|| Lending::forecast_core_s(summary, &report.ranks), |_| 0.0),
        slowed_s: bill.lost_s * cores,
        alone_s: (bill.measured_s - bill.lost_s) * cores,
        slowed_error_s: bill.error_s * cores,
        is_whole: report.summary.accuracy.is_complete(),
        cause: report.main_cause(),
        program: report.command.clone(),
        profile: report.ranks.iter().max_by(|a, b| a.wall_s.total_cmp(&b.wall_s)).and_then(
            |longest| {
                let world = report.worlds().filter(|it| it[0].world == longest.world);
                Some((longest.program.clone()?, learned_profile::of_worlds(world)?))
            },
        ),
    })
}
