//! Decides from mmap events which processes to scan for MPI, and runs the scans on workers.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use lockstep_abi::FunctionSet;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::api::RankStage;
use super::message::LoopMessage;
use super::process::Processes;
use super::quota::UserQuota;
use super::workers::{MAX_URGENT_TIME, WorkerPool, urgently};
use crate::binary::FileCache;
use crate::discover::{
    MmapEvent, OwnedProcess, Ownership, ProcessScan, ScanRequest, UnrelatedFiles, scan_process,
};

/// How many scans run at once, not counting those that have turned out to be slow.
const MAX_SCANS: usize = 8;
/// The most workers, for one user, that identify processes whose scans have stalled.
const MAX_IDENTIFIERS: usize = 4;
/// A rank whose scan takes longer than this is reported as `stalled`. The scan goes on.
pub(super) const SCAN_TIMEOUT: Duration = Duration::from_secs(10);
/// The most new mappings that are queued for one process. Beyond that, all its mappings are scanned.
const MAX_QUEUED_MAPPINGS: usize = 256;
const MAX_FOREIGN: usize = 1 << 16;

pub(super) struct Scans {
    /// Processes that are being scanned, each with its next request if one has come meanwhile.
    running: HashMap<u32, Option<ScanRequest>>,
    /// Processes outside the observed process tree. Their events cause no scans, so that a busy
    /// machine costs little.
    foreign: HashSet<u32>,
    unrelated: UnrelatedFiles,
    scanner: Arc<Scanner>,
    /// How many mmap events the kernel has dropped because a ring was full.
    pub lost_events: u64,
}

impl Scans {
    pub fn new(files: Arc<FileCache>, ownership: Arc<Ownership>, workers: WorkerPool) -> Self {
        let scanner = Scanner {
            files,
            ownership,
            workers,
            turns: Semaphore::new(MAX_SCANS),
            identifiers: UserQuota::new(MAX_IDENTIFIERS),
        };
        Self {
            running: HashMap::new(),
            foreign: HashSet::new(),
            unrelated: UnrelatedFiles::default(),
            scanner: Arc::new(scanner),
            lost_events: 0,
        }
    }

    /// Scans every process on the machine: at start-up, and after events were lost.
    pub fn scan_all(&mut self, known: &Processes) {
        for process in procfs::process::all_processes().into_iter().flatten().flatten() {
            let request = ScanRequest { is_whole: true, ..ScanRequest::default() };
            self.request(process.pid.cast_unsigned(), request, known);
        }
    }

    /// Scans a rank again, to plan probes for the functions that samples have `found`.
    pub fn scan_for(&mut self, pid: u32, found: FunctionSet, known: &Processes) {
        self.request(pid, ScanRequest { is_whole: true, found, ..ScanRequest::default() }, known);
    }

    pub fn on_events(&mut self, events: Vec<MmapEvent>, known: &Processes) {
        let mut due: HashMap<u32, ScanRequest> = HashMap::new();
        for event in events {
            match event {
                MmapEvent::Mapped { pid, addresses, file } => {
                    if !self.foreign.contains(&pid) && !self.unrelated.contains(&file) {
                        due.entry(pid).or_default().mappings.push((addresses, file));
                    }
                }
                MmapEvent::Executed { pid } => {
                    if known.contains_key(&pid) || self.running.contains_key(&pid) {
                        due.entry(pid).or_default().is_whole = true;
                    }
                }
                MmapEvent::Forked { parent, child } if self.foreign.contains(&parent) => {
                    self.add_foreign([child]);
                }
                MmapEvent::Forked { parent, child } => {
                    self.foreign.remove(&child);
                    // A child can become a rank only if its parent has not initialised MPI.
                    if self.is_candidate(parent, known) {
                        due.entry(child).or_default().is_whole = true;
                    }
                }
                MmapEvent::Exited { pid } => {
                    self.foreign.remove(&pid);
                }
                MmapEvent::Lost(count) => {
                    self.lost_events += count;
                    self.foreign.clear();
                    self.scan_all(known);
                }
            }
        }
        for (pid, request) in due {
            self.request(pid, request, known);
        }
    }

