//! The observer's thread: handles messages and ticks until it is stopped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use lockstep_abi::FunctionSet;
use lockstep_abi::probe::Loss;
use lockstep_sys::clock::{monotonic_ns, realtime_ns, thread_cpu_ns};
use tokio::sync::mpsc::Receiver;
use tokio::task::spawn_blocking;

use super::alarm::Alarm;
use super::api::{ObserverConfig, ObserverSnapshot, StageChange};
use super::message::{LoopMessage, Outbox};
use super::process::ObservedProcess;
use super::process_table::ProcessTable;
use super::rank::ObservedRank;
use super::scans::{SCAN_TIMEOUT, Scans};
use super::stalls::StallDetector;
use super::ticks::LoopTick;
use super::workers::WorkerPool;
use crate::account::JobView;
use crate::binary::FileCache;
use crate::budget::WAKE_UP_NS;
use crate::discover::{MmapEvent, OwnedProcess, Ownership, Scope, Unobservable};
use crate::probe::BpfPrograms;

pub(super) struct EventLoop {
    /// Whether the scope is the whole node, and not only the jobs that our caller launches.
    serves_node: bool,
    /// Whether ranks are found by their mappings, and not only through the PMPI library.
    discovers: bool,
    table: ProcessTable,
    scans: Scans,
    stalls: StallDetector,
}

impl EventLoop {
    pub fn new(
        config: ObserverConfig,
        programs: Option<BpfPrograms>,
        discovers: bool,
        ownership: Arc<Ownership>,
        notify: Box<dyn Fn(StageChange) + Send>,
        outbox: Outbox,
    ) -> Self {
        let (workers, files) = (WorkerPool::new(outbox), Arc::<FileCache>::default());
        Self {
            serves_node: matches!(config.scope, Scope::Node { .. }),
            discovers,
            scans: Scans::new(Arc::clone(&files), Arc::clone(&ownership), workers.clone()),
            stalls: StallDetector::new(workers.clone()),
            table: ProcessTable::new(config, programs, files, ownership, workers, notify),
        }
    }

    pub async fn run(mut self, mut inbox: Receiver<LoopMessage>, alarm: Alarm) {
        if self.serves_node && self.discovers {
            self.scans.scan_all(&self.table.processes);
        }
        let (mut tick, mut poll_at) = (None::<LoopTick>, None::<Instant>);
        loop {
            // An observer with no job sets no timer.
            let next = (!self.table.jobs.is_empty())
                .then(|| LoopTick::next(self.table.ranks(), &self.table.sampling.pace));
            tick = next.into_iter().chain(tick).min();
            if poll_at.is_none() && self.table.ranks().any(ObservedRank::has_sleepers) {
                let period_ns = self.table.sampling.pace.poll_period_ns(monotonic_ns());
                poll_at = Some(Instant::now() + Duration::from_nanos(period_ns));
            }
            let window = self.table.processes.values().filter_map(window_deadline).min();
            let from_now = |at: u64| Duration::from_nanos(at.saturating_sub(realtime_ns()));
            let wake_at = tick
                .map(|it| it.at)
                .into_iter()
                .chain(window.map(|at| Instant::now() + from_now(at)))
                .chain(poll_at)
                .min();
            let message = tokio::select! {
                biased;
                () = alarm.wait(wake_at) => None,
                message = inbox.recv() => Some(message.unwrap_or(LoopMessage::Stop)),
            };
            if let Some(probes) = &mut self.table.probes {
                probes.follow_watchdog(&mut self.table.processes);
            }
            match message {
                Some(LoopMessage::Stop) => break,
                Some(message) => self.on_message(message),
                None => {
                    self.run_windows();
                    if poll_at.take_if(|at| *at <= Instant::now()).is_some() {
                        self.poll_sleepers();
                    }
                    if let Some(tick) = tick.take_if(|tick| tick.at <= Instant::now()) {
                        self.on_tick(tick);
                    }
                }
            }
            if let Some(probes) = &mut self.table.probes {
                probes.relink(&mut self.table.processes);
            }
        }
        // Close the links in parallel, since each waits for an RCU grace period.
        let shared = self.table.probes.iter_mut().flat_map(|probes| probes.take_links());
        let links =
            self.table.processes.values_mut().flat_map(ObservedProcess::take_links).chain(shared);
        for closing in links.map(|link| spawn_blocking(move || drop(link))).collect::<Vec<_>>() {
            let _ = closing.await;
        }
    }

