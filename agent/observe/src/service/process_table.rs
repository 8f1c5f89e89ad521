//! The processes that are being observed, and the jobs that they belong to.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use lockstep_abi::probe::{EventKind, ProbeEvent};
use lockstep_model::{JobId, JobTotals, Route, WithoutProbes};
use lockstep_sys::clock::{monotonic_ns, process_cpu_ns, realtime_ns};
use lockstep_sys::process::is_traced;
use lockstep_sys::random;
use tokio::task::JoinError;

use super::api::{ObserverConfig, RankStage, StageChange};
use super::inputs::watch_exit;
use super::message::{LoopMessage, ProcessKey};
use super::probe_control::ProbeControl;
use super::probing::NodeProbes;
use super::process::{ObservedProcess, Processes};
use super::rank::ObservedRank;
use super::sampling::{NodeSampling, SamplerUpdate, mpi_code};
use super::symbolize::SiteNames;
use super::symbolize_queue::SymbolizeQueue;
use super::workers::{WorkerPool, close_idle_links, close_links};
use crate::account::{JobAccounts, JobKey};
use crate::binary::FileCache;
use crate::budget::ReadingPace;
use crate::discover::{MappedMpi, OwnedProcess, Ownership, Scope, Unobservable};
use crate::probe::{BpfPrograms, Relinked};
use crate::sample::CodeFiles;
use crate::shim::{BadSegment, ShimCounters};

/// The most processes at once without eBPF. With it, the size of a BPF map sets the limit.
const DEFAULT_CAPACITY: usize = 4096;

/// A new rank, with the control of its probes if it has any.
type Admission = Result<(ObservedRank, Option<ProbeControl>), Unobservable>;

pub(super) struct ProcessTable {
    pub processes: Processes,
    pub jobs: JobAccounts,
    /// `None` if eBPF is not in use.
    pub probes: Option<NodeProbes>,
    pub lost_samples: u64,
    pub sampling: NodeSampling,
    traces: bool,
    serves_node: bool,
    ownership: Arc<Ownership>,
    workers: WorkerPool,
    symbolize: SymbolizeQueue,
    notify: Box<dyn Fn(StageChange) + Send>,
    last_serial: u64,
    /// How much of this process's CPU time has been charged to jobs.
    charged_ns: u64,
}

impl ProcessTable {
    pub fn new(
        config: ObserverConfig,
        programs: Option<BpfPrograms>,
        files: Arc<FileCache>,
        ownership: Arc<Ownership>,
        workers: WorkerPool,
        notify: Box<dyn Fn(StageChange) + Send>,
    ) -> Self {
        let serves_node = matches!(config.scope, Scope::Node { .. });
        Self {
            processes: Processes::new(),
            jobs: JobAccounts::new(config.host),
            probes: programs.map(|it| NodeProbes::new(it, Arc::clone(&ownership), workers.clone())),
            lost_samples: 0,
            sampling: NodeSampling {
                budget: config.budget,
                files: Arc::new(CodeFiles::new(files)),
                threads: 0,
                has_thread_events: true,
                pace: ReadingPace::new(config.budget),
            },
            traces: config.traces,
            serves_node,
            ownership,
            symbolize: SymbolizeQueue::new(workers.clone(), serves_node),
            workers,
            notify,
            last_serial: 0,
            charged_ns: 0,
        }
    }

    pub fn ranks(&self) -> impl Iterator<Item = &ObservedRank> {
        self.processes.values().flat_map(|process| &process.rank)
    }

    pub fn members(&self, job: JobKey) -> impl Iterator<Item = &ObservedProcess> {
        self.processes.values().filter(move |process| process.job == job)
    }

    pub fn is_current(&self, key: ProcessKey) -> bool {
        self.processes.get(&key.pid).is_some_and(|process| process.key == key)
    }

