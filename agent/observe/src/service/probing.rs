//! The probes of the whole node: routes their events to the ranks, and changes their links.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lockstep_sys::process::{has_traced_thread, is_traced, sees_all_pids};

use super::message::{LibraryKey, LoopMessage};
use super::probe_control::ProbeControl;
use super::process::{ObservedProcess, Processes};
use super::shared_links::SharedLinks;
use super::workers::{WorkerPool, close_links, urgently};
use crate::account::JobKey;
use crate::budget::{HitSlowdown, MAX_NODE_CLASSIC_PROBES};
use crate::discover::{Bystander, MmapEvent, Ownership, find_bystander};
use crate::probe::{BpfPrograms, LinkKind, ProbeLink, Relinked};

/// About this many ranks are checked for a tracer each second, in case one has ignored the signal
/// by which the BPF programs notice it.
const TRACER_CHECKS: usize = 8;

pub(super) struct NodeProbes {
    pub programs: BpfPrograms,
    /// Whether the process ids in the BPF programs are ours.
    sees_all_pids: bool,
    shared: BTreeMap<LibraryKey, SharedLinks>,
    /// The libraries whose ranks may want other probes than they have.
    changed: BTreeSet<LibraryKey>,
    slowdowns: BTreeMap<JobKey, HitSlowdown>,
    seconds: usize,
    ownership: Arc<Ownership>,
    workers: WorkerPool,
}

impl NodeProbes {
    pub fn new(programs: BpfPrograms, ownership: Arc<Ownership>, workers: WorkerPool) -> Self {
        let (shared, changed, slowdowns, seconds) = Default::default();
        let sees_all_pids = sees_all_pids();
        Self { programs, sees_all_pids, shared, changed, slowdowns, seconds, ownership, workers }
    }

    /// Whether the node has room for the probes of one more process. Those that only wait to be
    /// removed count less, since attaching does not wait for them.
    pub fn has_room(&self, new: &ProbeControl, processes: &Processes) -> bool {
        let linker = &self.programs.linker;
        let controls =
            processes.values().filter(|it| !it.has_finished()).flat_map(|it| &it.control);
        let probes = || controls.map(ProbeControl::probe_count).sum::<usize>();
        linker.kind == LinkKind::Multi
            || probes()
                + linker.departing_links() / 4
                + new.probe_count().min(MAX_NODE_CLASSIC_PROBES / 2)
                <= MAX_NODE_CLASSIC_PROBES
    }

    pub fn mark_changed(&mut self, control: &ProbeControl) {
        self.changed.insert(control.library);
    }

    /// Starts the tasks that give the changed libraries' ranks the probes that they want.
    pub fn relink(&mut self, processes: &mut Processes) {
        for library in std::mem::take(&mut self.changed) {
            let maps_it = |it: &&mut ObservedProcess| {
                it.control.as_ref().is_some_and(|it| it.library == library)
            };
            let mut ranks: Vec<_> = processes.values_mut().filter(maps_it).collect();
            let is_debugged = self.pause_for_debuggers(library, &mut ranks);
            if self.sees_all_pids && self.programs.linker.kind == LinkKind::Multi {
                self.balance(library, &mut ranks, is_debugged);
            }
            for process in ranks {
                let key = process.key;
                if let Some(task) =
                    process.probed().and_then(|(control, rank)| control.relink(rank))
                {
                    self.workers.link(move || LoopMessage::Relinked(key, task()));
                }
            }
        }
    }

    /// A debugger takes a probe's breakpoint for the library's code, and later writes it back where
    /// no probe is. So a traced process has no probes.
    ///
    /// If it has ever had one, the kernel also takes the debugger's breakpoints for hits wherever
    /// any other process has a probe. Then the whole library has none. Returns whether the library
    /// has a traced process at all.
    fn pause_for_debuggers(&self, library: LibraryKey, ranks: &mut [&mut ObservedProcess]) -> bool {
        let shared = self.shared.get(&library);
        let traced = || ranks.iter().flat_map(|it| &it.control).filter(|it| it.is_traced);
        let is_debugged =
            traced().next().is_some() || shared.is_some_and(SharedLinks::has_traced_bystander);
        let pauses_all = traced().any(ProbeControl::has_had_probes)
            || is_debugged && shared.is_some_and(SharedLinks::was_used);
        for (control, rank) in ranks.iter_mut().filter_map(|process| process.probed()) {
            control.set_paused(rank, pauses_all || control.is_traced);
        }
        is_debugged
    }

    fn balance(
        &mut self,
        library: LibraryKey,
        ranks: &mut [&mut ObservedProcess],
        is_debugged: bool,
    ) {
        let mut members: Vec<_> = ranks.iter_mut().filter_map(|process| process.probed()).collect();
        let Some((first, _)) = members.first() else {
            if self.shared.get(&library).is_some_and(|shared| !shared.links.is_busy()) {
                close_links(
                    self.shared.remove(&library).map_or(Vec::new(), |mut it| it.links.take_links()),
                );
            }
            return;
        };
        let shared = self.shared.entry(library).or_insert_with(|| SharedLinks::new(first));
        let starts_check = shared.starts_check(members.len());
        if let Some(task) = shared.balance(&mut members, is_debugged) {
            self.workers.link(move || LoopMessage::SharedRelinked(library, task()));
        }
        if starts_check {
            self.check(library, None);
        }
    }

