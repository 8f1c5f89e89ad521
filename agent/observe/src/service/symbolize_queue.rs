//! Has a job's call sites symbolized once its ranks have exited, and delays the job's end until then.

use std::collections::BTreeMap;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use lockstep_model::{JobId, JobTotals};
use lockstep_sys::clock::monotonic_ns;

use super::message::LoopMessage;
use super::symbolize::{SiteNames, UnnamedSites};
use super::workers::{WorkerPool, at_normal_priority};
use crate::account::{JobAccounts, JobKey};

/// If reading the names takes longer, the sites are reported by file and offset alone.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct PendingSites {
    unnamed: UnnamedSites,
    running_tasks: usize,
    /// The caller of `Observer::finish`, who is waiting for the job's last totals.
    reply: Option<SyncSender<JobTotals>>,
}

pub(super) struct SymbolizeQueue {
    pending: BTreeMap<JobKey, PendingSites>,
    workers: WorkerPool,
    /// Whether a finished job is also kept among the recently ended ones, as on a node's agent.
    remembers_jobs: bool,
}

impl SymbolizeQueue {
    pub fn new(workers: WorkerPool, remembers_jobs: bool) -> Self {
        Self { pending: BTreeMap::new(), workers, remembers_jobs }
    }

    /// Where a job's exiting ranks add their call sites.
    pub fn unnamed(&mut self, job: JobKey) -> &mut UnnamedSites {
        &mut self.pending.entry(job).or_default().unnamed
    }

    /// Starts a task for the job's sites so far, whose files belong to user `uid`.
    pub fn start(&mut self, job: JobKey, uid: u32, jobs: &mut JobAccounts) {
        let pending = self.pending.entry(job).or_default();
        let unnamed = std::mem::take(&mut pending.unnamed);
        if unnamed.is_empty() {
            return self.end_if_idle(job, jobs);
        }
        pending.running_tasks += 1;
        jobs.hold(job);
        let workers = self.workers.clone();
        tokio::spawn(async move {
            let read = async {
                at_normal_priority(workers.readers.admit(uid, || unnamed.symbolize()).await).await
            };
            let names = tokio::time::timeout(TIMEOUT, read).await;
            let names = names.ok().and_then(Result::ok).unwrap_or_default();
            workers.send(LoopMessage::Symbolized(job, names)).await;
        });
    }

    pub fn on_symbolized(&mut self, job: JobKey, names: &SiteNames, jobs: &mut JobAccounts) {
        jobs.release(job, monotonic_ns(), |rank| names.apply(rank));
        if let Some(pending) = self.pending.get_mut(&job) {
            pending.running_tasks -= 1;
        }
        self.end_if_idle(job, jobs);
    }

    /// Sends the last totals of a job whose processes have all left, as soon as no task is running.
    pub fn reply_when_done(
        &mut self,
        job: JobId,
        reply: SyncSender<JobTotals>,
        jobs: &mut JobAccounts,
    ) {
        match self.pending.get_mut(&JobKey::Launched(job)).filter(|it| it.running_tasks > 0) {
            Some(pending) => pending.reply = Some(reply),
            None => drop(reply.send(jobs.finish(job, self.remembers_jobs))),
        }
    }

    fn end_if_idle(&mut self, job: JobKey, jobs: &mut JobAccounts) {
        let Some(pending) = self.pending.get_mut(&job).filter(|it| it.running_tasks == 0) else {
            return;
        };
        let reply = pending.reply.take();
        if pending.unnamed.is_empty() {
            self.pending.remove(&job);
        }
        if let (Some(reply), JobKey::Launched(job)) = (reply, job) {
            drop(reply.send(jobs.finish(job, self.remembers_jobs)));
        }
    }
}
