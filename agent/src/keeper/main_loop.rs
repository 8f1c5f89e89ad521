//! A keeper's life: get ready, run the command, end every process, and wait to be dismissed.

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

use super::connection::{self, Line};
use super::event::Event;
use super::job_spec::Duty;
use super::messages::{ENTER_ARGUMENT, End, Order, Status, Ticket};
use super::{files, rsh_server};

/// How often dying processes are killed again, in case they forked.
const KILL_EVERY: Duration = Duration::from_millis(20);
/// How often memory is checked where no cgroup limits it.
const PATROL: Duration = Duration::from_secs(1);
/// How long processes have to end when it is the keeper that is told to terminate.
const OWN_GRACE: Duration = Duration::from_secs(10);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_COMPLAINT: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Keeping,
    /// The job has been asked to end.
    Stopping,
    Killing,
    Over,
}

struct Keeper {
    duty: Duty,
    /// The duty again, for each process that enters the job to read.
    copy: File,
    events: mpsc::Sender<Event>,
    status: watch::Sender<Status>,
    stage: Stage,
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

/// A keeper's `main`. Its standard input is its socket, on which its agent has connected already.
/// Call it before opening any file.
pub fn keep() -> io::Result<()> {
    // SAFETY: nothing has been opened yet. What we inherited would pass to the job.
    unsafe { close_from(3) };
    // A job that signals its process group reaches us too, unless we are root.
    let mut blocked = SigSet::all();
    [Signal::SIGCHLD, Signal::SIGTERM].into_iter().for_each(|it| blocked.remove(it));
    blocked.thread_set_mask()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let _ = nix::sys::prctl::set_name(c"job-keeper");
    let _reservation = lockstep_observe::reserve_descendants();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run())
}

async fn run() -> io::Result<()> {
    let listener = UnixListener::from_std(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    let (mut deaths, mut terminations) =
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
        keeper.stage = Stage::Killing;
    }
    tokio::spawn(keeper.line().obey(reader, writer));

    while keeper.advance() {
        let pause = keeper.pause();
        tokio::select! {
            Some(event) = inbox.recv() => keeper.handle(event),
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(tokio::spawn(keeper.line().answer(stream))),
                Err(_) => tokio::time::sleep(ACCEPT_BACKOFF).await,
            },
            _ = deaths.recv() => {}
            _ = terminations.recv() => {
                keeper.terminated_at.get_or_insert_with(Instant::now);
                keeper.handle(Event::Order(Order::Signal(Signal::SIGTERM as i32)));
            }
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => keeper.patrol(),
        }
    }
    fs::remove_dir_all(&keeper.duty.directory)
}

