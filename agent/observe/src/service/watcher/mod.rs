//! The observer's own thread. It owns all state and never blocks: anything that touches a user's
//! files or changes probes runs on a worker and comes back as a [`Message`].

mod admission;
mod inputs;
mod naming;
mod stalls;
mod ticks;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::{Arc, mpsc as reply};

use lockstep_abi::probe::{EventKind, Loss};
use lockstep_abi::shim::Segment;
use lockstep_model::look::Look;
use lockstep_model::{JobId, JobTotals};
use lockstep_sys::clock;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use self::admission::Surveyors;
pub(crate) use self::inputs::Inputs;
use self::naming::Naming;
use self::stalls::Stalls;
use crate::account::detail::{Inspected, SiteNames};
use crate::account::jobs::{JobAccounts, JobKey};
use crate::account::rank::Rank;
use crate::binary::FileCache;
use crate::counters::memory::Shared;
use crate::discover::mmap_events::{MmapEvent, UnrelatedFiles};
use crate::discover::ownership::Ownership;
use crate::discover::scan::{OwnedProcess, ProcessScan, ScanRequest, Unobservable};
use crate::inspect::Roster;
use crate::probe::{BpfPrograms, ProbeLink};
use crate::sample::sampler::Sampler;
use crate::sample::unwinder::UnwindTables;
use crate::service::api::{
    Budget, JobView, ObserverConfig, ObserverSnapshot, RankStage, Scope, StageChange,
};
use crate::service::probe_control::Relinked;
use crate::service::process::Process;
use crate::service::quota::UserQuota;
use crate::service::workers;

/// The most workers that read one user's files and memory. Each can be stuck there for good.
const MAX_READERS: usize = 16;

/// A process id and [`Process::serial`].
type ProcessId = (u32, u64);

pub(crate) enum Message {
    Snapshot(reply::SyncSender<ObserverSnapshot>),
    Live(reply::SyncSender<Vec<JobView>>),
    RecentlyEnded(reply::SyncSender<Vec<JobView>>),
    Track(String, Option<JobId>),
    Finish(JobId, reply::SyncSender<JobTotals>),
    Stop,
    Roster(String, reply::SyncSender<Option<Roster>>),
    Looked(JobKey, Look),
    ProbeEvents,
    MmapEvents(Vec<MmapEvent>),
    Surveyed(u32, Box<ProcessScan>),
    Stalled(u32, OwnedProcess),
    Connected(u32, OwnedProcess, Result<Shared<Segment>, Unobservable>),
    /// The PMPI library says that its rank has started or finished.
    Changed(u32),
    Relinked(ProcessId, Relinked),
    Sampling(ProcessId, io::Result<Sampler>),
    Inspected(ProcessId, Inspected),
    Exited(ProcessId),
    SiteNames(JobKey, SiteNames),
}

pub(crate) struct Watcher {
    budget: Budget,
    serves_node: bool,
    traces: bool,
    probes: Option<BpfPrograms>,
    ownership: Arc<Ownership>,
    catalog: Arc<FileCache>,
    tables: Arc<UnwindTables>,
    notify: Box<dyn Fn(StageChange) + Send>,
    outbox: mpsc::Sender<Message>,
    unrelated: UnrelatedFiles,
    /// Processes outside the tree that we observe, so that a busy machine costs us no surveys.
    foreign: HashSet<u32>,
    /// Processes under survey, with the request for another if one has come meanwhile.
    surveys: HashMap<u32, Option<ScanRequest>>,
    surveyors: Surveyors,
    readers: UserQuota,
    processes: BTreeMap<u32, Process>,
    serial: u64,
    jobs: JobAccounts,
    naming: BTreeMap<JobKey, Naming>,
    stalls: Stalls,
    lost_mappings: u64,
    lost_samples: u64,
    /// The processor time that has been charged to jobs.
    charged_ns: u64,
}

impl Watcher {
    pub fn new(
        config: ObserverConfig,
        probes: Option<BpfPrograms>,
        ownership: Arc<Ownership>,
        notify: Box<dyn Fn(StageChange) + Send>,
        outbox: mpsc::Sender<Message>,
    ) -> Self {
        Self {
            budget: config.budget,
            serves_node: matches!(config.scope, Scope::Node { .. }),
            traces: config.traces,
            probes,
            ownership,
            catalog: Arc::default(),
            tables: Arc::default(),
            notify,
            outbox,
            unrelated: UnrelatedFiles::default(),
            foreign: HashSet::new(),
            surveys: HashMap::new(),
            surveyors: Surveyors::new(),
            readers: UserQuota::new(MAX_READERS),
            processes: BTreeMap::new(),
            serial: 0,
            jobs: JobAccounts::new(config.host),
            naming: BTreeMap::new(),
            stalls: Stalls::default(),
            lost_mappings: 0,
            lost_samples: 0,
            charged_ns: 0,
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Message>) {
        if self.serves_node {
            self.scan();
        }
        let mut tick = None;
        loop {
            tick = self.next_tick().into_iter().chain(tick).min();
            let deadline = tick.map_or_else(Instant::now, |(at, _)| at);
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(deadline), if tick.is_some() => {
                    self.on_tick(tick.take().map_or(0, |(_, number)| number));
                }
                message = inbox.recv() => match message {
                    None | Some(Message::Stop) => break,
                    Some(message) => self.on_message(message),
                },
            }
        }
        // Side by side, since each link waits for the kernel's grace period.
        let links = self
            .processes
            .values_mut()
            .filter_map(|process| process.probing.as_mut())
            .flat_map(|p| p.take_links());
        for closing in links.map(|link| spawn_blocking(move || drop(link))).collect::<Vec<_>>() {
            let _ = closing.await;
        }
    }

