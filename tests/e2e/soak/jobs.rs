//! The jobs of a soak test: the random actions on each, and the checks when it has ended.

use std::fmt::{self, Display};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use lockstep_tests::cluster::{HEAD, USERS};
use lockstep_tests::{Mpi, Output, Rig, TestCluster, TestProcess, cmd};

const RANKS: usize = 2;
/// The longest acceptable freeze: a plan's lease of 3 s, plus a margin.
const MAX_FREEZE_S: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum SoakJobKind {
    /// A shell script with no ranks, which exits with this code.
    Script(u8),
    /// Sleeps between calls, until it is released.
    Heartbeat,
    /// Passes messages, and exits with 0 or 3.
    Ring { fails: bool },
    /// One rank is killed while the other waits for it.
    Crash,
    /// One rank computes and one waits, so the policy is likely to park it.
    Skewed,
    /// A `Heartbeat` job started by a plain `mpirun` on this host, outside the queue.
    External(usize),
}

/// Each program, built for each of [`Mpi::BOTH`].
pub struct Programs {
    heartbeat: Vec<String>,
    ring: Vec<String>,
    steps: Vec<String>,
    /// What `steps` computes without Lockstep.
    result: f64,
}

impl Programs {
    pub fn build(rig: &Rig) -> Result<Self> {
        let build = |source| -> Result<Vec<_>> {
            Mpi::BOTH.iter().map(|mpi| mpi.compile(rig, source, &[])).collect()
        };
        let alone = rig.job(Mpi::Mpich, "steps.c")?.arg("skewed");
        rig.run(&alone.command())?.succeeded()?;
        Ok(Self {
            heartbeat: build("heartbeat.c")?,
            ring: build("ring.c")?,
            steps: build("steps.c")?,
            result: alone.ledgers()?[0].fact("result")?,
        })
    }

    /// Starts a random job as a random user.
    pub fn start<'rig>(
        &self,
        rig: &'rig Rig,
        cluster: &TestCluster,
        name: String,
        rng: &mut Rng,
    ) -> Result<SoakJob<'rig>> {
        let kind = match rng.u8(..12) {
            0..3 => SoakJobKind::Script(rng.u8(..3)),
            3..5 => SoakJobKind::Heartbeat,
            5..9 => SoakJobKind::Ring { fails: rng.u8(..4) == 0 },
            9 => SoakJobKind::Crash,
            10 => SoakJobKind::Skewed,
            _ => SoakJobKind::External(rng.usize(1..=2)),
        };
        let (user, mpi) = ([0, USERS[0], USERS[1]][rng.usize(..3)], rng.usize(..2));
        let submit = |flags: &[&str], command: &[&str]| {
            cluster.submit(user, &name, flags, command).map(SoakJobHandle::Queued)
        };
        let launch = |command: &[&str]| submit(&["-n", &RANKS.to_string()], command);
        let handle = match kind {
            SoakJobKind::Script(code) => {
                let script = format!("id -u >>$JOB.runs; sleep 0.{}; exit {code}", rng.u8(..10));
                submit(&["-N", &rng.u8(1..=2).to_string()], &["sh", "-c", &script])?
            }
            SoakJobKind::Heartbeat => launch(&[&self.heartbeat[mpi]])?,
            SoakJobKind::Ring { fails } => {
                launch(&[&self.ring[mpi], if fails { "fail" } else { "long" }])?
            }
            SoakJobKind::Crash => launch(&[&self.ring[mpi], "kill"])?,
            SoakJobKind::Skewed => launch(&[&self.steps[mpi], "skewed"])?,
            SoakJobKind::External(host) => {
                let job = rig.job(Mpi::Mpich, "heartbeat.c")?.named(&name).command();
                let pinned = cmd!["taskset", "-c", cluster.cpu_of(host)?].running(&job);
                let pinned = pinned.env("UCX_TLS", "posix,self");
                SoakJobHandle::Plain(rig.spawn(&cluster.on(host, &cluster.as_user(user, &pinned)))?)
            }
        };
        Ok(SoakJob { name, kind, user, handle, suspension: None, was_cancelled: false })
    }
}

enum SoakJobHandle<'rig> {
    /// The job's id.
    Queued(String),
    Plain(TestProcess<'rig>),
}

/// A job, and what has been done to it.
pub struct SoakJob<'rig> {
    pub name: String,
    kind: SoakJobKind,
    user: u32,
    handle: SoakJobHandle<'rig>,
    /// `None` if the job was never suspended; otherwise whether it still is.
    suspension: Option<bool>,
    was_cancelled: bool,
}

pub struct SoakJobResult {
    pub was_cancelled: bool,
    pub exact_ranks: usize,
}

impl Display for SoakJob<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, kind, user, suspension, was_cancelled, .. } = self;
        write!(out, "{name}: {kind:?} of uid {user}, {suspension:?}, cancelled: {was_cancelled}")
    }
}

