//! From a sighting to an observed process.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use lockstep_abi::shim::Segment;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Message, Watcher, inputs};
use crate::account::detail::Tracer;
use crate::account::rank::Rank;
use crate::counters::clock::Source;
use crate::counters::memory::Shared;
use crate::discover::mmap_events::MmapEvent;
use crate::discover::scan::{
    MappedMpi, OwnedProcess, ProcessScan, ScanRequest, Unobservable, scan_process,
};
use crate::service::probe_control::Probing;
use crate::service::process::Process;
use crate::service::quota::UserQuota;
use crate::service::workers;

/// How many processes are surveyed at once, not counting those that are slow.
const MAX_SURVEYS: usize = 8;
/// The most workers that find out whose surveys have stalled, for one user.
const MAX_INQUIRIES: usize = 4;
const SURVEY_DEADLINE: Duration = Duration::from_secs(10);
/// The most mappings that wait for one process's next survey.
const MAX_TRIGGERS: usize = 256;
const MAX_STRANGERS: usize = 1 << 16;
/// The most processes at once where no BPF map sets the limit.
const DEFAULT_CAPACITY: usize = 4096;

/// Who may survey now.
#[derive(Clone)]
pub(super) struct Surveyors {
    turns: Arc<Semaphore>,
    inquiries: UserQuota,
}

impl Surveyors {
    pub fn new() -> Self {
        Self {
            turns: Arc::new(Semaphore::new(MAX_SURVEYS)),
            inquiries: UserQuota::new(MAX_INQUIRIES),
        }
    }

    /// A slow survey gives up its turn, or a dead file server would hold up other users' ranks.
    async fn run(&self, work: impl FnOnce() -> ProcessScan + Send + 'static) -> ProcessScan {
        let turn = self.turns.acquire().await;
        let mut work = pin!(workers::race(work));
        let quick = timeout(workers::LONGEST_URGENCY, &mut work).await;
        drop(turn);
        match quick {
            Ok(survey) => survey.unwrap_or_default(),
            Err(_) => work.await.unwrap_or_default(),
        }
    }
}

impl Watcher {
    /// Looks at every process, as at the start and after mapping records were lost.
    pub(super) fn scan(&mut self) {
        let processes = procfs::process::all_processes().into_iter().flatten().flatten();
        processes.for_each(|process| {
            self.request_survey(
                process.pid.cast_unsigned(),
                ScanRequest { is_whole: true, ..ScanRequest::default() },
            )
        });
    }

    pub(super) fn on_mmap_events(&mut self, events: Vec<MmapEvent>) {
        let mut due: HashMap<u32, ScanRequest> = HashMap::new();
        for event in events {
            let is_known =
                |pid| self.processes.contains_key(&pid) || self.surveys.contains_key(&pid);
            match event {
                MmapEvent::Forked { parent, child } if self.foreign.contains(&parent) => {
                    self.add_strangers([child]);
                }
                MmapEvent::Exited { pid } => _ = self.foreign.remove(&pid),
                MmapEvent::Mapped { pid, .. } if self.foreign.contains(&pid) => {}
                MmapEvent::Mapped { pid, addresses, file } if !self.unrelated.contains(&file) => {
                    due.entry(pid).or_default().mappings.push((addresses, file));
                }
                MmapEvent::Executed { pid } if is_known(pid) => {
                    due.entry(pid).or_default().is_whole = true;
                }
                MmapEvent::Forked { parent, child } => {
                    self.foreign.remove(&child);
                    // A child can become a rank only if its parent has not initialised MPI.
                    if self.is_candidate(parent) {
                        due.entry(child).or_default().is_whole = true;
                    }
                }
                MmapEvent::Lost(count) => {
                    self.lost_mappings += count;
                    self.foreign.clear();
                    self.scan();
                }
                _ => {}
            }
        }
        due.into_iter().for_each(|(pid, request)| self.request_survey(pid, request));
    }

    fn add_strangers(&mut self, pids: impl IntoIterator<Item = u32>) {
        if self.foreign.len() >= MAX_STRANGERS {
            self.foreign.clear();
        }
        self.foreign.extend(pids);
    }

    fn is_candidate(&self, pid: u32) -> bool {
        match self.processes.get(&pid) {
            Some(process) => matches!(process.stage(), crate::RankStage::Candidate),
            None => self.surveys.contains_key(&pid),
        }
    }

    fn request_survey(&mut self, pid: u32, mut request: ScanRequest) {
        match self.surveys.entry(pid) {
            _ if self.probes.is_none() => return,
            Entry::Occupied(mut running) => {
                let waiting = running.get_mut().get_or_insert_default();
                waiting.mappings.append(&mut request.mappings);
                waiting.is_whole |= request.is_whole || waiting.mappings.len() > MAX_TRIGGERS;
                return waiting.mappings.truncate(MAX_TRIGGERS);
            }
            Entry::Vacant(idle) => idle.insert(None),
        };
        request.is_ours = self.processes.contains_key(&pid);
        let (catalog, ownership) = (Arc::clone(&self.catalog), Arc::clone(&self.ownership));
        let (surveyors, readers) = (self.surveyors.clone(), self.readers.clone());
        let uid = std::fs::metadata(format!("/proc/{pid}")).map_or(0, |process| process.uid());
        let outbox = self.outbox.clone();
        tokio::spawn(async move {
            let owner = Arc::clone(&ownership);
            let work = move || scan_process(pid, &request, &catalog, &owner);
            let mut work = pin!(async { surveyors.run(readers.admit(uid, work).await).await });
            let report_stall = async {
                tokio::time::sleep(SURVEY_DEADLINE).await;
                let identify = move || OwnedProcess::of(pid, &ownership);
                let identify = surveyors.inquiries.admit(uid, identify).await;
                if let Ok(Some(owned)) = spawn_blocking(identify).await {
                    drop(outbox.send(Message::Stalled(pid, owned)).await);
                }
            };
            let survey = tokio::select! {
                survey = &mut work => survey,
                () = report_stall => work.await,
            };
            drop(outbox.send(Message::Surveyed(pid, Box::new(survey))).await);
        });
    }

