//! The handle by which a program starts the observer's thread, queries it and stops it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc as reply};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use lockstep_abi::shim::SOCKET_VARIABLE;
use lockstep_model::{JobId, JobTotals, Lending, Route};
use lockstep_sys::priority;
use tokio::sync::mpsc;

use super::alarm::Alarm;
use super::api::{ObserverConfig, ObserverError, ObserverSnapshot, RouteChoice, StageChange};
use super::event_loop::EventLoop;
use super::inputs::Inputs;
use super::message::{LoopMessage, Outbox};
use super::sources::Sources;
use crate::account::JobView;
use crate::budget::Budget;
use crate::discover::{Invitation, JOB_VARIABLE, Ownership, Scope};
use crate::inspect::RankList;
use crate::probe::BpfPrograms;
use crate::shim::{self, ShimListener};

const INBOX_MESSAGES: usize = 1024;
/// The size of the pool of workers. A dead file server can block about two dozen for each user, and
/// enough must be left to attach and remove probes.
const MAX_WORKERS: usize = 512;

/// Observes ranks on its own threads, until it is dropped.
pub struct Observer {
    route: Route,
    budget: Budget,
    fallback_reason: Option<String>,
    /// The path of the PMPI library, if launched jobs must preload it because eBPF is not in use.
    preload: Option<PathBuf>,
    socket: OsString,
    ownership: Arc<Ownership>,
    outbox: Outbox,
    thread: Option<JoinHandle<()>>,
}

impl Observer {
    /// Starts observing. `notify` runs on the observer's thread and must not block.
    ///
    /// Each rank takes a few descriptors, so this raises the process's limit on open files.
    pub fn start(
        config: ObserverConfig,
        notify: impl Fn(StageChange) + Send + 'static,
    ) -> Result<Self, ObserverError> {
        lockstep_sys::os::raise_file_limit();
        let Sources { route, programs, mmap_rings, fallback_reason } = Sources::open(&config)?;
        let preloads = route != Route::Ebpf && config.route != RouteChoice::Sample;
        let (listener, preload) = match &config.scope {
            Scope::Launched => {
                let preload = preloads.then(shim::locate).transpose().map_err(|error| {
                    let cause = fallback_reason
                        .iter()
                        .map(|cause| format!("cannot use eBPF ({cause}), and "));
                    ObserverError(format!(
                        "{}cannot use the PMPI library: {error}",
                        cause.collect::<String>()
                    ))
                })?;
                (
                    ShimListener::private()
                        .map_err(|error| ObserverError(format!("cannot make a socket: {error}")))?,
                    preload,
                )
            }
            // On the inviting observer's own node the name is taken, and it gets those ranks itself.
            Scope::Invited(invitation) => (
                ShimListener::named(&invitation.socket)
                    .or_else(|_| ShimListener::private())
                    .map_err(|error| ObserverError(format!("cannot make a socket: {error}")))?,
                None,
            ),
            Scope::Node { state_dir, .. } => (
                ShimListener::public(state_dir)
                    .map_err(|error| cannot_listen(state_dir, &error))?,
                preloads.then(shim::locate).and_then(Result::ok),
            ),
        };
        let (outbox, inbox) = mpsc::channel(INBOX_MESSAGES);
        let mut observer = Self {
            route,
            budget: config.budget,
            fallback_reason,
            preload,
            socket: listener.address().to_owned(),
            ownership: Ownership::new(config.scope.clone()),
            outbox,
            thread: None,
        };
        let failed = |error| ObserverError(format!("cannot start observing: {error}"));
        let bpf_rings =
            programs.as_ref().map_or(Ok(Vec::new()), BpfPrograms::ring_fds).map_err(failed)?;
        let inputs = Inputs { bpf_rings, mmap_rings, listener };
        let event_loop = EventLoop::new(
            config,
            programs,
            route != Route::Pmpi,
            Arc::clone(&observer.ownership),
            Box::new(notify),
            observer.outbox.clone(),
        );
        let thread = observer.spawn(inputs, |alarm| event_loop.run(inbox, alarm));
        observer.thread = Some(thread.map_err(failed)?);
        Ok(observer)
    }