impl SoakJob<'_> {
    /// Runs a command on the job as its owner, and returns whether it was accepted. A refusal is
    /// not an error, since the job may be in any state by then.
    fn ask(&self, rig: &Rig, cluster: &TestCluster, words: &[&str]) -> Result<bool> {
        let SoakJobHandle::Queued(id) = &self.handle else { return Ok(false) };
        let output = rig.run(&cluster.command(HEAD, self.user, &[words, &[id]].concat()))?;
        Ok(output.code() == 0 || output.failed().map(|_| false)?)
    }

    pub fn cancel(&mut self, rig: &Rig, cluster: &TestCluster) -> Result<()> {
        self.was_cancelled |= self.ask(rig, cluster, &["cancel"])?;
        Ok(())
    }

    pub fn suspend_or_resume(&mut self, rig: &Rig, cluster: &TestCluster) -> Result<()> {
        let is_suspended = self.suspension == Some(true);
        if self.ask(rig, cluster, &[if is_suspended { "resume" } else { "suspend" }])? {
            self.suspension = Some(!is_suspended);
        }
        Ok(())
    }

    pub fn inspect(&self, rig: &Rig, cluster: &TestCluster, rng: &mut Rng) -> Result<()> {
        let commands: [&[&str]; 4] = [&["why", "--watch", "0.5"], &["top"], &["report"], &["logs"]];
        self.ask(rig, cluster, commands[rng.usize(..commands.len())]).map(drop)
    }

    pub fn let_finish(&mut self, cluster: &TestCluster) -> Result<()> {
        if let (Some(true), SoakJobHandle::Queued(id)) = (self.suspension, &self.handle) {
            // The result is ignored: the job may have ended just as it was suspended.
            cluster.run(&["resume", id])?;
        }
        cluster.release(&self.name)
    }

    /// Waits for the job, and checks its state, exit code and report against what it really did.
    pub fn check(
        self,
        rig: &Rig,
        cluster: &TestCluster,
        programs: &Programs,
    ) -> Result<SoakJobResult> {
        let id = match self.handle {
            SoakJobHandle::Queued(ref id) => id,
            SoakJobHandle::Plain(mpirun) => {
                mpirun.wait()?.succeeded()?;
                return Ok(SoakJobResult { was_cancelled: false, exact_ranks: 0 });
            }
        };
        let waited = cluster.run(&["wait", id])?;
        let job = cluster.job(id)?;
        let was_cancelled = job["state"] == "cancelled";
        ensure!(job["uid"] == self.user && (self.was_cancelled || !was_cancelled), "{job}");
        if let SoakJobKind::Script(_) = self.kind {
            let runs = rig.read(&format!("{}.runs", self.name)).unwrap_or_default();
            let ran_once = runs == format!("{}\n", self.user);
            ensure!(ran_once || was_cancelled && runs.is_empty(), "it ran as {runs:?}: {job}");
        }
        if was_cancelled {
            waited.failed()?;
            // Reading the report checks it for consistency.
            if !job["started_at"].is_null() {
                cluster.report(id)?;
            }
            return Ok(SoakJobResult { was_cancelled, exact_ranks: 0 });
        }
        let exact_ranks = self.check_results(waited, cluster, id, programs).with_context(|| {
            format!("{job}\n{}", rig.read(&format!("lockstep-{id}.out")).unwrap_or_default())
        })?;
        Ok(SoakJobResult { was_cancelled, exact_ranks })
    }

    fn check_results(
        &self,
        waited: Output,
        cluster: &TestCluster,
        id: &str,
        programs: &Programs,
    ) -> Result<usize> {
        let code = match self.kind {
            SoakJobKind::Script(code) => waited.exited(code.into())?,
            SoakJobKind::Ring { fails: true } => waited.exited(3)?,
            // Each launcher has its own exit code for a killed rank.
            SoakJobKind::Crash => waited.failed()?,
            _ => waited.succeeded()?,
        }
        .code();
        let report = cluster.report(id)?;
        ensure!(report.exit_code == code, "the report has the exit code {}", report.exit_code);
        if let SoakJobKind::Script(_) = self.kind {
            ensure!(report.ranks.is_empty(), "a script has ranks");
            return Ok(0);
        }
        let ledgers = cluster.ledgers(&self.name, RANKS, "ledger")?;
        for ledger in &ledgers {
            match self.kind {
                SoakJobKind::Skewed => ensure!(ledger.fact("result")? == programs.result),
                SoakJobKind::Heartbeat if self.suspension.is_none() => {
                    ensure!(ledger.fact("longest_gap_s")? <= MAX_FREEZE_S);
                }
                _ => {}
            }
        }
        report.ensure_honest_despite_gaps(&ledgers)?;
        Ok(report.ranks.iter().filter(|rank| rank.exact).count())
    }
}
