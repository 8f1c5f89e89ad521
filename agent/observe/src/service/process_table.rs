//! The processes that are being observed, and the jobs that they belong to.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use lockstep_abi::probe::EventKind;
use lockstep_model::{JobId, JobTotals};
use lockstep_sys::clock::{monotonic_ns, process_cpu_ns};
use tokio::task::spawn_blocking;

use super::api::{ObserverConfig, RankStage, StageChange};
use super::inputs::watch_exit;
use super::message::{LoopMessage, ProcessKey};
use super::probe_control::ProbeControl;
use super::process::ObservedProcess;
use super::rank::ObservedRank;
use super::symbolize::SiteNames;
use super::symbolize_queue::SymbolizeQueue;
use super::workers::{WorkerPool, close_links};
use crate::account::{JobAccounts, JobKey};
use crate::budget::Budget;
use crate::discover::{MappedMpi, OwnedProcess, Ownership, Scope, Unobservable};
use crate::probe::{BpfPrograms, Relinked};
use crate::sample::{Sampler, UnwindTables};
use crate::shim::{BadSegment, ShimCounters};

/// The most processes at once without eBPF. With it, the size of a BPF map sets the limit.
const DEFAULT_CAPACITY: usize = 4096;

/// A new rank, with the control of its probes if it has any.
type Admission = Result<(ObservedRank, Option<ProbeControl>), Unobservable>;

pub(super) struct ProcessTable {
    pub processes: BTreeMap<u32, ObservedProcess>,
    pub jobs: JobAccounts,
    /// `None` if eBPF is not in use.
    pub programs: Option<BpfPrograms>,
    pub lost_samples: u64,
    budget: Budget,
    traces: bool,
    ownership: Arc<Ownership>,
    workers: WorkerPool,
    unwind_tables: Arc<UnwindTables>,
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
        ownership: Arc<Ownership>,
        workers: WorkerPool,
        notify: Box<dyn Fn(StageChange) + Send>,
    ) -> Self {
        let serves_node = matches!(config.scope, Scope::Node { .. });
        Self {
            processes: BTreeMap::new(),
            jobs: JobAccounts::new(config.host),
            programs,
            lost_samples: 0,
            budget: config.budget,
            traces: config.traces,
            ownership,
            symbolize: SymbolizeQueue::new(workers.clone(), serves_node),
            workers,
            unwind_tables: Arc::default(),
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
        match (mpi, self.processes.get_mut(&pid)) {
            (Ok(mpi), Some(ObservedProcess { control: Some(control), rank: Ok(rank), .. }))
                if control.is_for(&mpi) =>
            {
                control.on_rescanned(rank, mpi);
                self.update(pid, |_| {});
            }
            (Err(_), Some(known)) if !known.is_unobservable_as("stalled") => {}
            (Ok(_), Some(known)) if known.control.is_none() && !known.may_be_retried() => {}
            (mpi, _) => self.admit(pid, owned, |table| table.probe(pid, mpi?)),
        }
    }

    fn probe(&self, pid: u32, mpi: MappedMpi) -> Admission {
        let Some(programs) = &self.programs else {
            return Err(Unobservable::new("attach_failed", "eBPF is not in use"));
        };
        let (control, rank) = ProbeControl::start(pid, mpi, programs, self.budget)
            .map_err(|error| Unobservable::new("limit", error))?;
        Ok((rank, Some(control)))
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
        let capacity = self.programs.as_ref().map_or(DEFAULT_CAPACITY, |it| it.capacity as usize);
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
        let process = ObservedProcess {
            key,
            job: self.jobs.join(owned.origin, &owned.identity),
            identity: owned.identity,
            rank,
            control,
            announced: None,
            was_running: false,
            is_superseded: false,
            exit_watch,
            _claim: claim,
        };
        self.processes.insert(pid, process);
        self.update(pid, |_| {});
    }

    /// Changes a process, starts any work that its new state needs, and announces its new stage.
    pub fn update(&mut self, pid: u32, change: impl FnOnce(&mut ObservedProcess)) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        change(process);
        let (key, uid) = (process.key, process.identity.uid);
        if let Some((control, rank)) = process.probed() {
            if let Some(task) = control.relink(rank) {
                let outbox = self.workers.outbox.clone();
                spawn_blocking(move || {
                    drop(outbox.blocking_send(LoopMessage::Relinked(key, task())));
                });
            }
            if let Some(task) = control.start_sampler(rank, &self.unwind_tables) {
                self.workers.read(uid, task, move |result| {
                    let sampler = result.unwrap_or_else(|panic| Err(panic.into()));
                    Some(LoopMessage::SamplerStarted(key, sampler))
                });
            }
            self.lost_samples += rank.sampler.as_mut().map_or(0, Sampler::take_lost);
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

    pub fn take_probe_events(&mut self) {
        let events = self.programs.as_mut().map(BpfPrograms::take_events).unwrap_or_default();
        // A rank is read once for all its ended threads. With a reading for each, threads could end
        // faster than they are handled, and the backlog would grow without limit.
        let mut already_read = HashSet::new();
        for (kind, event) in events {
            let owns_slot = |process: &&ObservedProcess| {
                process.control.as_ref().is_some_and(|it| it.probes.lease().index == event.rank)
            };
            let Some(owner) = self.processes.values().find(owns_slot) else { continue };
            let pid = owner.key.pid;
            self.update(pid, |process| match (kind, process.probed()) {
                (EventKind::Overspent, Some((control, rank))) => control.on_overspent(rank),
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
    }

    pub fn on_relinked(&mut self, key: ProcessKey, mut relinked: Relinked) {
        close_links(std::mem::take(&mut relinked.stale));
        if !self.is_current(key) {
            spawn_blocking(move || drop(relinked));
            return;
        }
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

    pub fn on_sampler_started(&mut self, pid: u32, sampler: io::Result<Sampler>) {
        match sampler {
            Ok(sampler) => self.update(pid, |process| {
                if let Some((control, rank)) = process.probed() {
                    control.on_sampler_started(rank, sampler);
                }
            }),
            Err(error) => self.give_up(pid, "no_sampler", format!("cannot sample it: {error}")),
        }
    }

    /// Stops observing a process. Its figures so far are dropped, since a reader would take them
    /// for the whole run's.
    fn give_up(&mut self, pid: u32, cause: &'static str, reason: String) {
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
        close_links(process.take_links());
        if let Some(job) = self.jobs.launched(process.job) {
            (self.notify)(StageChange { job, pid, stage: RankStage::Gone });
        }
    }

    pub fn on_symbolized(&mut self, job: JobKey, names: &SiteNames) {
        self.symbolize.on_symbolized(job, names, &mut self.jobs);
    }

    /// Divides this process's CPU time since the last call between the ranks that ran through it.
    pub fn charge_jobs(&mut self) {
        let used = process_cpu_ns();
        let cpu_s = used.saturating_sub(std::mem::replace(&mut self.charged_ns, used)) as f64 / 1e9;
        let payers = self.processes.values().filter(|process| process.was_running).count();
        for process in self.processes.values_mut() {
            if process.was_running {
                self.jobs.charge(process.job, cpu_s / payers as f64);
            }
            process.was_running = process.is_running();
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