    /// Looks for a bystander among these processes, or among all.
    fn check(&self, library: LibraryKey, pids: Option<Vec<u32>>) {
        let (ownership, workers, is_whole) =
            (Arc::clone(&self.ownership), self.workers.clone(), pids.is_none());
        tokio::spawn(async move {
            let found = urgently(move || find_bystander(pids, library, &ownership)).await;
            let found = found.unwrap_or(Some(Bystander::Unprobed));
            workers.send(LoopMessage::Checked(library, found, is_whole)).await;
        });
    }

    fn libraries_in_use(&self) -> impl Iterator<Item = LibraryKey> {
        self.shared.iter().filter(|(_, shared)| shared.is_in_use()).map(|(&library, _)| library)
    }

    /// Checks each process that has just mapped a library with shared links.
    pub fn on_mmap_events(&self, events: &[MmapEvent]) {
        for library in self.libraries_in_use() {
            let maps_it = |event: &MmapEvent| match *event {
                MmapEvent::Mapped { pid, file, .. } if file[1] == library.0 => Some(pid),
                _ => None,
            };
            let pids: BTreeSet<u32> = events.iter().filter_map(maps_it).collect();
            if events.iter().any(|event| matches!(event, MmapEvent::Lost(_))) {
                self.check(library, None);
            } else if !pids.is_empty() {
                self.check(library, Some(pids.into_iter().collect()));
            }
        }
    }

    pub fn on_checked(
        &mut self,
        library: LibraryKey,
        bystander: Option<Bystander>,
        is_whole: bool,
    ) {
        if let Some(shared) =
            self.shared.get_mut(&library).filter(|_| is_whole || bystander.is_some())
        {
            shared.on_checked(bystander, is_whole);
            self.changed.insert(library);
        }
    }

    /// A process that is not probed keeps hitting some library's shared links.
    pub fn on_stray_hits(&mut self) {
        for library in self.libraries_in_use().collect::<Vec<_>>() {
            self.on_checked(library, Some(Bystander::Unprobed), false);
        }
    }

    /// A thread of the process `pid`, as the kernel numbers it, seems to have stopped for a
    /// tracer. A `SIGSTOP` looks the same if `SIGCONT` follows at once, as it can in a short park.
    pub fn on_traced(&mut self, pid: u32, processes: &mut Processes) {
        for (&own, process) in processes.iter_mut() {
            if let Some(control) = &mut process.control
                && if self.sees_all_pids {
                    own == pid && has_traced_thread(own)
                } else {
                    is_traced(own)
                }
            {
                control.is_traced = true;
                self.mark_changed(control);
            }
        }
        if processes.get(&pid).is_none_or(|process| process.control.is_none()) {
            for (&library, _) in
                self.shared.iter().filter(|(_, it)| it.is_in_use() || it.was_used())
            {
                self.check(library, Some(vec![pid]));
            }
        }
    }

    pub fn on_shared_relinked(&mut self, library: LibraryKey, relinked: Relinked) {
        match self.shared.get_mut(&library) {
            Some(shared) => close_links(shared.on_relinked(relinked)),
            None => close_links(relinked.into_links()),
        }
        self.changed.insert(library);
    }

    /// Starts over with all probes if the watchdog has removed them. Call it before any reading.
    pub fn follow_watchdog(&mut self, processes: &mut Processes) {
        if !self.programs.linker.take_strike() {
            return;
        }
        tracing::warn!(
            "the agent was not running, so the probes were removed; counts are lower bounds"
        );
        for shared in self.shared.values_mut() {
            close_links(shared.links.on_strike());
        }
        for (control, rank) in processes.values_mut().filter_map(ObservedProcess::probed) {
            close_links(control.probes.links.on_strike());
            control.on_strike(rank);
            self.mark_changed(control);
        }
    }

    /// Call once a second. Measures what hits cost in each job, and looks for tracers that have come
    /// unnoticed or have gone.
    pub fn on_second(&mut self, processes: &mut Processes) {
        self.seconds += 1;
        self.slowdowns.retain(|job, _| processes.values().any(|process| process.job == *job));
        let every = processes.len().div_ceil(TRACER_CHECKS);
        for (nth, process) in processes.values_mut().enumerate() {
            let (pid, job) = (process.key.pid, process.job);
            let Some((control, rank)) = process.probed() else { continue };
            control.measure_hits(rank, self.slowdowns.entry(job).or_default());
            control.is_traced = match control.is_traced {
                true => has_traced_thread(pid),
                false => (nth + self.seconds).is_multiple_of(every) && is_traced(pid),
            };
            self.mark_changed(control);
        }
    }

    /// Gives up the shared links for good, so that the caller can drop them on a worker.
    pub fn take_links(&mut self) -> impl Iterator<Item = ProbeLink> {
        self.shared.values_mut().flat_map(|shared| shared.links.take_links())
    }
}