    fn spawn<F: Future<Output = ()> + Send + 'static>(
        &self,
        inputs: Inputs,
        event_loop: impl FnOnce(Alarm) -> F,
    ) -> io::Result<JoinHandle<()>> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(MAX_WORKERS)
            // Tokio wakes idle workers in rotation. With a longer keep-alive, the threads started
            // for a burst would never be idle for long enough to exit.
            .thread_keep_alive(Duration::from_secs(1))
            .thread_name("observe-worker")
            .build()?;
        let event_loop = {
            let _context = runtime.enter();
            inputs.spawn(&self.ownership, &self.outbox)?;
            event_loop(Alarm::new()?)
        };
        thread::Builder::new().name("observe".into()).spawn(move || {
            // The workers inherit this priority.
            priority::raise();
            runtime.block_on(event_loop);
            // Do not wait for a worker that is stuck on a dead file server.
            runtime.shutdown_timeout(Duration::from_millis(500));
        })
    }

    /// How a job with nothing preloaded is seen, or [`Route::Pmpi`] if it is not.
    pub fn route(&self) -> Route {
        self.route
    }

    /// The share of a rank's time that observing may take.
    pub fn budget(&self) -> Budget {
        self.budget
    }

    /// Why eBPF could not be used, if [`RouteChoice::Auto`] fell back to another route.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    /// Call before launching a job. Returns the variables to add to its environment. `preloaded` is
    /// the `LD_PRELOAD` that the job would otherwise have.
    pub fn prepare(&self, job: JobId, preloaded: Option<OsString>) -> Vec<(OsString, OsString)> {
        let mut variables = vec![
            (JOB_VARIABLE.into(), self.ownership.mark(job).into()),
            (SOCKET_VARIABLE.into(), self.socket.clone()),
        ];
        if let Some(library) = &self.preload {
            // Our library goes first: it passes each call on to the next tool, and other tools do
            // not.
            let mut preload = OsString::from(library);
            preload.extend(preloaded.into_iter().flat_map(|others| [":".into(), others]));
            variables.push(("LD_PRELOAD".into(), preload));
        }
        variables
    }

    /// The address of the PMPI library's socket, and the library's path if jobs must preload it to
    /// be seen.
    pub fn shim(&self) -> (&OsStr, Option<&Path>) {
        (&self.socket, self.preload.as_deref())
    }

    /// What an observer on another node needs to see the ranks of this one's jobs.
    pub fn invitation(&self) -> Invitation {
        let socket = self.socket.to_string_lossy().into_owned();
        Invitation { token: self.ownership.token.clone(), socket }
    }

    /// Call after launching a job, with its first process.
    pub fn follow(&self, job: JobId, pid: u32) {
        self.ownership.follow(job, pid);
    }

    /// The current figures, and the jobs that have ended since the last snapshot. Blocks for a few
    /// milliseconds at most.
    pub fn snapshot(&self) -> ObserverSnapshot {
        self.ask(LoopMessage::Snapshot)
    }

    /// The running jobs. Unlike a snapshot, this does not consume the list of ended jobs.
    pub fn live(&self) -> Vec<JobView> {
        self.ask(LoopMessage::Live)
    }

    /// The processes of the running job `id`, to be inspected on another thread.
    pub fn rank_list(&self, id: &str) -> Option<RankList> {
        self.ask(|reply| LoopMessage::RankList(id.to_owned(), reply))
    }

    /// The last 256 jobs that ended, oldest first.
    pub fn recently_ended(&self) -> Vec<JobView> {
        self.ask(LoopMessage::RecentlyEnded)
    }

    /// Reports the stages of the external job `id` from now on, under the name `job`, starting with
    /// each process's current stage. `None` stops that.
    pub fn track(&self, id: &str, job: Option<JobId>) {
        self.send(LoopMessage::Track(id.to_owned(), job));
    }

    /// Adds to what the running job `id` has lent or borrowed.
    pub fn bill(&self, id: &str, more: Lending) {
        self.send(LoopMessage::Bill(id.to_owned(), more));
    }

    /// Call after opening or closing [`RankMonitor`](crate::RankMonitor)s, so that their ranks' budgets
    /// change at once.
    pub fn follow_monitors(&self) {
        self.send(LoopMessage::ParkingChanged);
    }

    /// Stops observing a launched job and returns its final figures, or those of a tracked job
    /// that has ended.
    pub fn finish(&self, job: JobId) -> JobTotals {
        self.ask(|reply| LoopMessage::Finish(job, reply))
    }

    fn ask<T: Default>(&self, question: impl FnOnce(reply::SyncSender<T>) -> LoopMessage) -> T {
        let (reply, answer) = reply::sync_channel(1);
        self.send(question(reply));
        answer.recv().unwrap_or_default()
    }

    /// Polls while the channel is full, because tokio's `blocking_send` panics on a thread that has
    /// a runtime.
    fn send(&self, mut message: LoopMessage) {
        while let Err(mpsc::error::TrySendError::Full(returned)) = self.outbox.try_send(message) {
            message = returned;
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        self.send(LoopMessage::Stop);
        drop(self.thread.take().map(JoinHandle::join));
    }
}

fn cannot_listen(directory: &Path, error: &io::Error) -> ObserverError {
    let fix = match error.kind() {
        io::ErrorKind::AddrInUse => "Another agent uses it; give this one its own --state-dir",
        _ => "Run as root, or give a --state-dir that you can write",
    };
    ObserverError(format!("cannot listen in {}: {error}. {fix}", directory.display()))
}
