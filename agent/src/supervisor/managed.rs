//! Jobs that a controller has granted this node a part in, each with its keeper.

use std::path::PathBuf;

use lockstep_model::{
    Exit, Hardware, InventoryEntry, JobId, JobResult, LaunchRequest, Peer, SharingTotals, Time,
    ToController, Unobserved,
};
use lockstep_sys::clock::now;
use tokio::sync::mpsc::UnboundedSender;

use super::job::{Launched, Leader};
use super::{Event, Supervisor, runs_freely};
use crate::keeper::link::{self, Contact};
use crate::keeper::{Cgroups, Order, Status};
use crate::time_slicer::SlicerCommand;

/// The most ranks of one job that a node reports, however many launches its script made.
const MAX_REPORTED: usize = 4096;

/// What an agent needs to serve a controller.
pub(crate) struct Node {
    pub(crate) state_dir: PathBuf,
    pub(crate) hardware: Hardware,
    pub(crate) parents: Cgroups,
    /// The keepers that an earlier agent left, until they have been attended to.
    pub(crate) inherited: Vec<Contact>,
    /// As of the last beat.
    pub(crate) reported: SharingTotals,
}

/// A job's keeper, as the supervisor knows it.
pub(crate) struct Keeper {
    pub(crate) pid: u32,
    pub(crate) orders: UnboundedSender<Order>,
    cluster: u64,
    /// Whether an earlier agent started it.
    is_inherited: bool,
    pub(super) status: Status,
}

impl Keeper {
    pub(crate) fn is_ready(&self) -> bool {
        self.status.address.is_some()
    }

    pub(crate) fn tell(&self, order: Order) {
        // If it has gone, that news is on its way.
        let _ = self.orders.send(order);
    }
}

/// A part that has ended, until the controller has it on disk.
pub(crate) struct Concluded {
    conclusion: JobResult,
    keeper: Option<Keeper>,
}

impl Supervisor {
    pub(super) fn prepare(&mut self, grant: LaunchRequest) {
        let job = grant.job;
        let contact = match &self.node {
            _ if self.jobs.contains_key(&job) || self.concluded.contains_key(&job) => {
                Err(format!("an earlier job {job} is still here"))
            }
            Some(node) => link::start(grant, &node.state_dir, &node.parents, &self.observer)
                .map_err(|error| error.to_string()),
            None => Err("this agent serves no cluster".into()),
        };
        match contact {
            Ok(contact) => self.attend(contact, false),
            Err(reason) => self.facts.push(ToController::Refused(job, reason)),
        }
    }

    pub(super) fn attend(&mut self, contact: Contact, is_inherited: bool) {
        let record = contact.record.clone();
        let (job, pid, events) = (record.job, record.keeper, self.events.clone());
        self.observer.follow(job, pid);
        self.tell_engine(SlicerCommand::Admit(job));
        if let Some(sharing) = &mut self.sharing
            && let Err(cause) = sharing.freezer.add_managed(job, record.cgroups.freezer)
        {
            self.facts.push(runs_freely(job, &cause));
        }
        let orders = contact.attend(move |status| _ = events.send(Event::Keeper(job, pid, status)));
        let (cluster, status) = (record.cluster, Status::default());
        let keeper = Keeper { pid, orders, cluster, is_inherited, status };
        let described = (record.description, Default::default());
        self.jobs.insert(job, Launched::new(Leader::Keeper(keeper), described, now(), now()));
        self.announce(job);
    }

    pub(super) fn begin(&mut self, job: JobId, peers: Vec<Peer>) {
        if let Some(Leader::Keeper(keeper)) = self.jobs.get(&job).map(|job| &job.leader) {
            keeper.tell(Order::Begin(peers));
            self.facts.extend(keeper.status.begun.then_some(ToController::Begun(job)));
        }
    }

    pub(super) fn hear_keeper(&mut self, id: JobId, pid: u32, status: Option<Status>) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.exit.is_none()) else { return };
        let Leader::Keeper(keeper) = &mut job.leader else { return };
        let (exit, wall) = match status {
            _ if keeper.pid != pid => return,
            None => (Exit::Code(u8::MAX), now().since(job.began)),
            Some(status) => {
                let before = std::mem::replace(&mut keeper.status, status);
                let Status { address, begun, end } = &keeper.status;
                let ready = address.filter(|_| before.address.is_none() && end.is_none());
                self.facts.extend(ready.map(|address| ToController::Prepared(id, address)));
                self.facts.extend((*begun && !before.begun).then_some(ToController::Begun(id)));
                let Some(end) = end else { return };
                (end.exit, end.wall)
            }
        };
        // After our restart, only the keeper knows when the job began.
        let at = now();
        (job.began, job.exit) = (Time(at.0.saturating_sub(wall)), Some((exit, at)));
        self.tell_engine(SlicerCommand::Release(id));
    }

    /// Reports the end of a job that has a keeper, or was found.
    pub(super) fn hold_conclusion(&mut self, mut end: JobResult, keeper: Option<Keeper>) {
        let ranks = &mut end.totals.ranks;
        if let Some(first) = ranks.get(MAX_REPORTED) {
            let reason =
                format!("it and later ranks are beyond the {MAX_REPORTED} that a node reports");
            end.totals.unobserved.push(Unobserved {
                pid: first.pid,
                cause: "limit".into(),
                reason,
            });
            ranks.truncate(MAX_REPORTED);
        }
        // Ranks that ended before we came have left no other sign of the gap.
        if let Some(&Keeper { pid, is_inherited: true, .. }) = keeper.as_ref()
            && !end.totals.ranks.iter().any(|rank| rank.partial)
        {
            let reason = "its node's agent restarted, so any earlier ranks are missing".into();
            end.totals.unobserved.push(Unobserved { pid, cause: "restart".into(), reason });
        }
        end.trouble = match keeper.as_ref().map(|keeper| &keeper.status.end) {
            Some(Some(end)) => end.trouble.clone(),
            Some(None) => Some("its keeper was killed".into()),
            None => None,
        };
        let conclusion = end;
        self.facts.push(ToController::Ended(conclusion.clone().into()));
        self.concluded.insert(conclusion.job, Concluded { conclusion, keeper });
    }

    pub(super) fn forget(&mut self, job: JobId) {
        match self.concluded.remove(&job) {
            Some(Concluded { keeper, .. }) => keeper.iter().for_each(|it| it.tell(Order::Dismiss)),
            None => self.untrack(job),
        }
    }

    pub(super) fn recount(&mut self) {
        let running = self.jobs.iter().map(|(&id, job)| InventoryEntry {
            job: id,
            cluster: if let Leader::Keeper(keeper) = &job.leader {
                Some(keeper.cluster)
            } else {
                None
            },
            schedulable: job.schedulable,
            description: job.description(),
        });
        let ended =
            self.concluded.iter().map(|(&job, Concluded { conclusion, keeper })| InventoryEntry {
                job,
                cluster: keeper.as_ref().map(|keeper| keeper.cluster),
                schedulable: false,
                description: conclusion.description,
            });
        self.facts.push(ToController::JobInventory(running.chain(ended).collect()));
        let conclusions = self.concluded.values().map(|it| it.conclusion.clone().into());
        self.facts.extend(conclusions.map(ToController::Ended));
    }
}
