//! A pilot's life inside its allocation: start, work, and stop in time.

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

use super::allocation::{Allocation, System};
use super::daemons::Daemons;
use super::own_program::own_program;
use super::spec::Mission;
use super::{child, deadline, directory, script};

/// `EX_TEMPFAIL`, as `lockstep farm` has it: run the same command again.
const UNFINISHED: u8 = 75;
/// How long cancelled jobs may take to end.
const GRACE: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(200);

struct Session<'a> {
    mission: &'a Mission,
    daemons: Daemons,
    nodes: Vec<String>,
    /// The user's program, or what copies the farm's output to ours.
    child: Option<Child>,
    farm: Option<JobId>,
}

/// Runs the pilot to its end.
pub fn run(mission: &Mission, settings: &SiteSettings) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(fly(mission, settings));
    // A request that was given up may still be waiting for its answer.
    runtime.shutdown_background();
    outcome.map(ExitCode::from)
}

async fn fly(mission: &Mission, settings: &SiteSettings) -> Result<u8> {
    let [mut terminate, mut interrupt] =
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let allocation = Allocation::find()?;
    let directory = directory::choose(mission.dir.as_deref(), &allocation.job, settings)?;
    let _claim = directory::claim(&directory)?;
    let daemons = Daemons::new(directory, allocation.job.clone());
    let mut session = Session { mission, daemons, nodes: Vec::new(), child: None, farm: None };

    let outcome = tokio::select! {
        biased;
        _ = terminate.recv() => Ok(Err("on SIGTERM".into())),
        _ = interrupt.recv() => Ok(Err("on SIGINT".into())),
        near = deadline::approach(&allocation, mission.time, mission.margin) => {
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
        Err(_) if is_idle && mission.work.is_empty() => 0,
        Err(_) => {
            say("work is left for another pilot");
            UNFINISHED
        }
    })
}

/// The work's exit code, or the reason for stopping short of it.
type Outcome = Result<u8, String>;

impl Session<'_> {
    async fn work(&mut self, allocation: &Allocation, settings: &SiteSettings) -> Result<Outcome> {
        self.nodes = self.daemons.start(allocation, settings).await?;
        // An earlier pilot in this directory drained its nodes as it left.
        self.daemons.ask(Request::Drain(self.nodes.clone(), None)).await?;
        let (count, names) = (plural(self.nodes.len(), "node"), hostlist::compress(&self.nodes));
        say(format_args!(
            "pilot ready on {count} ({names}) in {}",
            self.daemons.directory.display()
        ));
        match (self.mission.farm(), &self.mission.work[..]) {
            (Some(arguments), _) => self.start_farm(arguments).await?,
            (None, [program, arguments @ ..]) => {
                let child = self.daemons.command(program).args(arguments).spawn();
                self.child = Some(child.with_context(|| format!("cannot run {program}"))?);
            }
            (None, []) => say(format_args!("use it with: {} jobs", self.way_in(allocation)?)),
        }
        // From here on, what fails is the allocation, and another may do better.
        Ok(self.watch().await.map_err(|error| format!("since {error:#}")))
    }

    /// The start of a command that reaches the controller, whose socket is on this node alone.
    fn way_in(&self, allocation: &Allocation) -> Result<String> {
        let here = allocation.nodes.iter().find(|node| node.is_here);
        let hop = match here.filter(|_| allocation.system == System::Slurm) {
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
        let has_work = !self.mission.work.is_empty();
        let idle = self.mission.idle.or(has_work.then_some(Duration::ZERO));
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
            sleep(POLL).await;
        }
    }

    /// That of the work, if it has ended.
    async fn exit_code(&mut self) -> Result<Option<u8>> {
        if let Some(farm) = self.farm {
            let Reply::Job(job) = self.daemons.ask(Request::Job(farm)).await? else {
                bail!("no job")
            };
            return match (job.state, job.exit_code) {
                (state, _) if !state.is_final() => Ok(None),
                // Any higher code but that of bad input is a signal's, after which it can resume.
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

    /// Some of the jobs that have not ended: running ones, and then waiting ones.
    async fn jobs(&self, limit: usize) -> Result<Vec<JobInfo>> {
        match self.daemons.ask(Request::Jobs(Selection { limit, ..Selection::default() })).await? {
            Reply::Jobs(listing) => Ok(listing.jobs),
            _ => bail!("no list of jobs"),
        }
    }

    /// Ends what runs, and keeps what waits. Says whether there was neither.
    async fn wind_down(&mut self) -> bool {
        let program = self.child.as_ref().and_then(Child::id).filter(|_| self.farm.is_none());
        if let Some(pid) = program {
            let _ = killpg(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM);
        }
        // Slurm may signal all our processes at once, so the controller may have gone.
        let was_idle = timeout(GRACE, self.cancel_jobs()).await;
        let patience = match (self.farm, self.daemons.fault()) {
            (Some(_), Some(_)) => 2 * POLL,
            _ => Duration::from_secs(5),
        };
        if let Some(child) = &mut self.child {
            // The farm's last lines are on their way, and a program may be saving its state.
            let _ = timeout(patience, child.wait()).await;
            child::terminate(child).await;
        }
        matches!(was_idle, Ok(Ok(true)))
    }

    async fn cancel_jobs(&mut self) -> Result<bool> {
        const AT_ONCE: usize = 1000;
        self.daemons
            .ask(Request::Drain(self.nodes.clone(), Some("the pilot has ended".into())))
            .await?;
        let was_idle = self.jobs(1).await?.is_empty();
        // Even if it still waits: the next pilot submits its own.
        if let Some(farm) = self.farm {
            let _ = self.daemons.ask(Request::Act(farm, Act::Cancel)).await;
        }
        loop {
            let mut running = self.jobs(AT_ONCE).await?;
            running.retain(|job| ![JobState::Pending, JobState::Observed].contains(&job.state));
            // After `scancel` the nodes end their jobs themselves, and no agent is left to say so.
            if running.is_empty() || self.daemons.fault().is_some() {
                return Ok(was_idle);
            }
            for job in running.iter().filter(|job| job.state != JobState::Completing) {
                // It may have just ended.
                let _ = self.daemons.ask(Request::Act(job.id, Act::Cancel)).await;
            }
            sleep(POLL).await;
        }
    }
}
