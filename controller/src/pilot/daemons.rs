//! Starts and stops a pilot's controller and agents.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_config::{ConfigChoice, SiteSettings};
use lockstep_launcher::{find_program, slurm_options};
use lockstep_model::{NodeState, Reply, Request};
use lockstep_place::hostlist;
use lockstep_text::terminal::say;
use lockstep_wire::Key;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

use super::allocation::{self, BatchSystem, PilotAllocation, PilotNode};
use super::child::{self, POLL_INTERVAL, STOP_TIMEOUT};
use super::directory::{self, CONFIGURATION, KEY};
use super::own_program::{NODE_COMMAND, own_program};
use super::script;
use crate::client::Client;
use crate::server::ADDRESS_FILE;

// The logs, in the pilot's directory.
const CONTROLLER_LOG: &str = "controller.log";
const AGENT_LOG: &str = "agents.log";

/// How long the controller, and then the nodes, may take to appear.
const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct PilotDaemons {
    pub directory: PathBuf,
    job: String,
    controller: Option<Child>,
    /// The `srun`, or one ssh for each node. Closing a launcher's input stops its nodes' agents.
    launchers: Vec<Child>,
}

impl PilotDaemons {
    pub fn new(directory: PathBuf, job: String) -> Self {
        Self { directory, job, controller: None, launchers: Vec::new() }
    }

    /// A command in whose environment `lockstep submit` and the like talk to this pilot.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = child::command(program);
        command
            .envs(ConfigChoice::environment_for(&self.directory.join(CONFIGURATION)))
            .env("LOCKSTEP_STATE_DIR", &self.directory)
            .env("LOCKSTEP_PILOT", &self.job);
        command
    }

    pub async fn ask(&self, request: Request) -> Result<Reply> {
        let client = Client { state_dir: Some(self.directory.clone()) };
        tokio::task::spawn_blocking(move || client.request(request)).await?
    }

    /// Starts the controller and the agents, and returns the nodes that joined. Call [`Self::stop`]
    /// even if this fails or is cancelled.
    pub async fn start(
        &mut self,
        allocation: &PilotAllocation,
        settings: &SiteSettings,
    ) -> Result<Vec<String>> {
        let is_working = allocation::working_nodes(allocation.nodes.len(), settings)?;
        let numbered = allocation.nodes.iter().enumerate();
        let nodes: Vec<&PilotNode> =
            numbered.filter(|&(at, _)| is_working(at)).map(|it| it.1).collect();
        directory::write_configuration(&self.directory.join(CONFIGURATION), settings)?;
        let address = self.start_controller(nodes.iter().all(|node| node.is_here)).await?;

        let method = settings.task_launch_method()?;
        for (launcher, words) in launchers(allocation, &nodes, method, &self.node_words(&address)?)
        {
            let mut command = self.command(&launcher);
            let log = self.log(AGENT_LOG)?;
            command.args(words).stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
            self.launchers.push(command.spawn().with_context(|| format!("cannot run {launcher}"))?);
        }
        self.wait_for_nodes(&nodes).await
    }

    /// Starts the controller, and returns the address at which agents reach it.
    async fn start_controller(&mut self, is_alone: bool) -> Result<String> {
        let (key, address) = (self.directory.join(KEY), self.directory.join(ADDRESS_FILE));
        // A new key keeps out any agent that is left from an earlier pilot.
        for stale in [&key, &address] {
            let _ = fs::remove_file(stale);
        }
        Key::create(&key).with_context(|| format!("cannot write {}", key.display()))?;
        // On a node, its own host name often resolves to loopback, so we cannot listen on that name.
        let (listen, host) = match is_alone {
            true => ("127.0.0.1:0", "127.0.0.1".into()),
            false => ("0.0.0.0:0", lockstep_sys::host_name()),
        };
        let log = self.log(CONTROLLER_LOG)?;
        let mut serve = self.command(own_program()?);
        serve.args(["serve", "--listen", listen, "--key"]).arg(key);
        let serve = serve.stdout(log.try_clone()?).stderr(log).spawn();
        self.controller = Some(serve.context("cannot start the controller")?);

        let deadline = Instant::now() + START_TIMEOUT;
        while Instant::now() < deadline && self.has_controller() {
            if self.ask(Request::Nodes).await.is_ok()
                && let Some((_, port)) =
                    fs::read_to_string(&address).unwrap_or_default().trim().rsplit_once(':')
            {
                return Ok(format!("{host}:{port}"));
            }
            sleep(POLL_INTERVAL).await;
        }
        bail!("the controller did not start: {}", last_logged(&self.directory.join(CONTROLLER_LOG)))
    }

    fn node_words(&self, address: &str) -> Result<Vec<String>> {
        let text = |path: &Path| {
            path.to_str()
                .map(String::from)
                .with_context(|| format!("{} is not UTF-8", path.display()))
        };
        let flags =
            [format!("--dir={}", text(&self.directory)?), format!("--controller={address}")];
        Ok([text(&own_program()?)?, NODE_COMMAND.into()].into_iter().chain(flags).collect())
    }

    /// Waits for the agents to join. The pilot goes on if only some do, since a new allocation
    /// would mean waiting in the batch queue again.
    async fn wait_for_nodes(&mut self, nodes: &[&PilotNode]) -> Result<Vec<String>> {
        let deadline = Instant::now() + START_TIMEOUT;
        let up = loop {
            let up = self.nodes_up().await?;
            let ended = self.launchers.len() - self.running_launchers();
            let expected = if ended == self.launchers.len() { 0 } else { nodes.len() - ended };
            if up.len() >= expected || Instant::now() >= deadline {
                break up;
            }
            sleep(POLL_INTERVAL).await;
        };
        let names = nodes.iter().map(|node| node.name.clone());
        let (joined, missing): (Vec<_>, Vec<_>) = names.partition(|name| up.contains(name));
        let reason = || last_logged(&self.directory.join(AGENT_LOG));
        ensure!(!joined.is_empty(), "no node joined: {}", reason());
        if !missing.is_empty() {
            say(format_args!("going on without {}: {}", hostlist::compress(missing), reason()));
        }
        Ok(joined)
    }

    async fn nodes_up(&self) -> Result<BTreeSet<String>> {
        let Reply::Nodes(nodes) = self.ask(Request::Nodes).await? else {
            bail!("the controller did not reply with a list of nodes")
        };
        Ok(nodes.into_iter().filter(|node| node.state == NodeState::Up).map(|it| it.name).collect())
    }

    fn running_launchers(&mut self) -> usize {
        self.launchers.iter_mut().map(is_alive).filter(|&alive| alive).count()
    }

    fn has_controller(&mut self) -> bool {
        self.controller.as_mut().is_some_and(is_alive)
    }

    /// Why no more jobs can run, if the controller or all the agents have exited.
    pub fn fault(&mut self) -> Option<String> {
        let (what, log) = match (self.has_controller(), self.running_launchers()) {
            (false, _) => ("the controller", CONTROLLER_LOG),
            (_, 0) => ("every agent", AGENT_LOG),
            _ => return None,
        };
        Some(format!("{what} has ended: {}", last_logged(&self.directory.join(log))))
    }

    fn log(&self, name: &str) -> Result<File> {
        let path = self.directory.join(name);
        let log = File::options().create(true).append(true).open(&path);
        log.with_context(|| format!("cannot write {}", path.display()))
    }

    pub async fn stop(mut self) {
        for launcher in &mut self.launchers {
            launcher.stdin = None;
        }
        let deadline = Instant::now() + 3 * STOP_TIMEOUT;
        for launcher in &mut self.launchers {
            if tokio::time::timeout_at(deadline, launcher.wait()).await.is_err() {
                let _ = launcher.kill().await;
            }
        }
        if let Some(controller) = &mut self.controller {
            child::terminate(controller).await;
        }
        let _ = fs::remove_file(self.directory.join(KEY));
    }
}

