//! A keeper's main loop: prepare the job, run its command, end every process, and wait until the
//! agent has no more need of the result.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use lockstep_model::{Exit, Peer};
use lockstep_sys::process::{Pidfd, close_from, family, reap};
use lockstep_wire::Key;
use lockstep_wire::frames::{DAEMON_LIMIT, Reader};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{geteuid, getpgrp};
use procfs::WithCurrentSystemInfo;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, UnixListener};
use tokio::process::ChildStderr;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};

use super::connection::{self, KeeperConnection};
use super::event::KeeperEvent;
use super::job_spec::JobSpec;
use super::messages::{ENTER_ARGUMENT, KeeperOrder, KeeperResult, KeeperStatus, Ticket};
use super::{files, rsh_server};

/// How often dying processes are killed again, in case they forked.
const KILL_INTERVAL: Duration = Duration::from_millis(20);
/// How often memory is checked where no cgroup limits it.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the job's processes have to exit after the keeper itself gets SIGTERM.
const SIGTERM_GRACE: Duration = Duration::from_secs(10);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const MAX_ERROR_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum KeeperStage {
    Running,
    /// The job has been asked to end.
    Stopping,
    Killing,
    Over,
}

struct Keeper {
    spec: JobSpec,
    /// The spec as JSON in a memfd, which each `enter` process reads through `/proc`.
    spec_file: File,
    events: mpsc::Sender<KeeperEvent>,
    status: watch::Sender<KeeperStatus>,
    stage: KeeperStage,
    peers: Vec<Peer>,
    began: Instant,
    command: Option<u32>,
    is_entering: bool,
    exit: Option<(Exit, Duration)>,
    trouble: Option<String>,
    sessions: HashMap<u32, oneshot::Sender<Exit>>,
    terminated_at: Option<Instant>,
    is_dismissed: bool,
}

/// A keeper's `main`. Standard input is its listening socket, to which the agent has connected.
/// Call this before opening any file.
pub fn keep() -> io::Result<()> {
    // SAFETY: nothing has been opened yet. Inherited descriptors would otherwise pass to the job.
    unsafe { close_from(3) };
    // Block signals: the job shares our process group, and may signal all of it.
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGCHLD);
    blocked.remove(Signal::SIGTERM);
    blocked.thread_set_mask()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let _ = nix::sys::prctl::set_name(c"job-keeper");
    let _reservation = lockstep_observe::reserve_descendants();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run())
}

async fn run() -> io::Result<()> {
    let listener = UnixListener::from_std(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let (mut child_exits, mut terminations) =
        (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    let agent = listener.accept().await?.0;
    if agent.peer_cred()?.uid() != geteuid().as_raw() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let (reader, writer) = agent.into_split();
    let mut reader = Reader::new(reader, DAEMON_LIMIT);
    let (events, mut inbox) = mpsc::channel(64);
    let mut keeper = Keeper::new(reader.next().await?, events)?;
    if let Err(error) = keeper.prepare().await {
        keeper.trouble = Some(error.to_string());
        keeper.stage = KeeperStage::Killing;
    }
    tokio::spawn(keeper.connection().serve_agent(reader, writer));

    while keeper.advance() {
        let pause = keeper.time_to_next_check();
        tokio::select! {
            Some(event) = inbox.recv() => keeper.handle(event),
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    tokio::spawn(keeper.connection().answer(stream));
                }
                Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
            },
            _ = child_exits.recv() => {}
            _ = terminations.recv() => {
                keeper.terminated_at.get_or_insert_with(Instant::now);
                keeper.handle(KeeperEvent::Order(KeeperOrder::Signal(Signal::SIGTERM as i32)));
            }
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => keeper.check_limits(),
        }
    }
    fs::remove_dir_all(&keeper.spec.directory)
}

impl Keeper {
    fn new(spec: JobSpec, events: mpsc::Sender<KeeperEvent>) -> io::Result<Self> {
        let mut spec_file = File::from(memfd_create("job-spec", MFdFlags::MFD_CLOEXEC)?);
        io::Write::write_all(&mut spec_file, &serde_json::to_vec(&spec)?)?;
        Ok(Self {
            spec,
            spec_file,
            events,
            status: watch::Sender::default(),
            stage: KeeperStage::Running,
            peers: Vec::new(),
            began: Instant::now(),
            command: None,
            is_entering: false,
            exit: None,
            trouble: None,
            sessions: HashMap::new(),
            terminated_at: None,
            is_dismissed: false,
        })
    }

