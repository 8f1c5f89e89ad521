//! The observer's thread: handles messages and ticks until it is stopped.

use std::sync::Arc;

use lockstep_abi::probe::Loss;
use lockstep_sys::clock::monotonic_ns;
use tokio::sync::mpsc::Receiver;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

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
use crate::discover::{OwnedProcess, Ownership, Scope, Unobservable};
use crate::probe::BpfPrograms;

pub(super) struct EventLoop {
    /// Whether the scope is the whole node, and not only the jobs that our caller launches.
    serves_node: bool,
    table: ProcessTable,
    scans: Scans,
    stalls: StallDetector,
}

impl EventLoop {
    pub fn new(
        config: ObserverConfig,
        programs: Option<BpfPrograms>,
        ownership: Arc<Ownership>,
        notify: Box<dyn Fn(StageChange) + Send>,
        outbox: Outbox,
    ) -> Self {
        let workers = WorkerPool::new(outbox);
        Self {
            serves_node: matches!(config.scope, Scope::Node { .. }),
            scans: Scans::new(Arc::clone(&ownership), workers.clone()),
            stalls: StallDetector::new(workers.clone()),
            table: ProcessTable::new(config, programs, ownership, workers, notify),
        }
    }

    pub async fn run(mut self, mut inbox: Receiver<LoopMessage>) {
        if self.serves_node && self.table.programs.is_some() {
            self.scans.scan_all(&self.table.processes);
        }
        let mut tick: Option<LoopTick> = None;
        loop {
            // An observer with no job sets no timer.
            let next = (!self.table.jobs.is_empty()).then(|| LoopTick::next(self.table.ranks()));
            tick = next.into_iter().chain(tick).min();
            tokio::select! {
                biased;
                () = sleep_until(tick.map_or_else(Instant::now, |it| it.at)), if tick.is_some() => {
                    if let Some(tick) = tick.take() {
                        self.on_tick(tick);
                    }
                }
                message = inbox.recv() => match message {
                    None | Some(LoopMessage::Stop) => break,
                    Some(message) => self.on_message(message),
                },
            }
        }
        // Close the links in parallel, since each waits for an RCU grace period.
        let links = self.table.processes.values_mut().flat_map(ObservedProcess::take_links);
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
            LoopMessage::Stop => {}

            LoopMessage::Exited(key)
            | LoopMessage::SamplerStarted(key, _)
            | LoopMessage::Resolved(key, _)
                if !table.is_current(key) => {}

            LoopMessage::ProbeEvents => table.take_probe_events(),
            LoopMessage::MmapEvents(events) => self.scans.on_events(events, &table.processes),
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
            LoopMessage::SamplerStarted(key, sampler) => table.on_sampler_started(key.pid, sampler),
            LoopMessage::Resolved(key, resolved) => table.update(key.pid, |process| {
                if let Ok(rank) = &mut process.rank {
                    rank.resolver.on_resolved(resolved);
                }
            }),
            LoopMessage::Symbolized(job, names) => table.on_symbolized(job, &names),
            LoopMessage::Inspected(job, result) => self.stalls.on_inspected(job, &result, table),
        }
    }

    fn on_scan_stalled(&mut self, pid: u32, owned: OwnedProcess) {
        if owned.identity.rank.is_some() && !self.table.processes.contains_key(&pid) {
            let reason = format!("its files could not be read within {} s", SCAN_TIMEOUT.as_secs());
            self.table.admit(pid, owned, |_| Err(Unobservable::new("stalled", reason)));
        }
    }

    fn on_tick(&mut self, tick: LoopTick) {
        let runs_governors = tick.runs_governors(self.table.ranks());
        self.table.charge_jobs();
        if tick.opens_window() {
            self.mark_suspended_ranks();
        }
        let is_due = |rank: &&ObservedRank| runs_governors || tick.reads(rank);
        let due: Vec<u32> = self.table.ranks().filter(is_due).map(|rank| rank.pid).collect();
        for pid in due {
            self.table.update(pid, |process| match (&mut process.control, &mut process.rank) {
                (Some(control), Ok(rank)) if runs_governors && rank.is_running() => {
                    control.on_tick(rank, tick.opens_window());
                }
                (_, Ok(rank)) => {
                    rank.advance();
                }
                (_, Err(_)) => {}
            });
        }
        self.table.jobs.expire(monotonic_ns());
        if tick.opens_window() && self.serves_node {
            self.stalls.on_tick(&self.table);
        }
    }

    /// Slurm does not tell us before it resumes a job, so the rank's clock cannot be corrected for
    /// a suspension. The rank's figures are marked as inexact instead.
    fn mark_suspended_ranks(&self) {
        for process in self.table.processes.values() {
            if let Ok(rank) = &process.rank
                && rank.is_running()
                && process.identity.is_suspended()
            {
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
        let programs = self.table.programs.as_ref();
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
