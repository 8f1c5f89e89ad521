//! A pilot inside its allocation: starts the daemons, runs the work, and stops before the time limit.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lockstep_config::SiteSettings;
use lockstep_launcher::slurm_options;
use lockstep_model::{Act, JobId, JobInfo, JobState, Reply, Request, Selection};
use lockstep_place::hostlist;
use lockstep_text::figures::plural;
use lockstep_text::terminal::say;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::process::Child;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep, timeout};

use super::allocation::{BatchSystem, PilotAllocation};
use super::daemons::PilotDaemons;
use super::own_program::own_program;
use super::spec::PilotSpec;
use super::{child, deadline, directory, script};

/// `EX_TEMPFAIL`, which `lockstep farm` also exits with: run the same command again to go on.
const UNFINISHED: u8 = 75;
/// How long cancelled jobs may take to end.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

struct PilotSession<'a> {
    spec: &'a PilotSpec,
    daemons: PilotDaemons,
    nodes: Vec<String>,
    /// The user's program, or the `lockstep logs --follow` that shows the farm's output.
    child: Option<Child>,
    farm: Option<JobId>,
}

/// Runs the pilot to its end.
pub fn run(spec: &PilotSpec, settings: &SiteSettings) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(run_until_stopped(spec, settings));
    // Do not wait for a cancelled request, whose thread may still be blocked on the controller.
    runtime.shutdown_background();
    outcome.map(ExitCode::from)
}

async fn run_until_stopped(spec: &PilotSpec, settings: &SiteSettings) -> Result<u8> {
    let [mut terminate, mut interrupt] =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let allocation = PilotAllocation::find()?;
    let directory = directory::choose(spec.dir.as_deref(), &allocation.job, settings)?;
    let _lock = directory::create_and_lock(&directory)?;
    let daemons = PilotDaemons::new(directory, allocation.job.clone());
    let mut session = PilotSession { spec, daemons, nodes: Vec::new(), child: None, farm: None };

    let outcome = tokio::select! {
        biased;
        _ = terminate.recv() => Ok(Err("on SIGTERM".into())),
        _ = interrupt.recv() => Ok(Err("on SIGINT".into())),
        near = deadline::approach(&allocation, spec.time, spec.margin) => {
            near.map(|()| Err("before the time limit".into()))
        }
        outcome = session.work(&allocation, settings) => outcome,
    };
    if let Ok(Err(reason)) = &outcome {
        say(format_args!("stopping {reason}"));
    }
    let is_idle = session.wind_down().await;
    session.daemons.stop().await;
    Ok(match outcome? {
        Ok(code) => code,
        Err(_) if is_idle && spec.work.is_empty() => 0,
        Err(_) => {
            say("work is left for another pilot");
            UNFINISHED
        }
    })
}

/// The work's exit code, or the reason why the pilot stopped before the work was done.
type WorkOutcome = Result<u8, String>;