    fn on_message(&mut self, message: Message) {
        match message {
            Message::Snapshot(reply) => drop(reply.send(self.snapshot())),
            Message::Live(reply) => drop(reply.send(self.live())),
            Message::RecentlyEnded(reply) => drop(reply.send(self.jobs.recent())),
            Message::Track(id, job) => self.track(&id, job),
            Message::Finish(job, reply) => self.finish(job, reply),
            Message::Stop => {}
            Message::Roster(id, reply) => drop(reply.send(self.roster(&id))),
            Message::Looked(job, look) => self.on_looked(job, &look),
            Message::ProbeEvents => self.take_probe_events(),
            Message::MmapEvents(events) => self.on_mmap_events(events),
            Message::Surveyed(pid, survey) => self.on_surveyed(pid, *survey),
            Message::Stalled(pid, owned) => self.on_stalled(pid, owned),
            Message::Connected(pid, owned, segment) => self.on_connected(pid, owned, segment),
            Message::Changed(pid) => self.update(pid, |_| {}),
            Message::Relinked(id, relinked) => self.on_relinked(id, relinked),
            Message::Sampling(id, _) | Message::Inspected(id, _) | Message::Exited(id)
                if !self.is_current(id) => {}
            Message::Inspected((pid, _), inspected) => self.update(pid, |process| {
                if let Ok(rank) = &mut process.rank {
                    rank.inspection.on_inspected(inspected);
                }
            }),
            Message::SiteNames(job, named) => self.on_named(job, &named),
            Message::Sampling((pid, _), Ok(sampler)) => self.update(pid, |process| {
                if let Some((probing, rank)) = process.probed() {
                    probing.on_sampler(rank, sampler);
                }
            }),
            Message::Sampling((pid, _), Err(error)) => self
                .refuse(pid, Unobservable::new("no_sampler", format!("cannot sample it: {error}"))),
            Message::Exited((pid, _)) => self.remove(pid),
        }
    }

    fn is_current(&self, (pid, serial): ProcessId) -> bool {
        self.processes.get(&pid).is_some_and(|process| process.serial == serial)
    }

    fn take_probe_events(&mut self) {
        // A rank is read once for all its ended threads, or a backlog of them would feed itself.
        let mut read = HashSet::new();
        for (kind, event) in self.probes.as_mut().map(BpfPrograms::take_events).unwrap_or_default()
        {
            let owns_slot = |process: &&Process| {
                process.probing.as_ref().is_some_and(|p| p.slot_index() == event.rank)
            };
            let Some(pid) = self.processes.values().find(owns_slot).map(|process| process.pid)
            else {
                continue;
            };
            self.update(pid, |process| match (kind, process.probed()) {
                (EventKind::Overspent, Some((probing, rank))) => probing.on_overspent(rank),
                (EventKind::ThreadEnded, Some((_, rank))) => {
                    if read.insert(pid) {
                        rank.advance();
                    }
                    rank.end_thread(event.thread, event.tid);
                }
                _ => {}
            });
        }
    }

    fn on_relinked(&mut self, id: ProcessId, mut relinked: Relinked) {
        close(std::mem::take(&mut relinked.stale));
        match relinked.failure.take() {
            _ if !self.is_current(id) => drop(spawn_blocking(move || drop(relinked))),
            Some(error) if error.raw_os_error() == Some(libc::ESRCH) => self.remove(id.0),
            Some(error) => self.refuse(
                id.0,
                Unobservable::new("attach_failed", format!("cannot attach probes: {error}")),
            ),
            None => self.update(id.0, |process| {
                if let Some((probing, rank)) = process.probed() {
                    probing.on_relinked(rank, &mut relinked);
                }
            }),
        }
    }