    /// A scan has found an MPI library in the process, or something that hides one.
    pub fn on_scanned(
        &mut self,
        pid: u32,
        owned: OwnedProcess,
        mpi: Result<MappedMpi, Unobservable>,
    ) {
        let is_same = |mpi: &MappedMpi, rank: &ObservedRank| rank.sampling.is_for(&mpi_code(mpi));
        let was_scanned =
            |it: &ObservedProcess| it.rank.as_ref().is_ok_and(|it| it.sampling.names_calls());
        match (mpi, self.processes.get_mut(&pid)) {
            (Ok(mpi), Some(ObservedProcess { control, rank: Ok(rank), .. }))
                if is_same(&mpi, rank) =>
            {
                if let Some(control) = control {
                    control.on_rescanned(rank, &mpi);
                }
                rank.sampling.on_rescanned(mpi_code(&mpi));
                self.update(pid, |_| {});
            }
            (Err(_), Some(known)) if !known.is_unobservable_as("stalled") => {}
            (Ok(_), Some(known)) if !was_scanned(known) && !known.may_be_retried() => {}
            (mpi, _) => self.admit(pid, owned, |table| Ok(table.observe(pid, &mpi?))),
        }
    }

    /// Probes a process if it can be, and else only samples it.
    fn observe(&self, pid: u32, mpi: &MappedMpi) -> (ObservedRank, Option<ProbeControl>) {
        let Some(probes) = self.probes.as_ref().filter(|_| !mpi.has_shim) else {
            return (ObservedRank::sampled(pid, Route::Sample, mpi_code(mpi)), None);
        };
        let started = ProbeControl::start(pid, mpi, &probes.programs, self.sampling.budget).ok();
        match started.filter(|(control, _)| probes.has_room(control, &self.processes)) {
            Some((mut control, rank)) => {
                control.is_traced = is_traced(pid);
                (rank, Some(control))
            }
            None => {
                let mut rank = ObservedRank::sampled(pid, Route::Ebpf, mpi_code(mpi));
                rank.account.without_probes = Some(WithoutProbes::Limit);
                (rank, None)
            }
        }
    }

    pub fn on_shim_connected(
        &mut self,
        pid: u32,
        owned: OwnedProcess,
        counters: Result<ShimCounters, BadSegment>,
    ) {
        let admission = match counters {
            _ if owned.opts_out => Err(Unobservable::opted_out()),
            Ok(counters) => Ok((ObservedRank::new(pid, Arc::new(counters)), None)),
            Err(bad) => Err(Unobservable::new("bad_segment", format!("its PMPI library {bad}"))),
        };
        self.admit(pid, owned, |_| admission);
    }

    /// Adds a process, replacing any entry from before its last `exec`. `observe` runs only if the
    /// process's user is within the limit.
    pub fn admit(
        &mut self,
        pid: u32,
        owned: OwnedProcess,
        observe: impl FnOnce(&Self) -> Admission,
    ) {
        if self.ownership.is_over(owned.origin) {
            return;
        }
        if let Some(earlier) = self.processes.get_mut(&pid) {
            earlier.is_superseded = earlier.rank.is_err();
        }
        self.remove(pid);
        let capacity =
            self.probes.as_ref().map_or(DEFAULT_CAPACITY, |it| it.programs.capacity as usize);
        let uid = owned.identity.uid;
        let held = self.processes.values().filter(|process| process.identity.uid == uid).count();
        // A process over its user's limit is still listed as unobserved, up to twice the capacity.
        let Some(claim) = self.ownership.claim(pid).filter(|_| held < 2 * capacity) else { return };
        self.last_serial += 1;
        let key = ProcessKey { pid, serial: self.last_serial };
        let Ok(exit_watch) = watch_exit(key, self.workers.outbox.clone()) else { return };
        let limit = capacity * 3 / 4;
        let admission = if held < limit {
            observe(self)
        } else {
            let reason = format!("its user already has {limit} observed processes here");
            Err(Unobservable::new("limit", reason))
        };
        let (mut rank, control) = match admission {
            Ok((rank, control)) => (Ok(rank), control),
            Err(why) => (Err(why), None),
        };
        if let (Ok(rank), true) = (&mut rank, self.traces) {
            rank.start_trace(owned.identity.world_size);
        }
        let job =
            self.jobs.join(owned.origin, &owned.identity, random(), realtime_ns() as f64 / 1e9);
        if let Ok(rank) = &mut rank {
            rank.stops_with_observer = !self.serves_node;
            if let Some(peer) = self.members(job).find_map(|it| it.rank.as_ref().ok()) {
                rank.sampling.findings = peer.sampling.findings.clone();
            }
        }
        let process = ObservedProcess {
            key,
            job,
            identity: owned.identity,
            rank,
            control,
            announced: None,
            was_observed: false,
            is_superseded: false,
            exit_watch,
            _claim: claim,
        };
        self.processes.insert(pid, process);
        self.sampling.threads = self.sampling.threads.max(self.processes.len());
        self.update(pid, |_| {});
    }

