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
use crate::discover::mmap_events::Sighting;
use crate::discover::scan::{Found, Refusal, Request, Subject, Survey, survey};
use crate::service::probe_control::Probing;
use crate::service::process::Process;
use crate::service::quota::Quota;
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
    inquiries: Quota,
}

impl Surveyors {
    pub fn new() -> Self {
        Self { turns: Arc::new(Semaphore::new(MAX_SURVEYS)), inquiries: Quota::new(MAX_INQUIRIES) }
    }

    /// A slow survey gives up its turn, or a dead file server would hold up other users' ranks.
    async fn run(&self, work: impl FnOnce() -> Survey + Send + 'static) -> Survey {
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
                Request { is_whole: true, ..Request::default() },
            )
        });
    }

    pub(super) fn on_sightings(&mut self, sightings: Vec<Sighting>) {
        let mut due: HashMap<u32, Request> = HashMap::new();
        for sighting in sightings {
            let is_known =
                |pid| self.processes.contains_key(&pid) || self.surveys.contains_key(&pid);
            match sighting {
                Sighting::Forked { parent, child } if self.strangers.contains(&parent) => {
                    self.add_strangers([child]);
                }
                Sighting::Exited { pid } => _ = self.strangers.remove(&pid),
                Sighting::Mapped { pid, .. } if self.strangers.contains(&pid) => {}
                Sighting::Mapped { pid, addresses, file } if !self.unrelated.contains(&file) => {
                    due.entry(pid).or_default().mappings.push((addresses, file));
                }
                Sighting::Executed { pid } if is_known(pid) => {
                    due.entry(pid).or_default().is_whole = true;
                }
                Sighting::Forked { parent, child } => {
                    self.strangers.remove(&child);
                    // A child can become a rank only if its parent has not initialised MPI.
                    if self.is_candidate(parent) {
                        due.entry(child).or_default().is_whole = true;
                    }
                }
                Sighting::Lost(count) => {
                    self.lost_mappings += count;
                    self.strangers.clear();
                    self.scan();
                }
                _ => {}
            }
        }
        due.into_iter().for_each(|(pid, request)| self.request_survey(pid, request));
    }

    fn add_strangers(&mut self, pids: impl IntoIterator<Item = u32>) {
        if self.strangers.len() >= MAX_STRANGERS {
            self.strangers.clear();
        }
        self.strangers.extend(pids);
    }

    fn is_candidate(&self, pid: u32) -> bool {
        match self.processes.get(&pid) {
            Some(process) => matches!(process.stage(), crate::Stage::Candidate),
            None => self.surveys.contains_key(&pid),
        }
    }

    fn request_survey(&mut self, pid: u32, mut request: Request) {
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
            let work = move || survey(pid, &request, &catalog, &owner);
            let mut work = pin!(async { surveyors.run(readers.admit(uid, work).await).await });
            let report_stall = async {
                tokio::time::sleep(SURVEY_DEADLINE).await;
                let identify = move || Subject::of(pid, &ownership);
                let identify = surveyors.inquiries.admit(uid, identify).await;
                if let Ok(Some(subject)) = spawn_blocking(identify).await {
                    drop(outbox.send(Message::Stalled(pid, subject)).await);
                }
            };
            let survey = tokio::select! {
                survey = &mut work => survey,
                () = report_stall => work.await,
            };
            drop(outbox.send(Message::Surveyed(pid, Box::new(survey))).await);
        });
    }

    pub(super) fn on_stalled(&mut self, pid: u32, subject: Subject) {
        if subject.identity.rank.is_some() && !self.processes.contains_key(&pid) {
            let reason =
                format!("its files could not be read within {} s", SURVEY_DEADLINE.as_secs());
            self.admit(pid, subject, |_| Err(Refusal::new("stalled", reason)));
        }
    }

    pub(super) fn on_surveyed(&mut self, pid: u32, survey: Survey) {
        self.add_strangers(survey.strangers);
        survey.unrelated.into_iter().for_each(|file| self.unrelated.insert(file));
        if let Some(mut request) = self.surveys.remove(&pid).flatten() {
            request.mappings.retain(|(_, file)| !self.unrelated.contains(file));
            if request.is_whole || !request.mappings.is_empty() {
                self.request_survey(pid, request);
            }
        }
        let Some((subject, verdict)) = survey.result else { return };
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
            (verdict, _) => self.admit(pid, subject, |watcher| watcher.probe(pid, verdict?)),
        }
    }

    fn probe(&self, pid: u32, found: Found) -> Result<(Rank, Option<Probing>), Refusal> {
        let probes = self
            .probes
            .as_ref()
            .ok_or_else(|| Refusal::new("attach_failed", "eBPF is not in use"))?;
        let (probing, rank) = Probing::start(pid, found, probes, self.budget)
            .map_err(|error| Refusal::new("limit", error))?;
        Ok((rank, Some(probing)))
    }

    pub(super) fn on_connected(
        &mut self,
        pid: u32,
        subject: Subject,
        segment: Result<Shared<Segment>, Refusal>,
    ) {
        let segment = if subject.opts_out { Err(Refusal::opted_out()) } else { segment };
        self.admit(pid, subject, |_| Ok((Rank::new(pid, Source::Shim(segment?)), None)));
    }

    /// Starts to follow a process, in place of whatever it was before an `exec`.
    fn admit(
        &mut self,
        pid: u32,
        subject: Subject,
        observe: impl FnOnce(&Self) -> Result<(Rank, Option<Probing>), Refusal>,
    ) {
        if self.ownership.is_over(subject.origin) {
            return;
        }
        if let Some(earlier) = self.processes.get_mut(&pid).filter(|process| process.rank.is_err())
        {
            earlier.is_superseded = true;
        }
        self.remove(pid);
        let capacity =
            self.probes.as_ref().map_or(DEFAULT_CAPACITY, |probes| probes.capacity as usize);
        let uid = subject.identity.uid;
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
            Err(Refusal::new(
                "limit",
                format!("its user already has {limit} observed processes here"),
            ))
        };
        let (mut rank, probing) = observed
            .map_or_else(|refusal| (Err(refusal), None), |(rank, probing)| (Ok(rank), probing));
        if let (Ok(rank), true) = (&mut rank, self.traces) {
            rank.tracer = Some(Tracer::start(&rank.clock, subject.identity.world_size));
        }
        let process = Process {
            serial: self.serial,
            pid,
            job: self.jobs.join(subject.origin, &subject.identity),
            identity: subject.identity,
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