    /// Remembers what a scan has ruled out, and starts the process's next scan if one is queued.
    pub fn on_scanned(&mut self, pid: u32, scan: &ProcessScan, known: &Processes) {
        self.add_foreign(scan.foreign.iter().copied());
        for &file in &scan.unrelated {
            self.unrelated.insert(file);
        }
        if let Some(mut request) = self.running.remove(&pid).flatten() {
            request.mappings.retain(|(_, file)| !self.unrelated.contains(file));
            if request.is_whole || !request.mappings.is_empty() {
                self.request(pid, request, known);
            }
        }
    }

    fn add_foreign(&mut self, pids: impl IntoIterator<Item = u32>) {
        if self.foreign.len() >= MAX_FOREIGN {
            self.foreign.clear();
        }
        self.foreign.extend(pids);
    }

    fn is_candidate(&self, pid: u32, known: &Processes) -> bool {
        match known.get(&pid) {
            Some(process) => matches!(process.stage(), RankStage::Candidate),
            None => self.running.contains_key(&pid),
        }
    }

    fn request(&mut self, pid: u32, mut request: ScanRequest, known: &Processes) {
        match self.running.entry(pid) {
            Entry::Occupied(mut running) => {
                let next = running.get_mut().get_or_insert_default();
                next.mappings.append(&mut request.mappings);
                next.is_whole |= request.is_whole || next.mappings.len() > MAX_QUEUED_MAPPINGS;
                next.found = next.found | request.found;
                next.mappings.truncate(MAX_QUEUED_MAPPINGS);
            }
            Entry::Vacant(idle) => {
                idle.insert(None);
                request.is_ours = known.contains_key(&pid);
                let uid = std::fs::metadata(format!("/proc/{pid}")).map_or(0, |it| it.uid());
                tokio::spawn(Arc::clone(&self.scanner).run(pid, uid, request));
            }
        }
    }
}

/// What the tasks of all scans share.
struct Scanner {
    files: Arc<FileCache>,
    ownership: Arc<Ownership>,
    workers: WorkerPool,
    turns: Semaphore,
    identifiers: UserQuota,
}

impl Scanner {
    async fn run(self: Arc<Self>, pid: u32, uid: u32, request: ScanRequest) {
        let mut scan = pin!(self.scan(pid, uid, request));
        let scan = tokio::select! {
            scan = &mut scan => scan,
            () = self.report_stall(pid, uid) => scan.await,
        };
        self.workers.send(LoopMessage::Scanned(pid, Box::new(scan))).await;
    }

    /// A slow scan gives up its turn, or a dead file server would hold up other users' ranks.
    async fn scan(self: &Arc<Self>, pid: u32, uid: u32, request: ScanRequest) -> ProcessScan {
        let scanner = Arc::clone(self);
        let work = move || scan_process(pid, &request, &scanner.files, &scanner.ownership);
        let work = self.workers.readers.admit(uid, work).await;
        let turn = self.turns.acquire().await;
        let mut work = pin!(urgently(work));
        let quick = timeout(MAX_URGENT_TIME, &mut work).await;
        drop(turn);
        match quick {
            Ok(scan) => scan.unwrap_or_default(),
            Err(_) => work.await.unwrap_or_default(),
        }
    }

    async fn report_stall(&self, pid: u32, uid: u32) {
        tokio::time::sleep(SCAN_TIMEOUT).await;
        let ownership = Arc::clone(&self.ownership);
        let identify = self.identifiers.admit(uid, move || OwnedProcess::of(pid, &ownership)).await;
        if let Ok(Some(process)) = spawn_blocking(identify).await {
            self.workers.send(LoopMessage::ScanStalled(pid, process)).await;
        }
    }
}