    pub(super) fn on_stalled(&mut self, pid: u32, owned: OwnedProcess) {
        if owned.identity.rank.is_some() && !self.processes.contains_key(&pid) {
            let reason =
                format!("its files could not be read within {} s", SURVEY_DEADLINE.as_secs());
            self.admit(pid, owned, |_| Err(Unobservable::new("stalled", reason)));
        }
    }

    pub(super) fn on_surveyed(&mut self, pid: u32, survey: ProcessScan) {
        self.add_strangers(survey.foreign);
        survey.unrelated.into_iter().for_each(|file| self.unrelated.insert(file));
        if let Some(mut request) = self.surveys.remove(&pid).flatten() {
            request.mappings.retain(|(_, file)| !self.unrelated.contains(file));
            if request.is_whole || !request.mappings.is_empty() {
                self.request_survey(pid, request);
            }
        }
        let Some((owned, verdict)) = survey.result else { return };
        let known = self.processes.get_mut(&pid);
        let is_probed = known.as_ref().is_some_and(|process| process.probing.is_some());
        match (verdict, known) {
            (Ok(found), Some(Process { probing: Some(probing), rank, .. }))
                if probing.is_for(&found) =>
            {
                if let Ok(rank) = rank {
                    probing.set_landmarks(rank, found.globals);
                }
                probing.widen(found.functions, found.plans, &found.callers);
                self.update(pid, |_| {});
            }
            (Err(_), Some(process)) if !process.is_refused_as("stalled") => {}
            (Ok(_), Some(process)) if !is_probed && !process.may_be_retried() => {}
            (verdict, _) => self.admit(pid, owned, |watcher| watcher.probe(pid, verdict?)),
        }
    }

    fn probe(&self, pid: u32, found: MappedMpi) -> Result<(Rank, Option<Probing>), Unobservable> {
        let probes = self
            .probes
            .as_ref()
            .ok_or_else(|| Unobservable::new("attach_failed", "eBPF is not in use"))?;
        let (probing, rank) = Probing::start(pid, found, probes, self.budget)
            .map_err(|error| Unobservable::new("limit", error))?;
        Ok((rank, Some(probing)))
    }

    pub(super) fn on_connected(
        &mut self,
        pid: u32,
        owned: OwnedProcess,
        segment: Result<Shared<Segment>, Unobservable>,
    ) {
        let segment = if owned.opts_out { Err(Unobservable::opted_out()) } else { segment };
        self.admit(pid, owned, |_| Ok((Rank::new(pid, Source::Shim(segment?)), None)));
    }

    /// Starts to follow a process, in place of whatever it was before an `exec`.
    fn admit(
        &mut self,
        pid: u32,
        owned: OwnedProcess,
        observe: impl FnOnce(&Self) -> Result<(Rank, Option<Probing>), Unobservable>,
    ) {
        if self.ownership.is_over(owned.origin) {
            return;
        }
        if let Some(earlier) = self.processes.get_mut(&pid).filter(|process| process.rank.is_err())
        {
            earlier.is_superseded = true;
        }
        self.remove(pid);
        let capacity =
            self.probes.as_ref().map_or(DEFAULT_CAPACITY, |probes| probes.capacity as usize);
        let uid = owned.identity.uid;
        let held = self.processes.values().filter(|process| process.identity.uid == uid).count();
        // Past the limit a process is still listed, up to as many again.
        let Some(claim) = self.ownership.claim(pid).filter(|_| held < 2 * capacity) else { return };
        self.serial += 1;
        let Ok(exit_watch) = inputs::watch_exit((pid, self.serial), self.outbox.clone()) else {
            return;
        };
        let limit = capacity * 3 / 4;
        let observed = if held < limit {
            observe(self)
        } else {
            Err(Unobservable::new(
                "limit",
                format!("its user already has {limit} observed processes here"),
            ))
        };
        let (mut rank, probing) = observed
            .map_or_else(|refusal| (Err(refusal), None), |(rank, probing)| (Ok(rank), probing));
        if let (Ok(rank), true) = (&mut rank, self.traces) {
            rank.tracer = Some(Tracer::start(&rank.clock, owned.identity.world_size));
        }
        let process = Process {
            serial: self.serial,
            pid,
            job: self.jobs.join(owned.origin, &owned.identity),
            identity: owned.identity,
            rank,
            probing,
            announced: None,
            was_running: false,
            is_superseded: false,
            exit_watch,
            _claim: claim,
        };
        self.processes.insert(pid, process);
        self.update(pid, |_| {});
    }
}