fn is_alive(child: &mut Child) -> bool {
    matches!(child.try_wait(), Ok(None))
}

/// The last line of a log, and where to read the rest.
fn last_logged(log: &Path) -> String {
    let text = String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned();
    // Skip srun's own report of a failed task, which follows the task's more useful message.
    let last = text.lines().rfind(|line| !line.starts_with("srun: ")).or(text.lines().next_back());
    format!("{} (see {})", last.unwrap_or("the log is empty"), log.display())
}

/// The programs, with their arguments, that run the command `node` on each of `nodes`.
fn launchers(
    allocation: &PilotAllocation,
    nodes: &[&PilotNode],
    method: Option<String>,
    node: &[String],
) -> Vec<(String, Vec<String>)> {
    let is_slurm = allocation.system == BatchSystem::Slurm;
    let is_srun = |method: &String| Path::new(method).ends_with("srun");
    let method = method.filter(|method| is_slurm || !is_srun(method));
    let method = method.unwrap_or_else(|| default_method(allocation.system).into());
    if is_srun(&method) {
        let names = hostlist::compress(nodes.iter().map(|it| &it.name));
        let options = slurm_options::srun_daemons(&allocation.job, nodes.len(), &names);
        return vec![(method, [&options, node].concat())];
    }
    let launcher = |target: &&PilotNode| {
        let mut words = node.to_vec();
        words.push(format!("--name={}", target.name));
        words.extend(target.cores.map(|cores| format!("--cores={cores}")));
        match target.is_here {
            true => (words.remove(0), words),
            // Each word is its own argument: ssh joins them for a shell, but pbs_tmrsh may not.
            false => (
                method.clone(),
                [target.name.clone()].into_iter().chain(words.iter().map(script::word)).collect(),
            ),
        }
    };
    nodes.iter().map(launcher).collect()
}

fn default_method(system: BatchSystem) -> &'static str {
    match system {
        BatchSystem::Slurm => "srun",
        BatchSystem::Pbs if find_program("pbs_tmrsh".as_ref(), ".".as_ref()).is_some() => {
            "pbs_tmrsh"
        }
        _ => "ssh",
    }
}
