//! The coordinator's end of its workers.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lockstep_sched::farm::Core;
use lockstep_text::shell::quote;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::input::nodefile::Site;
use crate::options::Warn;
use crate::process::helper::HELPER_ARGUMENT;
use crate::process::signals;
use crate::protocol::{OfferedCore, Order, Report, Setup, send};

/// How long a worker may be silent, when it starts and later.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long it may take to end once it has no tasks.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Node {
    pub name: String,
    pub cores: Vec<OfferedCore>,
    worker: Child,
    unread: Vec<u8>,
    silence: Duration,
}

/// Dropping it hangs up, on which the workers end their tasks and themselves.
pub struct Nodes(pub Vec<Node>);

impl Nodes {
    /// Starts a worker on each site. One that fails is left out, unless all do.
    pub fn start(sites: &[Site], setup: &Setup, warn: Warn) -> Result<Self> {
        let mut nodes = Self(Vec::new());
        for site in sites {
            let (name, worker) = (site.name.clone(), spawn(site, &setup.rsh)?);
            nodes.0.push(Node {
                name,
                cores: Vec::new(),
                worker,
                unread: Vec::new(),
                silence: Duration::ZERO,
            });
        }
        for (node, site) in nodes.0.iter_mut().zip(sites) {
            node.send(&Setup { slots: site.slots, cpus: site.cpus.clone(), ..setup.clone() });
        }
        let mut silent = vec![true; sites.len()];
        let deadline = Instant::now() + PATIENCE;
        while silent.contains(&true) && Instant::now() < deadline && signals::heard().is_none() {
            for (index, report) in nodes.wait(Duration::from_millis(250))? {
                let node = &mut nodes.0[index];
                let (name, was_silent) = (&node.name, std::mem::take(&mut silent[index]));
                match report {
                    Some(Report::Ready { cores, cpus }) => {
                        if let Some(asked) = Some(cores.len()).filter(|&asked| asked > cpus) {
                            warn(&format!(
                                "{name} has {cpus} CPUs for {asked} cores: tasks will share them"
                            ));
                        }
                        node.cores = cores;
                    }
                    Some(Report::Leaving { reason }) => {
                        node.cores.clear();
                        warn(&format!("cannot use {name}: {reason}"))
                    }
                    Some(_) => {}
                    None if was_silent => {
                        warn(&format!("cannot use {name}: its worker did not start"))
                    }
                    None => node.cores.clear(),
                }
            }
        }
        if signals::heard().is_some() {
            return Ok(nodes);
        }
        for (node, _) in nodes.0.iter().zip(silent).filter(|(_, is_silent)| *is_silent) {
            warn(&format!("cannot use {}: its worker does not answer", node.name));
        }
        if nodes.0.iter().all(|node| node.cores.is_empty()) {
            bail!("no node can run tasks");
        }
        Ok(nodes)
    }

    /// Uses only the first `cores`.
    pub fn limit(&mut self, cores: u32) {
        let mut left = cores as usize;
        for node in &mut self.0 {
            node.cores.truncate(left);
            left -= node.cores.len();
        }
    }

    /// The nodes of some cores, each with how many of them it has.
    pub fn hosts<'a>(&'a self, cores: &'a [Core]) -> impl Iterator<Item = (&'a str, u32)> {
        let parts = cores.chunk_by(|one, other| one.node == other.node);
        parts.map(|part| (self.0[part[0].node].name.as_str(), part.len() as u32))
    }

    pub fn send(&mut self, node: usize, order: &Order) {
        self.0[node].send(order);
    }

    pub fn send_to_all(&mut self, order: &Order) {
        self.0.iter_mut().for_each(|node| node.send(order));
    }

    /// Hangs up on the workers that have been silent for too long, and returns their nodes. The
    /// caller says how much time has passed, so that time in which all were suspended does not count.
    pub fn drop_silent(&mut self, passed: Duration) -> Vec<usize> {
        let is_dropped = |node: &mut Node| {
            node.silence += passed;
            let is_dropped = node.silence > PATIENCE && node.worker.stdout.take().is_some();
            node.worker.stdin.take_if(|_| is_dropped);
            is_dropped
        };
        self.0
            .iter_mut()
            .map(is_dropped)
            .zip(0..)
            .filter_map(|(is, node)| is.then_some(node))
            .collect()
    }

    /// Waits for reports, a signal or the timeout. `None` is the last news of a node.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<Vec<(usize, Option<Report>)>> {
        let open = self.0.iter().enumerate().filter_map(|(index, node)| {
            Some((index, PollFd::new(node.worker.stdout.as_ref()?.as_fd(), PollFlags::POLLIN)))
        });
        let (indexes, mut pipes): (Vec<_>, Vec<_>) = open.unzip();
        match poll(&mut pipes, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX)) {
            Err(nix::Error::EINTR) => return Ok(Vec::new()),
            result => result?,
        };
        let is_ready: Vec<bool> = pipes.iter().map(|pipe| pipe.any() != Some(false)).collect();
        let mut reports = Vec::new();
        for (index, _) in indexes.into_iter().zip(is_ready).filter(|(_, is_ready)| *is_ready) {
            self.0[index].read(|report| reports.push((index, report)));
        }
        Ok(reports)
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|node| node.worker.stdin = None);
        let deadline = Instant::now() + EXIT_PATIENCE;
        for Node { worker, .. } in &mut self.0 {
            while matches!(worker.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
            let _ = worker.kill().and_then(|()| worker.wait());
        }
    }
}

impl Node {
    /// If the worker has gone, reading will say so.
    fn send(&mut self, message: &impl serde::Serialize) {
        if self.worker.stdin.as_mut().is_some_and(|pipe| send(pipe, message).is_err()) {
            self.worker.stdin = None;
        }
    }

    fn read(&mut self, mut deliver: impl FnMut(Option<Report>)) {
        let mut buffer = [0; 8192];
        let Some(Ok(length @ 1..)) = self.worker.stdout.as_mut().map(|it| it.read(&mut buffer))
        else {
            self.worker.stdout = None;
            return deliver(None);
        };
        self.silence = Duration::ZERO;
        self.unread.extend(&buffer[..length]);
        let whole = self.unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        // A login script may print lines of its own.
        let lines = self.unread[..whole].split_inclusive(|&byte| byte == b'\n');
        lines.filter_map(|line| serde_json::from_slice(line).ok()).map(Some).for_each(deliver);
        self.unread.drain(..whole);
    }
}

fn spawn(site: &Site, rsh: &str) -> Result<Child> {
    let program = std::env::current_exe()?;
    let mut command = Command::new(if site.is_here { program.as_os_str() } else { rsh.as_ref() });
    if !site.is_here {
        command.arg(&site.name).arg(quote(&program.to_string_lossy()));
    }
    command.args([HELPER_ARGUMENT, "worker"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    // In a session of its own it survives what kills us, and can then end the tasks.
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    command.spawn().with_context(|| {
        format!("cannot run {:?} to start a worker on {}", command.get_program(), site.name)
    })
}