impl Keeper {
    fn new(duty: Duty, events: mpsc::Sender<Event>) -> io::Result<Self> {
        let mut copy = File::from(memfd_create("duty", MFdFlags::MFD_CLOEXEC)?);
        io::Write::write_all(&mut copy, &serde_json::to_vec(&duty)?)?;
        Ok(Self {
            duty,
            copy,
            events,
            status: watch::Sender::default(),
            stage: Stage::Keeping,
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

    fn line(&self) -> Line {
        let (job, uid) = (self.duty.grant.job, self.duty.grant.user.uid);
        Line { job, uid, events: self.events.clone(), status: self.status.subscribe() }
    }

    async fn prepare(&mut self) -> io::Result<()> {
        let Duty { grant, cgroups, .. } = &self.duty;
        files::make(&self.duty)?;
        cgroups.create(&grant.cpus(), grant.memory_bytes)?;

        let listener = TcpListener::bind((grant.address, 0)).await.map_err(|error| {
            io::Error::other(format!("cannot listen on {}: {error}", grant.address))
        })?;
        let address = listener.local_addr()?;
        tokio::spawn(rsh_server::serve(listener, Key::parse(&grant.key)?, self.events.clone()));
        self.peers.extend(
            grant.allocation.shares.first().map(|own| Peer { node: own.node.clone(), address }),
        );
        self.status.send_modify(|status| status.address = Some(address));
        Ok(())
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Order(Order::Begin(peers)) => self.begin(peers),
            Event::Order(Order::Signal(number)) if self.stage <= Stage::Stopping => {
                self.stage = Stage::Stopping;
                // As a terminal would. Launchers pass it on to ranks, which are in other groups.
                signal_descendants(Signal::try_from(number).ok(), |group| {
                    group == getpgrp().as_raw()
                });
            }
            Event::Order(Order::Signal(_)) => {}
            Event::Order(Order::Kill) => self.stage = self.stage.max(Stage::Killing),
            Event::Order(Order::Dismiss) => self.is_dismissed = true,
            Event::Entered(complaint) => {
                self.is_entering = false;
                self.trouble = self.trouble.take().or(Some(complaint).filter(|it| !it.is_empty()));
                self.status.send_modify(|status| status.begun = true);
            }
            Event::Ticket(pid, node, reply) => _ = reply.send(self.ticket(pid, &node)),
            Event::Session(line, reply) => _ = reply.send(self.start_session(line)),
        }
    }

    fn begin(&mut self, peers: Vec<Peer>) {
        if self.stage != Stage::Keeping || self.command.is_some() || self.duty.grant.logs.is_none()
        {
            return;
        }
        (self.peers, self.began) = (peers, Instant::now());
        let started = self.entrance().stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let complaints = started.and_then(|mut child| {
            self.command = Some(child.id());
            ChildStderr::from_std(child.stderr.take().ok_or(ErrorKind::BrokenPipe)?)
        });
        match complaints {
            Ok(complaints) => {
                self.is_entering = true;
                let events = self.events.clone();
                tokio::spawn(async move {
                    let mut text = Vec::new();
                    let _ = complaints.take(LONGEST_COMPLAINT).read_to_end(&mut text).await;
                    let _ = events
                        .send(Event::Entered(String::from_utf8_lossy(&text).trim().into()))
                        .await;
                });
            }
            Err(error) => {
                self.trouble = Some(format!("cannot start a process: {error}"));
                (self.exit, self.stage) = (Some((Exit::Code(126), Duration::ZERO)), Stage::Killing);
            }
        }
    }

    fn entrance(&self) -> Command {
        let mut command = Command::new("/proc/self/exe");
        let duty = format!("/proc/{}/fd/{}", std::process::id(), self.copy.as_raw_fd());
        command.arg0("node-agent").args([ENTER_ARGUMENT, &duty]).stderr(Stdio::piped());
        command
    }

    fn ticket(&self, pid: i32, node: &str) -> Result<Ticket, String> {
        let grant = &self.duty.grant;
        if !family(std::process::id()).iter().any(|member| member.pid == pid) {
            return connection::refuse(grant.job);
        }
        let peer = self.peers.iter().find(|peer| peer.node == node);
        let peer = peer.ok_or_else(|| match grant.logs {
            Some(_) => format!("{node:?} is not a node of job {}", grant.job),
            None => format!("only the first node of job {} can reach another", grant.job),
        })?;
        Ok(Ticket { address: peer.address, key: grant.key.clone() })
    }

    fn start_session(&mut self, line: OsString) -> io::Result<(Child, oneshot::Receiver<Exit>)> {
        if self.stage != Stage::Keeping {
            return Err(io::Error::other("the job is ending"));
        }
        let child =
            self.entrance().arg(line).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (tell, exit) = oneshot::channel();
        self.sessions.insert(child.id(), tell);
        Ok((child, exit))
    }

    /// Does what follows from the latest news. `false` when it is time to go.
    fn advance(&mut self) -> bool {
        let is_empty = reap(|pid, exit| {
            if self.command == Some(pid) && self.exit.is_none() {
                self.exit = Some((exit, self.began.elapsed()));
            } else if let Some(session) = self.sessions.remove(&pid) {
                let _ = session.send(exit);
            }
        });
        // A shell dies of a signal at once, while the launcher under it still ends its ranks.
        match self.stage {
            Stage::Keeping if self.exit.is_some() => self.stage = Stage::Killing,
            Stage::Stopping if is_empty => self.stage = Stage::Killing,
            _ => {}
        }
        if self.stage == Stage::Killing && !is_empty {
            signal_descendants(Some(Signal::SIGKILL), |_| true);
            self.duty.cgroups.kill();
        } else if self.stage == Stage::Killing && !self.is_entering {
            self.conclude();
        }
        let is_alone = self.terminated_at.is_some() && self.status.receiver_count() == 0;
        !(self.stage == Stage::Over && (self.is_dismissed || is_alone))
    }

    fn conclude(&mut self) {
        if self.duty.cgroups.ran_out_of_memory() {
            self.note_lack_of_memory();
        }
        // The agent clears away whatever resists.
        files::remove_scratch(&self.duty.scratch);
        self.duty.cgroups.remove();
        let never_ran = (Exit::Signal(Signal::SIGKILL as u8), self.began.elapsed());
        let (exit, wall) = self.exit.unwrap_or(never_ran);
        let end = End { exit, wall, trouble: self.trouble.take() };
        self.status.send_modify(|status| status.end = Some(end));
        self.stage = Stage::Over;
    }

    fn pause(&self) -> Option<Duration> {
        let patrols = self.terminated_at.is_some() || self.memory_to_check().is_some();
        if self.stage == Stage::Killing { Some(KILL_EVERY) } else { patrols.then_some(PATROL) }
    }

    fn memory_to_check(&self) -> Option<u64> {
        let is_ours = self.stage < Stage::Killing && !self.duty.cgroups.limits_memory();
        self.duty.grant.memory_bytes.filter(|_| is_ours)
    }

    fn patrol(&mut self) {
        if self.memory_to_check().is_some_and(uses_more_than) {
            self.note_lack_of_memory();
            self.stage = Stage::Killing;
        }
        if self.terminated_at.is_some_and(|then| then.elapsed() > OWN_GRACE) {
            self.stage = self.stage.max(Stage::Killing);
        }
    }

    fn note_lack_of_memory(&mut self) {
        let mebibytes = self.duty.grant.memory_bytes.unwrap_or_default() >> 20;
        self.trouble = Some(format!("out of memory: it passed its limit of {mebibytes} MiB"));
    }
}

fn signal_descendants(signal: Option<Signal>, in_group: impl Fn(i32) -> bool) {
    for member in family(std::process::id()).iter().skip(1).filter(|it| in_group(it.pgrp)) {
        // It may have just ended.
        let _ = Pidfd::of(member).and_then(|process| process.signal(signal));
    }
}

/// Resident sizes count a shared page many times, but are cheap and so rule most jobs out first.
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