    /// Changes a process, starts any work that its new state needs, and announces its new stage.
    pub fn update(&mut self, pid: u32, change: impl FnOnce(&mut ObservedProcess)) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        change(process);
        let (key, uid) = (process.key, process.identity.uid);
        if let (Some(control), Some(probes)) = (&process.control, &mut self.probes) {
            probes.mark_changed(control);
        }
        if let Ok(rank) = &mut process.rank {
            rank.read_if_finished();
            let (is_needed, has_started) = (rank.needs_samples(), rank.has_started());
            let sampling = &mut rank.sampling;
            if is_needed && let Some(task) = sampling.task(pid, has_started, &self.sampling) {
                self.workers.read(uid, task, move |update| {
                    let failed = |panic: JoinError| SamplerUpdate::Started(Err(panic.into()));
                    Some(LoopMessage::SamplerUpdated(key, update.unwrap_or_else(failed)))
                });
            }
            self.lost_samples += sampling.sampler.as_mut().map_or(0, |sampler| sampler.take_lost());
        }
        if let Some(task) = process.rank.as_mut().ok().and_then(ObservedRank::resolve) {
            self.workers.read(uid, task, move |it| Some(LoopMessage::Resolved(key, it.ok()?)));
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

    /// Call once a second.
    pub fn on_second(&mut self) {
        let threads = |rank: &ObservedRank| rank.sampler().map_or(1, |it| it.sampled_threads());
        let sampled = self.ranks().filter(|rank| !rank.has_finished());
        self.sampling.threads = sampled.map(threads).sum();
        let has_any =
            self.ranks().filter_map(ObservedRank::sampler).any(|it| it.has_thread_events());
        self.sampling.has_thread_events = has_any;
        self.sampling.pace.on_second();
        if let Some(probes) = &mut self.probes {
            probes.on_second(&mut self.processes);
        }
    }

    pub fn take_probe_events(&mut self) {
        let events = self.probes.as_mut().map(|it| it.programs.take_events()).unwrap_or_default();
        // A rank is read once for all its ended threads. With a reading for each, threads could end
        // faster than they are handled, and the backlog would grow without limit.
        let mut already_read = HashSet::new();
        for (kind, event) in events {
            match (kind, &mut self.probes) {
                (EventKind::Traced, Some(probes)) => {
                    probes.on_traced(event.rank, &mut self.processes)
                }
                (EventKind::StrayHits, Some(probes)) => probes.on_stray_hits(),
                _ => self.on_rank_event(kind, event, &mut already_read),
            }
        }
    }

    fn on_rank_event(
        &mut self,
        kind: EventKind,
        event: ProbeEvent,
        already_read: &mut HashSet<u32>,
    ) {
        let owns_slot = |process: &&ObservedProcess| {
            process.control.as_ref().is_some_and(|it| it.probes.lease().index == event.rank)
        };
        let Some(owner) = self.processes.values().find(owns_slot) else { return };
        let pid = owner.key.pid;
        self.update(pid, |process| match (kind, process.probed()) {
            (EventKind::Overspent, Some((control, rank))) => control.on_overspent(rank),
            (EventKind::MutedHits, Some((control, rank))) => control.on_muted_hits(rank),
            (EventKind::ThreadEnded, Some((control, rank))) => {
                if already_read.insert(pid) {
                    rank.advance();
                }
                if let Some(thread) = control.probes.take_thread(event.thread, event.tid) {
                    rank.end_thread(&thread.counters());
                }
            }
            _ => {}
        });
    }

    pub fn on_relinked(&mut self, key: ProcessKey, mut relinked: Relinked) {
        let Some(process) = self.processes.get(&key.pid).filter(|it| it.key == key) else {
            return close_idle_links(relinked.into_links());
        };
        let stale = std::mem::take(&mut relinked.stale).into_iter();
        let (idle, in_use) = stale.partition(|link| link.is_disarmed || process.has_finished());
        close_idle_links(idle);
        close_links(in_use);
        match relinked.failure.take() {
            Some(error) if error.raw_os_error() == Some(libc::ESRCH) => self.remove(key.pid),
            Some(error) => {
                self.give_up(key.pid, "attach_failed", format!("cannot attach probes: {error}"));
            }
            None => self.update(key.pid, |process| {
                if let Some((control, rank)) = process.probed() {
                    control.on_relinked(rank, relinked);
                }
            }),
        }
    }

    /// A rank with probes or the PMPI library does without a sampler. The time that they do not
    /// cover is then unknown.
    pub fn on_sampler_updated(&mut self, pid: u32, update: SamplerUpdate) {
        let mut failure = None;
        self.update(pid, |process| {
            if let Ok(rank) = &mut process.rank {
                let is_needed = process.control.is_none() && rank.sampling.names_calls();
                failure = rank.sampling.on_update(update).err().filter(|_| is_needed);
            }
        });
        if let Some(error) = failure.filter(|error| error.raw_os_error() != Some(libc::ESRCH)) {
            self.give_up(pid, "no_sampler", format!("cannot sample it: {error}"));
        }
    }

    /// Stops observing a process. Its figures so far are dropped, since a reader would take them
    /// for the whole run's.
    fn give_up(&mut self, pid: u32, cause: &'static str, reason: String) {
        let control = self.processes.get(&pid).and_then(|process| process.control.as_ref());
        if let (Some(control), Some(probes)) = (control, &mut self.probes) {
            probes.mark_changed(control);
        }
        self.update(pid, |process| {
            close_links(process.take_links());
            process.control = None;
            process.rank = Err(Unobservable::new(cause, reason));
        });
    }

    /// Takes a process's last totals into its job, and forgets the process.
    pub fn remove(&mut self, pid: u32) {
        self.take_probe_events();
        self.charge_jobs();
        let Some(mut process) = self.processes.remove(&pid) else { return };
        let contribution = process.last_contribution(self.symbolize.unnamed(process.job));
        self.jobs.leave(process.job, &process.identity, contribution, monotonic_ns());
        // Wait for the job's last rank, or a thousand ranks would read one file a thousand times.
        if !self.members(process.job).flat_map(|it| &it.rank).any(ObservedRank::has_started) {
            self.symbolize.start(process.job, process.identity.uid, &mut self.jobs);
        }
        if let (Some(control), Some(probes)) = (&process.control, &mut self.probes) {
            probes.mark_changed(control);
        }
        close_idle_links(process.take_links());
        if let Some(job) = self.jobs.launched(process.job) {
            (self.notify)(StageChange { job, pid, stage: RankStage::Gone });
        }
    }

    pub fn on_symbolized(&mut self, job: JobKey, names: &SiteNames) {
        self.symbolize.on_symbolized(job, names, &mut self.jobs);
    }

    /// Divides this process's CPU time since the last call between the processes that were
    /// observed through it, so that attaching their probes is charged too.
    pub fn charge_jobs(&mut self) {
        let used = process_cpu_ns();
        let cpu_s = used.saturating_sub(std::mem::replace(&mut self.charged_ns, used)) as f64 / 1e9;
        let payers = self.processes.values().filter(|process| process.was_observed).count();
        for process in self.processes.values_mut() {
            if process.was_observed {
                self.jobs.charge(process.job, cpu_s / payers as f64);
            }
            process.was_observed = process.rank.is_ok() && !process.has_finished();
        }
    }

    /// See [`Observer::track`](crate::Observer::track).
    pub fn track(&mut self, id: &str, job: Option<JobId>) {
        let Some((key, job)) = self.jobs.track(id, job).zip(job) else { return };
        for process in self.members(key) {
            (self.notify)(StageChange { job, pid: process.key.pid, stage: process.stage() });
        }
    }

    /// See [`Observer::finish`](crate::Observer::finish).
    pub fn finish(&mut self, job: JobId, reply: SyncSender<JobTotals>) {
        self.ownership.forget(job);
        let pids: Vec<u32> = self.members(JobKey::Launched(job)).map(|it| it.key.pid).collect();
        for pid in pids {
            self.remove(pid);
        }
        self.symbolize.reply_when_done(job, reply, &mut self.jobs);
    }
}