    fn on_message(&mut self, message: LoopMessage) {
        let table = &mut self.table;
        match message {
            LoopMessage::Snapshot(reply) => drop(reply.send(self.snapshot())),
            LoopMessage::Live(reply) => drop(reply.send(self.live_jobs())),
            LoopMessage::RecentlyEnded(reply) => drop(reply.send(table.jobs.recent())),
            LoopMessage::RankList(id, reply) => drop(reply.send(self.stalls.rank_list(&id, table))),
            LoopMessage::Track(id, job) => table.track(&id, job),
            LoopMessage::Finish(job, reply) => table.finish(job, reply),
            LoopMessage::Bill(id, more) => table.jobs.bill(&id, more),
            LoopMessage::ParkingChanged => {
                for pid in Vec::from_iter(table.processes.keys().copied()) {
                    table.update(pid, |process| {
                        if let Some((control, rank)) =
                            process.probed().filter(|it| it.1.is_running())
                        {
                            control.on_parking_changed(rank);
                        }
                    });
                }
            }
            LoopMessage::Stop => {}

            LoopMessage::Exited(key)
            | LoopMessage::SamplerUpdated(key, _)
            | LoopMessage::Resolved(key, _)
                if !table.is_current(key) => {}

            LoopMessage::ProbeEvents => table.take_probe_events(),
            LoopMessage::MmapEvents(events) => self.on_mmap_events(events),
            LoopMessage::ShimConnected(pid, owned, counters) => {
                table.on_shim_connected(pid, owned, counters);
            }
            LoopMessage::ShimStageChanged(pid) => table.update(pid, |_| {}),
            LoopMessage::Exited(key) => table.remove(key.pid),

            LoopMessage::Scanned(pid, scan) => {
                self.scans.on_scanned(pid, &scan, &table.processes);
                if let Some((owned, mpi)) = scan.result {
                    table.on_scanned(pid, owned, mpi);
                }
            }
            LoopMessage::ScanStalled(pid, owned) => self.on_scan_stalled(pid, owned),
            LoopMessage::Relinked(key, relinked) => table.on_relinked(key, relinked),
            LoopMessage::SharedRelinked(library, relinked) => {
                if let Some(probes) = &mut table.probes {
                    probes.on_shared_relinked(library, relinked);
                }
            }
            LoopMessage::Checked(library, bystander, is_whole) => {
                if let Some(probes) = &mut table.probes {
                    probes.on_checked(library, bystander, is_whole);
                }
            }
            LoopMessage::SamplerUpdated(key, update) => table.on_sampler_updated(key.pid, update),
            LoopMessage::Resolved(key, resolved) => table.update(key.pid, |process| {
                if let Ok(rank) = &mut process.rank {
                    rank.resolver.on_resolved(resolved);
                }
            }),
            LoopMessage::Symbolized(job, names) => table.on_symbolized(job, &names),
            LoopMessage::Inspected(job, result) => self.stalls.on_inspected(job, &result, table),
        }
    }

    fn on_mmap_events(&mut self, events: Vec<MmapEvent>) {
        if let Some(probes) = &self.table.probes {
            probes.on_mmap_events(&events);
        }
        self.scans.on_events(events, &self.table.processes);
    }

    /// Opens and closes the windows whose time has come.
    fn run_windows(&mut self) {
        let now = realtime_ns();
        let is_due =
            |process: &&ObservedProcess| window_deadline(process).is_some_and(|at| at <= now);
        let due: Vec<u32> =
            self.table.processes.values().filter(is_due).map(|it| it.key.pid).collect();
        let shedding = self.table.processes.values().filter_map(window_deadline).count();
        for pid in due {
            self.table.update(pid, |process| {
                if let Some((control, rank)) = process.probed() {
                    control.on_deadline(rank, now, shedding);
                }
            });
        }
    }

    fn poll_sleepers(&mut self) {
        let began_ns = thread_cpu_ns();
        let ranks = self.table.processes.values_mut().flat_map(|process| &mut process.rank);
        ranks.filter(|rank| rank.has_sleepers()).for_each(ObservedRank::poll);
        self.table.sampling.pace.add_poll(thread_cpu_ns() - began_ns + WAKE_UP_NS);
    }