    fn connection(&self) -> KeeperConnection {
        let (job, uid) = (self.spec.request.job, self.spec.request.user.uid);
        KeeperConnection { job, uid, events: self.events.clone(), status: self.status.subscribe() }
    }

    async fn prepare(&mut self) -> io::Result<()> {
        let JobSpec { request, cgroups, .. } = &self.spec;
        files::make(&self.spec)?;
        cgroups.create(&request.cpus(), request.memory_bytes)?;

        let listener = TcpListener::bind((request.address, 0)).await.map_err(|error| {
            io::Error::other(format!("cannot listen on {}: {error}", request.address))
        })?;
        let address = listener.local_addr()?;
        tokio::spawn(rsh_server::serve(listener, Key::parse(&request.key)?, self.events.clone()));
        self.peers.extend(
            request.allocation.shares.first().map(|own| Peer { node: own.node.clone(), address }),
        );
        self.status.send_modify(|status| status.address = Some(address));
        Ok(())
    }

    fn handle(&mut self, event: KeeperEvent) {
        match event {
            KeeperEvent::Order(KeeperOrder::Begin(peers)) => self.begin(peers),
            KeeperEvent::Order(KeeperOrder::Signal(number))
                if self.stage <= KeeperStage::Stopping =>
            {
                self.stage = KeeperStage::Stopping;
                // Signal only the command's process group, as a terminal would. Ranks are in other
                // groups, and their launcher passes the signal on.
                signal_descendants(Signal::try_from(number).ok(), |group| {
                    group == getpgrp().as_raw()
                });
            }
            KeeperEvent::Order(KeeperOrder::Signal(_)) => {}
            KeeperEvent::Order(KeeperOrder::Kill) => {
                self.stage = self.stage.max(KeeperStage::Killing)
            }
            KeeperEvent::Order(KeeperOrder::Dismiss) => self.is_dismissed = true,
            KeeperEvent::Entered(error) => {
                self.is_entering = false;
                self.trouble = self.trouble.take().or(Some(error).filter(|it| !it.is_empty()));
                self.status.send_modify(|status| status.begun = true);
            }
            // A reply is lost only if its caller has disconnected.
            KeeperEvent::Ticket(pid, node, reply) => {
                let _ = reply.send(self.ticket(pid, &node));
            }
            KeeperEvent::Session(line, reply) => {
                let _ = reply.send(self.start_session(line));
            }
        }
    }

    fn begin(&mut self, peers: Vec<Peer>) {
        if self.stage != KeeperStage::Running
            || self.command.is_some()
            || self.spec.request.logs.is_none()
        {
            return;
        }
        (self.peers, self.began) = (peers, Instant::now());
        let started = self.enter_command().stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let errors = started.and_then(|mut child| {
            self.command = Some(child.id());
            ChildStderr::from_std(child.stderr.take().ok_or(ErrorKind::BrokenPipe)?)
        });
        match errors {
            Ok(errors) => {
                self.is_entering = true;
                let events = self.events.clone();
                tokio::spawn(async move {
                    let mut text = Vec::new();
                    let _ = errors.take(MAX_ERROR_BYTES).read_to_end(&mut text).await;
                    let _ = events
                        .send(KeeperEvent::Entered(String::from_utf8_lossy(&text).trim().into()))
                        .await;
                });
            }
            Err(error) => {
                self.trouble = Some(format!("cannot start a process: {error}"));
                (self.exit, self.stage) =
                    (Some((Exit::Code(126), Duration::ZERO)), KeeperStage::Killing);
            }
        }
    }

    fn enter_command(&self) -> Command {
        let mut command = Command::new("/proc/self/exe");
        let spec = format!("/proc/{}/fd/{}", std::process::id(), self.spec_file.as_raw_fd());
        command.arg0("node-agent").args([ENTER_ARGUMENT, &spec]).stderr(Stdio::piped());
        command
    }

    fn ticket(&self, pid: i32, node: &str) -> Result<Ticket, String> {
        let request = &self.spec.request;
        if !family(std::process::id()).iter().any(|member| member.pid == pid) {
            return connection::refuse(request.job);
        }
        let peer = self.peers.iter().find(|peer| peer.node == node);
        let peer = peer.ok_or_else(|| match request.logs {
            Some(_) => format!("{node:?} is not a node of job {}", request.job),
            None => format!("only the first node of job {} can reach another", request.job),
        })?;
        Ok(Ticket { address: peer.address, key: request.key.clone() })
    }