    /// Changes a process, then starts the work and makes the announcement that the change calls for.
    fn update(&mut self, pid: u32, change: impl FnOnce(&mut Process)) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        change(process);
        let (id, uid) = ((pid, process.serial), process.identity.uid);
        if let Some((probing, rank)) = process.probed() {
            if let Some(task) = probing.relink(rank) {
                let outbox = self.outbox.clone();
                spawn_blocking(move || drop(outbox.blocking_send(Message::Relinked(id, task()))));
            }
            if let Some(task) = probing.sample(rank, &self.tables) {
                let (readers, outbox) = (self.readers.clone(), self.outbox.clone());
                tokio::spawn(async move {
                    let task = readers.admit(uid, task).await;
                    let sampler =
                        workers::race(task).await.unwrap_or_else(|panic| Err(panic.into()));
                    drop(outbox.send(Message::Sampling(id, sampler)).await);
                });
            }
            self.lost_samples +=
                rank.sampler.as_mut().map_or(0, |sampler| std::mem::take(&mut sampler.lost));
        }
        if let Some(task) = process.rank.as_mut().ok().and_then(Rank::inspect) {
            let (readers, outbox) = (self.readers.clone(), self.outbox.clone());
            tokio::spawn(async move {
                if let Ok(inspected) = workers::race(readers.admit(uid, task).await).await {
                    drop(outbox.send(Message::Inspected(id, inspected)).await);
                }
            });
        }
        let stage = process.stage();
        let kind = std::mem::discriminant(&stage);
        if process.announced.replace(kind) != Some(kind) {
            if let Some(job) = self.jobs.launched(process.job) {
                (self.notify)(StageChange { job, pid, stage });
            }
            self.charge_jobs();
        }
    }

    /// Gives up on a process. Its figures so far go too, since they would pass for the whole.
    fn refuse(&mut self, pid: u32, refusal: Unobservable) {
        self.update(pid, |process| {
            close(
                process.probing.take().map(|mut probing| probing.take_links()).unwrap_or_default(),
            );
            process.rank = Err(refusal);
        });
    }

    fn remove(&mut self, pid: u32) {
        self.take_probe_events();
        self.charge_jobs();
        let Some(mut process) = self.processes.remove(&pid) else { return };
        let contribution =
            process.last_contribution(&mut self.naming.entry(process.job).or_default().unnamed);
        self.jobs.leave(process.job, &process.identity, contribution, clock::monotonic_ns());
        self.name_sites(process.job, process.identity.uid);
        close(process.probing.as_mut().map(|probing| probing.take_links()).unwrap_or_default());
        if let Some(job) = self.jobs.launched(process.job) {
            (self.notify)(StageChange { job, pid, stage: RankStage::Gone });
        }
    }

    /// Divides our processor time since the last call between the ranks that ran all through it.
    fn charge_jobs(&mut self) {
        let used = clock::process_cpu_ns();
        let cpu_s = used.saturating_sub(std::mem::replace(&mut self.charged_ns, used)) as f64 / 1e9;
        let payers = self.processes.values().filter(|process| process.was_running).count();
        for process in self.processes.values_mut() {
            if process.was_running {
                self.jobs.charge(process.job, cpu_s / payers as f64);
            }
            process.was_running = process.is_running();
        }
    }

    fn track(&mut self, id: &str, job: Option<JobId>) {
        let Some((key, job)) = self.jobs.track(id, job).zip(job) else { return };
        for process in self.processes.values().filter(|process| process.job == key) {
            (self.notify)(StageChange { job, pid: process.pid, stage: process.stage() });
        }
    }

    fn live(&mut self) -> Vec<JobView> {
        self.take_probe_events();
        self.jobs.expire(clock::monotonic_ns());
        let mut contributions: Vec<_> =
            self.processes.values_mut().map(Process::contribution).collect();
        self.mark_stalls(&mut contributions);
        let processes = self
            .processes
            .values()
            .zip(contributions)
            .map(|(process, c)| (process.job, &process.identity, c));
        self.jobs.views(processes)
    }

    fn snapshot(&mut self) -> ObserverSnapshot {
        let live = self.live();
        let jobs = self.jobs.take_ended().chain(live).collect();
        let in_kernel = Loss::ALL.map(|(cause, name)| {
            (name, self.probes.as_ref().map_or(0, |probes| probes.lost(cause)))
        });
        let here = [
            ("mapping_records", self.lost_mappings),
            ("samples", self.lost_samples),
            ("ended_records", self.jobs.forgotten),
        ];
        ObserverSnapshot {
            jobs,
            losses: in_kernel.into_iter().chain(here).collect(),
            links: self.probes.as_ref().map_or(0, |probes| probes.linker.open_links()),
        }
    }

    fn finish(&mut self, job: JobId, reply: reply::SyncSender<JobTotals>) {
        self.ownership.forget(job);
        let members =
            self.processes.values().filter(|process| process.job == JobKey::Launched(job));
        members
            .map(|process| process.pid)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|pid| self.remove(pid));
        self.send_when_named(job, reply);
    }
}

fn close(links: Vec<ProbeLink>) {
    for link in links {
        spawn_blocking(move || drop(link));
    }
}