    /// Has probes planned for the functions that samples have newly found. The job's other ranks
    /// are likely to call them too, if more briefly.
    fn scan_for_found_functions(&mut self) {
        let (mut by_job, mut requests) = (BTreeMap::<_, FunctionSet>::new(), Vec::new());
        for process in self.table.processes.values() {
            if let Ok(rank) = &process.rank {
                let found = by_job.entry(process.job).or_default();
                *found = *found | rank.found;
            }
        }
        for process in self.table.processes.values_mut() {
            let found = by_job.get(&process.job).copied().unwrap_or_default();
            let Some((control, rank)) = process.probed() else { continue };
            rank.found = rank.found | (found - rank.functions);
            if std::mem::replace(&mut control.sought, rank.found) != rank.found {
                requests.push((rank.pid, rank.found));
            }
        }
        for (pid, found) in requests {
            self.scans.scan_for(pid, found, &self.table.processes);
        }
    }

    fn on_scan_stalled(&mut self, pid: u32, owned: OwnedProcess) {
        if owned.identity.rank.is_some() && !self.table.processes.contains_key(&pid) {
            let reason = format!("its files could not be read within {} s", SCAN_TIMEOUT.as_secs());
            self.table.admit(pid, owned, |_| Err(Unobservable::new("stalled", reason)));
        }
    }

    fn on_tick(&mut self, tick: LoopTick) {
        let began_ns = thread_cpu_ns();
        self.table.charge_jobs();
        if tick.is_second() {
            self.table.on_second();
            self.mark_suspended_ranks();
        }
        let is_due = |rank: &&ObservedRank| tick.reads(rank, &self.table.sampling.pace);
        let due: Vec<u32> = self.table.ranks().filter(is_due).map(|rank| rank.pid).collect();
        for pid in due {
            self.table.update(pid, |process| match (&mut process.control, &mut process.rank) {
                (Some(control), Ok(rank)) if rank.is_running() => {
                    control.on_tick(rank);
                }
                (_, Ok(rank)) => {
                    rank.advance();
                }
                (_, Err(_)) => {}
            });
        }
        self.scan_for_found_functions();
        self.table.jobs.expire(monotonic_ns());
        if tick.is_second() {
            self.stalls.on_tick(&mut self.table);
        }
        self.table.sampling.pace.add(thread_cpu_ns() - began_ns + WAKE_UP_NS);
    }

    /// Slurm does not tell us before it resumes a job, so the rank's clock cannot be corrected for
    /// a suspension. The rank's figures are marked as inexact instead.
    fn mark_suspended_ranks(&mut self) {
        for process in self.table.processes.values_mut() {
            let Ok(rank) = &mut process.rank else { continue };
            rank.is_suspended = rank.is_running() && process.identity.is_suspended();
            if rank.is_suspended {
                rank.clock.mark_disturbed();
            }
        }
    }

    fn live_jobs(&mut self) -> Vec<JobView> {
        let table = &mut self.table;
        table.take_probe_events();
        table.jobs.expire(monotonic_ns());
        let mut contributions: Vec<_> =
            table.processes.values_mut().map(ObservedProcess::contribution).collect();
        self.stalls.mark(&mut contributions, table);
        let processes = table.processes.values().zip(contributions);
        table.jobs.views(processes.map(|(it, contribution)| (it.job, &it.identity, contribution)))
    }

    fn snapshot(&mut self) -> ObserverSnapshot {
        let live = self.live_jobs();
        let jobs = self.table.jobs.take_ended().chain(live).collect();
        let programs = self.table.probes.as_ref().map(|probes| &probes.programs);
        let in_kernel =
            Loss::ALL.map(|(cause, name)| (name, programs.map_or(0, |it| it.lost(cause))));
        let here = [
            ("mapping_records", self.scans.lost_events),
            ("samples", self.table.lost_samples),
            ("ended_records", self.table.jobs.forgotten),
        ];
        ObserverSnapshot {
            jobs,
            losses: in_kernel.into_iter().chain(here).collect(),
            links: programs.map_or(0, |it| it.linker.open_links()),
        }
    }
}

fn window_deadline(process: &ObservedProcess) -> Option<u64> {
    process.control.as_ref().filter(|_| !process.has_finished())?.deadline()
}