    fn start_session(&mut self, line: OsString) -> io::Result<(Child, oneshot::Receiver<Exit>)> {
        if self.stage != KeeperStage::Running {
            return Err(io::Error::other("the job is ending"));
        }
        let child =
            self.enter_command().arg(line).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (tell, exit) = oneshot::channel();
        self.sessions.insert(child.id(), tell);
        Ok((child, exit))
    }

    /// Reaps children, and moves to the next stage if it is due. `false` when the keeper should exit.
    fn advance(&mut self) -> bool {
        let is_empty = reap(|pid, exit| {
            if self.command == Some(pid) && self.exit.is_none() {
                self.exit = Some((exit, self.began.elapsed()));
            } else if let Some(session) = self.sessions.remove(&pid) {
                let _ = session.send(exit);
            }
        });
        // While stopping, wait for all processes and not just the command: a shell dies of a signal
        // at once, while the launcher under it is still ending its ranks.
        match self.stage {
            KeeperStage::Running if self.exit.is_some() => self.stage = KeeperStage::Killing,
            KeeperStage::Stopping if is_empty => self.stage = KeeperStage::Killing,
            _ => {}
        }
        if self.stage == KeeperStage::Killing && !is_empty {
            signal_descendants(Some(Signal::SIGKILL), |_| true);
            self.spec.cgroups.kill();
        } else if self.stage == KeeperStage::Killing && !self.is_entering {
            self.finish();
        }
        let is_alone = self.terminated_at.is_some() && self.status.receiver_count() == 0;
        !(self.stage == KeeperStage::Over && (self.is_dismissed || is_alone))
    }

    fn finish(&mut self) {
        if self.spec.cgroups.ran_out_of_memory() {
            self.note_out_of_memory();
        }
        // If either removal fails, the agent tries again after the keeper has exited.
        files::remove_scratch(&self.spec.scratch);
        self.spec.cgroups.remove();
        let never_ran = (Exit::Signal(Signal::SIGKILL as u8), self.began.elapsed());
        let (exit, wall) = self.exit.unwrap_or(never_ran);
        let end = KeeperResult { exit, wall, trouble: self.trouble.take() };
        self.status.send_modify(|status| status.end = Some(end));
        self.stage = KeeperStage::Over;
    }

    fn time_to_next_check(&self) -> Option<Duration> {
        let needs_checks = self.terminated_at.is_some() || self.memory_to_check().is_some();
        if self.stage == KeeperStage::Killing {
            Some(KILL_INTERVAL)
        } else {
            needs_checks.then_some(CHECK_INTERVAL)
        }
    }

    fn memory_to_check(&self) -> Option<u64> {
        let is_ours = self.stage < KeeperStage::Killing && !self.spec.cgroups.limits_memory();
        self.spec.request.memory_bytes.filter(|_| is_ours)
    }

    fn check_limits(&mut self) {
        if self.memory_to_check().is_some_and(uses_more_than) {
            self.note_out_of_memory();
            self.stage = KeeperStage::Killing;
        }
        if self.terminated_at.is_some_and(|then| then.elapsed() > SIGTERM_GRACE) {
            self.stage = self.stage.max(KeeperStage::Killing);
        }
    }

    fn note_out_of_memory(&mut self) {
        let mebibytes = self.spec.request.memory_bytes.unwrap_or_default() >> 20;
        self.trouble = Some(format!("out of memory: it passed its limit of {mebibytes} MiB"));
    }
}

fn signal_descendants(signal: Option<Signal>, in_group: impl Fn(i32) -> bool) {
    for member in family(std::process::id()).iter().skip(1).filter(|it| in_group(it.pgrp)) {
        // The process may have just exited.
        let _ = Pidfd::of(member).and_then(|process| process.signal(signal));
    }
}

/// Whether the job's proportional set size (PSS) is above `bytes`. RSS counts a shared page many
/// times but is far cheaper to read, so it is checked first.
fn uses_more_than(bytes: u64) -> bool {
    let all = family(std::process::id());
    let job = all.get(1..).unwrap_or_default();
    let proportional = |pid| {
        let rollup = procfs::process::Process::new(pid).and_then(|it| it.smaps_rollup()).ok()?;
        rollup.memory_map_rollup.iter().next()?.extension.map.get("Pss").copied()
    };
    job.iter().map(|it| it.rss_bytes().get()).sum::<u64>() > bytes
        && job.iter().filter_map(|it| proportional(it.pid)).sum::<u64>() > bytes
}