impl PilotSession<'_> {
    async fn work(
        &mut self,
        allocation: &PilotAllocation,
        settings: &SiteSettings,
    ) -> Result<WorkOutcome> {
        self.nodes = self.daemons.start(allocation, settings).await?;
        // An earlier pilot in this directory drained its nodes as it left.
        self.daemons.ask(Request::Drain(self.nodes.clone(), None)).await?;
        let (count, names) = (plural(self.nodes.len(), "node"), hostlist::compress(&self.nodes));
        say(format_args!(
            "pilot ready on {count} ({names}) in {}",
            self.daemons.directory.display()
        ));
        match (self.spec.farm(), &self.spec.work[..]) {
            (Some(arguments), _) => self.start_farm(arguments).await?,
            (None, [program, arguments @ ..]) => {
                let child = self.daemons.command(program).args(arguments).spawn();
                self.child = Some(child.with_context(|| format!("cannot run {program}"))?);
            }
            (None, []) => {
                say(format_args!("use it with: {} jobs", self.client_command(allocation)?))
            }
        }
        // A failure from here on is this allocation's fault, so it leaves the work to another pilot.
        Ok(self.watch().await.map_err(|error| format!("since {error:#}")))
    }

    /// The start of a command that reaches the controller, whose socket is on this node alone.
    fn client_command(&self, allocation: &PilotAllocation) -> Result<String> {
        let here = allocation.nodes.iter().find(|node| node.is_here);
        let hop = match here.filter(|_| allocation.system == BatchSystem::Slurm) {
            Some(node) => slurm_options::srun_on_node(&allocation.job, &node.name) + " ",
            None => String::new(),
        };
        let (directory, program) = (self.daemons.directory.display(), own_program()?);
        Ok(format!(
            "LOCKSTEP_STATE_DIR={} {hop}{}",
            script::word(directory),
            script::word(program.display())
        ))
    }

    async fn start_farm(&mut self, arguments: &[String]) -> Result<()> {
        let lockstep = own_program()?;
        let mut submit = self.daemons.command(&lockstep);
        submit.args([
            "submit",
            "--name=farm",
            "--exclusive",
            "--nodes",
            &self.nodes.len().to_string(),
        ]);
        submit
            .arg("--output")
            .arg(self.daemons.directory.to_string_lossy().replace('%', "%%") + "/farm-%j.log");
        submit.arg("--").arg(&lockstep).arg("farm").args(arguments);
        let submitted = submit.stdout(Stdio::piped()).spawn()?.wait_with_output().await?;
        ensure!(submitted.status.success(), "cannot submit the farm");
        let id = String::from_utf8_lossy(&submitted.stdout).trim().to_owned();
        self.farm = Some(JobId(id.parse().context("`submit` gave no id")?));
        self.child = Some(self.daemons.command(lockstep).args(["logs", "--follow", &id]).spawn()?);
        Ok(())
    }

    /// Waits for the work to end, and then for the queue to be idle.
    async fn watch(&mut self) -> Result<u8> {
        let has_work = !self.spec.work.is_empty();
        let idle = self.spec.idle.or(has_work.then_some(Duration::ZERO));
        let (mut code, mut busy_at) = ((!has_work).then_some(0), Instant::now());
        loop {
            if let Some(fault) = self.daemons.fault() {
                bail!(fault);
            }
            if code.is_none() {
                code = self.exit_code().await?;
            }
            match code.zip(idle) {
                Some((code, idle)) if self.jobs(1).await?.is_empty() => {
                    if busy_at.elapsed() >= idle {
                        return Ok(code);
                    }
                }
                _ => busy_at = Instant::now(),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// The work's exit code, if the work has ended.
    async fn exit_code(&mut self) -> Result<Option<u8>> {
        if let Some(farm) = self.farm {
            let Reply::Job(job) = self.daemons.ask(Request::Job(farm)).await? else {
                bail!("the controller did not reply with the farm's job")
            };
            return match (job.state, job.exit_code) {
                (state, _) if !state.is_final() => Ok(None),
                // A code from 128 up means death by a signal, after which the farm can be resumed.
                (JobState::Completed | JobState::Failed, Some(code @ ..128))
                    if code != UNFINISHED =>
                {
                    Ok(Some(code))
                }
                (state, _) => {
                    bail!("the farm has stopped: {}", job.reason.as_deref().unwrap_or(state.name()))
                }
            };
        }
        let status = self.child.as_mut().map(Child::try_wait).transpose()?.flatten();
        Ok(status
            .and_then(|it| it.code().or(it.signal().map(|signal| 128 + signal)))
            .map(|code| code as u8))
    }

    /// Up to `limit` jobs that have not ended, the running ones first.
    async fn jobs(&self, limit: usize) -> Result<Vec<JobInfo>> {
        match self.daemons.ask(Request::Jobs(Selection { limit, ..Selection::default() })).await? {
            Reply::Jobs(listing) => Ok(listing.jobs),
            _ => bail!("the controller did not reply with a list of jobs"),
        }
    }

    /// Cancels the running jobs, and keeps the waiting ones. Returns whether there were no jobs.
    async fn wind_down(&mut self) -> bool {
        let program = self.child.as_ref().and_then(Child::id).filter(|_| self.farm.is_none());
        if let Some(pid) = program {
            let _ = killpg(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM);
        }
        // Slurm may signal all our processes at once, so the controller may have gone.
        let was_idle = timeout(CANCEL_TIMEOUT, self.cancel_jobs()).await;
        let exit_timeout = match (self.farm, self.daemons.fault()) {
            (Some(_), Some(_)) => 2 * POLL_INTERVAL,
            _ => Duration::from_secs(5),
        };
        if let Some(child) = &mut self.child {
            // Leave time for the farm's last lines to be shown, or for a program to save its state.
            let _ = timeout(exit_timeout, child.wait()).await;
            child::terminate(child).await;
        }
        matches!(was_idle, Ok(Ok(true)))
    }

    async fn cancel_jobs(&mut self) -> Result<bool> {
        const JOBS_PER_REQUEST: usize = 1000;
        self.daemons
            .ask(Request::Drain(self.nodes.clone(), Some("the pilot has ended".into())))
            .await?;
        let was_idle = self.jobs(1).await?.is_empty();
        // Cancel the farm even if it is still waiting, since the next pilot submits its own.
        if let Some(farm) = self.farm {
            let _ = self.daemons.ask(Request::Act(farm, Act::Cancel)).await;
        }
        loop {
            let mut running = self.jobs(JOBS_PER_REQUEST).await?;
            running.retain(|job| ![JobState::Pending, JobState::Observed].contains(&job.state));
            // After `scancel` the nodes end their jobs themselves, and no agent is left to say so.
            if running.is_empty() || self.daemons.fault().is_some() {
                return Ok(was_idle);
            }
            for job in running.iter().filter(|job| job.state != JobState::Completing) {
                // The job may have just ended.
                let _ = self.daemons.ask(Request::Act(job.id, Act::Cancel)).await;
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
