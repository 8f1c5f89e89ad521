//! Names a job's call sites once its ranks have gone, and holds its end back until then.

use std::sync::mpsc::SyncSender;
use std::time::Duration;

use lockstep_model::{JobId, JobTotals};
use lockstep_sys::clock;

use super::{Message, Watcher};
use crate::account::detail::{SiteNames, UnnamedSites};
use crate::account::jobs::JobKey;
use crate::account::rank::Rank;
use crate::service::workers;

/// After this the sites keep only their files and offsets.
const DEADLINE: Duration = Duration::from_secs(3);

/// One job's sites that have no names yet.
#[derive(Default)]
pub(super) struct Naming {
    pub unnamed: UnnamedSites,
    tasks: usize,
    /// Who has asked for the job's last totals.
    waiting: Option<SyncSender<JobTotals>>,
}

impl Watcher {
    /// Call when a process of this user has left the job.
    pub(super) fn name_sites(&mut self, job: JobKey, uid: u32) {
        // Not as each rank exits, or a thousand ranks would read one file a thousand times.
        let members = self.processes.values().filter(|process| process.job == job);
        if members.flat_map(|process| &process.rank).any(Rank::has_started) {
            return;
        }
        let naming = self.naming.entry(job).or_default();
        let unnamed = std::mem::take(&mut naming.unnamed);
        if unnamed.is_empty() {
            return self.end_naming(job);
        }
        naming.tasks += 1;
        self.jobs.hold(job);
        let (readers, outbox) = (self.readers.clone(), self.outbox.clone());
        tokio::spawn(async move {
            let read = async { workers::idly(readers.admit(uid, || unnamed.read()).await).await };
            let named = tokio::time::timeout(DEADLINE, read).await;
            let named = named.ok().and_then(Result::ok).unwrap_or_default();
            drop(outbox.send(Message::SiteNames(job, named)).await);
        });
    }

    pub(super) fn on_named(&mut self, job: JobKey, named: &SiteNames) {
        self.jobs.release(job, clock::monotonic_ns(), |rank| named.apply(rank));
        self.naming.entry(job).and_modify(|naming| naming.tasks -= 1);
        self.end_naming(job);
    }

    /// Sends the last totals of a job whose processes have all left, when they are ready.
    pub(super) fn send_when_named(&mut self, job: JobId, reply: SyncSender<JobTotals>) {
        match self.naming.get_mut(&JobKey::Launched(job)).filter(|naming| naming.tasks > 0) {
            Some(naming) => naming.waiting = Some(reply),
            None => drop(reply.send(self.jobs.finish(job, self.serves_node))),
        }
    }

    fn end_naming(&mut self, job: JobKey) {
        let Some(naming) = self.naming.get_mut(&job).filter(|it| it.tasks == 0) else { return };
        let waiting = naming.waiting.take();
        if naming.unnamed.is_empty() {
            self.naming.remove(&job);
        }
        if let (Some(reply), JobKey::Launched(job)) = (waiting, job) {
            drop(reply.send(self.jobs.finish(job, self.serves_node)));
        }
    }
}
