//! A pilot's process on each node, which runs `node-agent` until standard input is closed.
//!
//! End of input is the order to stop because it passes through both `srun` and `ssh`, and arrives
//! even if the pilot is killed. A signal would do neither.

use std::collections::HashSet;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use lockstep_config::ConfigChoice;
use lockstep_sys::hardware;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid};
use tokio::signal::unix::{SignalKind, signal};

use super::child::{self, POLL_INTERVAL, STOP_TIMEOUT};
use super::directory::{CONFIGURATION, KEY};
use super::own_program::own_program;

pub struct NodeOptions {
    /// The pilot's directory.
    pub dir: PathBuf,
    /// The controller's address.
    pub controller: String,
    /// The node's name.
    pub name: String,
    /// The most cores to use. CPU affinity limits them too, if the batch system confines its jobs.
    pub cores: Option<usize>,
}

pub fn run(options: &NodeOptions) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(run_agent(options)).with_context(|| format!("node {}", options.name))
}

async fn run_agent(options: &NodeOptions) -> Result<ExitCode> {
    let mut terminate = signal(SignalKind::terminate())?;
    let (ended, input_end) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| ended.send(std::io::copy(&mut std::io::stdin(), &mut std::io::sink())));

    let cores = hardware::read(None).context("cannot read the hardware")?.cores;
    let cpus = cores.iter().take(options.cores.unwrap_or(usize::MAX)).flat_map(|core| &core.cpus);
    let cpus: Vec<String> = cpus.map(usize::to_string).collect();
    // The agent's state holds sockets, so it goes on the node's own disk.
    let mode = Permissions::from_mode(0o755);
    let state = tempfile::Builder::new().prefix("lockstep-").permissions(mode).tempdir();
    let state = state.context("cannot make a directory")?;
    // Orphans of jobs must remain our descendants, since the agent observes only those (`--under`).
    nix::sys::prctl::set_child_subreaper(true)?;

    let program = own_program()?.with_file_name("node-agent");
    let mut agent = child::command(&program);
    agent
        .args(["-a", &options.controller, "--name", &options.name, "--cpus", &cpus.join(",")])
        .args(["--under", &std::process::id().to_string(), "--metrics", "127.0.0.1:0"])
        .arg("--key")
        .arg(options.dir.join(KEY))
        .arg("--state-dir")
        .arg(state.path())
        .envs(ConfigChoice::environment_for(&options.dir.join(CONFIGURATION)));
    let mut agent = agent.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    let was_told_to_stop = tokio::select! {
        _ = agent.wait() => false,
        _ = input_end => true,
        _ = terminate.recv() => true,
    };
    child::terminate(&mut agent).await;
    end_orphans().await?;
    Ok(if was_told_to_stop { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Ends the jobs that are left. Keepers wait for a new agent after theirs exits, and none will come.
async fn end_orphans() -> Result<()> {
    let (began, mut asked) = (Instant::now(), HashSet::new());
    while began.elapsed() < 2 * STOP_TIMEOUT {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => {}
            Err(Errno::ECHILD) => break,
            // A death by a real-time signal is an error to `nix`, but the child has been reaped.
            _ => continue,
        }
        // Signal only our own children, whose ids cannot be reused until we reap them.
        let all = procfs::process::all_processes()?.flatten().flat_map(|process| process.stat());
        for child in all.filter(|it| it.ppid == getpid().as_raw()).map(|it| Pid::from_raw(it.pid)) {
            if began.elapsed() >= STOP_TIMEOUT {
                let _ = kill(child, Signal::SIGKILL);
            } else if asked.insert(child) {
                let _ = kill(child, Signal::SIGTERM);
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
