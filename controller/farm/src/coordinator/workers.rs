//! Starts a worker on each node, and talks to the workers through their standard input and output.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lockstep_sched::farm::PoolCore;
use lockstep_text::shell::quote;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::input::nodefile::FarmNode;
use crate::options::Warn;
use crate::process::helper::HELPER_ARGUMENT;
use crate::process::signals;
use crate::protocol::{OfferedCore, WorkerEvent, WorkerRequest, WorkerSetup, send};

/// How long a worker may be silent, at start-up or later, before its node is given up.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a worker may take to exit once it has no tasks.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

/// The connection to one node's worker.
pub struct WorkerLink {
    pub name: String,
    pub cores: Vec<OfferedCore>,
    process: Child,
    unread: Vec<u8>,
    silence: Duration,
}

/// The workers, by node. Dropping this closes their input, which makes them end their tasks and
/// exit.
pub struct Workers(pub Vec<WorkerLink>);

impl Workers {
    /// Starts a worker on each node. A node whose worker fails gets no cores. Fails if all do.
    pub fn start(nodes: &[FarmNode], setup: &WorkerSetup, warn: Warn) -> Result<Self> {
        let mut workers = Self(Vec::new());
        for node in nodes {
            let (name, process) = (node.name.clone(), spawn(node, &setup.rsh)?);
            workers.0.push(WorkerLink {
                name,
                cores: Vec::new(),
                process,
                unread: Vec::new(),
                silence: Duration::ZERO,
            });
        }
        for (link, node) in workers.0.iter_mut().zip(nodes) {
            link.send(&WorkerSetup { slots: node.slots, cpus: node.cpus.clone(), ..setup.clone() });
        }
        let mut silent = vec![true; nodes.len()];
        let deadline = Instant::now() + SILENCE_TIMEOUT;
        while silent.contains(&true) && Instant::now() < deadline && signals::received().is_none() {
            for (index, event) in workers.wait(Duration::from_millis(250))? {
                let link = &mut workers.0[index];
                let (name, was_silent) = (&link.name, std::mem::take(&mut silent[index]));
                match event {
                    Some(WorkerEvent::Ready { cores, cpus }) => {
                        let asked = cores.len();
                        if asked > cpus {
                            warn(&format!(
                                "{name} has {cpus} CPUs for {asked} cores: tasks will share them"
                            ));
                        }
                        link.cores = cores;
                    }
                    Some(WorkerEvent::Leaving { reason }) => {
                        link.cores.clear();
                        warn(&format!("cannot use {name}: {reason}"))
                    }
                    Some(_) => {}
                    None if was_silent => {
                        warn(&format!("cannot use {name}: its worker did not start"))
                    }
                    None => link.cores.clear(),
                }
            }
        }
        if signals::received().is_some() {
            return Ok(workers);
        }
        for (link, _) in workers.0.iter().zip(silent).filter(|(_, is_silent)| *is_silent) {
            warn(&format!("cannot use {}: its worker does not answer", link.name));
        }
        if workers.0.iter().all(|link| link.cores.is_empty()) {
            bail!("no node can run tasks");
        }
        Ok(workers)
    }

    /// Limits the farm to the first `cores` cores, in the order of the nodes.
    pub fn limit(&mut self, cores: u32) {
        let mut left = cores as usize;
        for link in &mut self.0 {
            link.cores.truncate(left);
            left -= link.cores.len();
        }
    }

    /// Groups sorted cores by node, into each node's name and number of cores.
    pub fn hosts<'a>(&'a self, cores: &'a [PoolCore]) -> impl Iterator<Item = (&'a str, u32)> {
        let parts = cores.chunk_by(|one, other| one.node == other.node);
        parts.map(|part| (self.0[part[0].node].name.as_str(), part.len() as u32))
    }

    pub fn send(&mut self, node: usize, request: &WorkerRequest) {
        self.0[node].send(request);
    }

    pub fn send_to_all(&mut self, request: &WorkerRequest) {
        for link in &mut self.0 {
            link.send(request);
        }
    }

    /// Disconnects the workers that have been silent for too long, and returns their nodes. The
    /// caller says how much time has passed, so that time in which the whole job was suspended does
    /// not count.
    pub fn drop_silent(&mut self, passed: Duration) -> Vec<usize> {
        let mut dropped = Vec::new();
        for (node, link) in self.0.iter_mut().enumerate() {
            link.silence += passed;
            if link.silence > SILENCE_TIMEOUT && link.process.stdout.is_some() {
                link.process.stdin = None;
                link.process.stdout = None;
                dropped.push(node);
            }
        }
        dropped
    }

    /// Waits for events from workers, a signal or the timeout. An event of `None` means that the
    /// node's worker has closed its output.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<Vec<(usize, Option<WorkerEvent>)>> {
        let open = self.0.iter().enumerate().filter_map(|(index, link)| {
            Some((index, PollFd::new(link.process.stdout.as_ref()?.as_fd(), PollFlags::POLLIN)))
        });
        let (indexes, mut pipes): (Vec<_>, Vec<_>) = open.unzip();
        match poll(&mut pipes, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX)) {
            Err(nix::Error::EINTR) => return Ok(Vec::new()),
            result => result?,
        };
        let is_ready: Vec<bool> = pipes.iter().map(|pipe| pipe.any() != Some(false)).collect();
        let mut events = Vec::new();
        for (index, _) in indexes.into_iter().zip(is_ready).filter(|(_, is_ready)| *is_ready) {
            self.0[index].read(|event| events.push((index, event)));
        }
        Ok(events)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for link in &mut self.0 {
            link.process.stdin = None;
        }
        let deadline = Instant::now() + EXIT_TIMEOUT;
        for WorkerLink { process, .. } in &mut self.0 {
            while matches!(process.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
            let _ = process.kill().and_then(|()| process.wait());
        }
    }
}

impl WorkerLink {
    /// Ignores errors: if the worker has gone, the next read finds the end of its output.
    fn send(&mut self, message: &impl serde::Serialize) {
        if self.process.stdin.as_mut().is_some_and(|pipe| send(pipe, message).is_err()) {
            self.process.stdin = None;
        }
    }

    fn read(&mut self, mut deliver: impl FnMut(Option<WorkerEvent>)) {
        let mut buffer = [0; 8192];
        let Some(Ok(length @ 1..)) = self.process.stdout.as_mut().map(|it| it.read(&mut buffer))
        else {
            self.process.stdout = None;
            return deliver(None);
        };
        self.silence = Duration::ZERO;
        self.unread.extend(&buffer[..length]);
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        // Skip lines that are not messages: a login script may print its own.
        let lines = self.unread[..whole].split_inclusive(|&byte| byte == b'\n');
        for event in lines.filter_map(|line| serde_json::from_slice(line).ok()) {
            deliver(Some(event));
        }
        self.unread.drain(..whole);
    }
}

fn spawn(node: &FarmNode, rsh: &str) -> Result<Child> {
    let program = std::env::current_exe()?;
    let mut command = Command::new(if node.is_here { program.as_os_str() } else { rsh.as_ref() });
    if !node.is_here {
        command.arg(&node.name).arg(quote(&program.to_string_lossy()));
    }
    command.args([HELPER_ARGUMENT, "worker"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    // In its own session, the worker survives signals to our process group and can then end the
    // tasks.
    // SAFETY: the closure only calls `setsid`, which is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    command.spawn().with_context(|| {
        format!("cannot run {:?} to start a worker on {}", command.get_program(), node.name)
    })
}
