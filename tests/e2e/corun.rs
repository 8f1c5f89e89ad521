//! `lockstep corun` shares the cores by each policy and freezer, and changes no result.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{frozen_by, need_freezer};
use lockstep_tests::{Cmd, Mpi, ReportedJob, Rig, Route, Suite, TestJob};

pub const FREEZERS: [&str; 3] = ["v2", "v1", "signal"];

/// What `steps.c` computes when it runs alone, which `the_reference_result` checks.
const RESULT: f64 = 1_369_401_879.0;

pub fn register(suite: &mut Suite) {
    suite.test("the_reference_result", the_reference_result);
    suite.test("portable_gang", |rig| gang(rig, Mpi::Mpich, "v2"));
    for freezer in FREEZERS {
        for mpi in Mpi::BOTH {
            suite.test(format!("gang::{freezer}::{mpi}"), move |rig| gang(rig, mpi, freezer));
        }
        suite.test(format!("serial::{freezer}"), move |rig| serial(rig, freezer));
        suite.test(format!("none::{freezer}"), move |rig| none(rig, freezer));
        suite.test(format!("ctrl_c::{freezer}"), move |rig| ctrl_c(rig, freezer));
        suite.test(format!("not_mpi::{freezer}"), move |rig| not_mpi(rig, freezer));
    }
    for route in Route::BOTH {
        suite.test(format!("frozen_is_not_mpi_time::{route}"), move |rig| frozen_time(rig, route));
    }
    suite.test("the_first_failure_is_the_exit_code", the_first_failure_is_the_exit_code);
    suite.test("each_job_has_a_temporary_directory", each_job_has_a_temporary_directory);
    suite.test("a_missing_command_spares_the_other", a_missing_command_spares_the_other);
}

/// Two tightly coupled jobs.
pub struct Pair<'rig> {
    rig: &'rig Rig,
    jobs: [TestJob<'rig>; 2],
}

impl<'rig> Pair<'rig> {
    pub fn new(rig: &'rig Rig, mpi: Mpi, arguments: &str) -> Result<Self> {
        let job = arguments.split_whitespace().fold(rig.job(mpi, "steps.c")?, TestJob::arg);
        Ok(Self { rig, jobs: [job.named("first"), job.named("second")] })
    }

    pub fn commands(&self) -> [Cmd; 2] {
        self.jobs.each_ref().map(TestJob::command)
    }

    /// Waits until each job has been seen frozen whole, and returns what froze it.
    fn wait_until_frozen(&self) -> Result<&'static str> {
        let [first, second] = self.jobs.each_ref().map(|job| wait_until_frozen(self.rig, job));
        first.and(second)
    }

    pub fn release_once_frozen(&self) -> Result<&'static str> {
        let freezer = self.wait_until_frozen()?;
        self.jobs.iter().try_for_each(TestJob::release)?;
        Ok(freezer)
    }

    pub fn ensure_exact(&self) -> Result<[ReportedJob; 2]> {
        let reports = self.rig.report()?;
        for (report, job) in reports.iter().zip(&self.jobs) {
            ensure!(report.exit_code == 0);
            report.ensure_exact(&job.ledgers()?)?;
        }
        Ok(reports)
    }

    fn ensure_results(&self) -> Result<()> {
        self.jobs.iter().try_for_each(ensure_result)
    }
}

pub fn wait_until_frozen(rig: &Rig, job: &TestJob) -> Result<&'static str> {
    rig.eventually(|| {
        let [first, second] = job.pids()?.map(frozen_by);
        first.filter(|_| first == second).context("the job was never frozen whole")
    })
}

fn ensure_result(job: &TestJob) -> Result<()> {
    for ledger in job.ledgers()? {
        ensure!(ledger.fact("result")? == RESULT);
    }
    Ok(())
}

fn corun(rig: &Rig, policy: &str, freezer: &str) -> Result<Cmd> {
    need_freezer(freezer)?;
    Ok(rig.lockstep("corun")?.args(["--policy", policy, "--freezer", freezer]))
}

fn the_reference_result(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "steps.c")?;
    rig.run(&job.command())?.succeeded()?;
    ensure_result(&job)
}

fn gang(rig: &Rig, mpi: Mpi, freezer: &str) -> Result<()> {
    let pair = Pair::new(rig, mpi, "pause")?;
    let corun = rig.spawn(&corun(rig, "gang", freezer)?.args(pair.commands()))?;
    ensure!(pair.release_once_frozen()? == freezer);
    corun.wait()?.succeeded()?;
    pair.ensure_results()?;
    for rank in pair.ensure_exact()?.iter().flat_map(|job| &job.ranks) {
        ensure!(rank.frozen_s > 0.0);
    }
    rig.ensure_nothing_left()
}

fn serial(rig: &Rig, freezer: &str) -> Result<()> {
    let pair = Pair::new(rig, Mpi::Mpich, "")?;
    rig.run(&corun(rig, "serial", freezer)?.args(pair.commands()))?.succeeded()?;
    pair.ensure_results()?;
    let [first, _] = pair.ensure_exact()?;
    ensure!(first.ranks.iter().all(|rank| rank.frozen_s == 0.0), "the first job was interrupted");
    let first_done_at = pair.jobs[0].ledgers()?[0].fact("done_at")?;
    ensure!(first_done_at < pair.jobs[1].ledgers()?[0].fact("half_way_at")?);
    rig.ensure_nothing_left()
}

fn none(rig: &Rig, freezer: &str) -> Result<()> {
    let pair = Pair::new(rig, Mpi::Mpich, "pause")?;
    let corun = rig.spawn(&corun(rig, "none", freezer)?.args(pair.commands()))?;
    pair.jobs.iter().try_for_each(|job| job.wait_until_paused().map(drop))?;
    pair.jobs.iter().try_for_each(TestJob::release)?;
    corun.wait()?.succeeded()?;
    pair.ensure_results()?;
    for rank in pair.ensure_exact()?.iter().flat_map(|job| &job.ranks) {
        ensure!(rank.frozen_s == 0.0);
    }
    rig.ensure_nothing_left()
}

/// Rank 0 is nearly always in an MPI call, so it is frozen there. Its own `MPI_Wtime` counts that
/// as MPI time; Lockstep must not.
fn frozen_time(rig: &Rig, route: Route) -> Result<()> {
    route.need()?;
    let pair = Pair::new(rig, Mpi::Mpich, "pause skewed")?;
    let corun = corun(rig, "gang", "auto")?.arg("--probe").arg(route);
    let corun = rig.spawn(&corun.args(pair.commands()))?;
    pair.release_once_frozen()?;
    corun.wait()?.succeeded()?;
    for (report, job) in pair.ensure_exact()?.iter().zip(&pair.jobs) {
        let waiter = &report.ranks[0];
        let in_calls: f64 = waiter.calls.values().map(|call| call.time_s).sum();
        ensure!(waiter.frozen_s > 0.2 * waiter.wall_s);
        ensure!(in_calls < 1.01 * waiter.running_s());
        ensure!(waiter.mpi_s > 0.75 * waiter.running_s());
        ensure!(job.ledgers()?[0].fact("mpi_s")? > waiter.mpi_s);
    }
    Ok(())
}

fn ctrl_c(rig: &Rig, freezer: &str) -> Result<()> {
    let pair = Pair::new(rig, Mpi::OpenMpi, "pause")?;
    let corun = rig.spawn(&corun(rig, "gang", freezer)?.args(pair.commands()))?;
    pair.wait_until_frozen()?;
    corun.press_ctrl_c()?;
    corun.wait()?.failed()?;
    for report in rig.report::<2>()? {
        ensure!(report.exit_code != 0 && report.ranks.len() == 2);
    }
    rig.ensure_nothing_left()
}

/// A command with no ranks is scheduled as a whole.
fn not_mpi(rig: &Rig, freezer: &str) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "ring.c")?.arg("pause");
    let script = "echo $$ > script.pid; until test -e job.go; do :; done; echo done";
    let corun = rig.spawn(&corun(rig, "gang", freezer)?.arg(script).arg(job.command()))?;
    wait_until_frozen(rig, &job)?;
    rig.eventually(|| {
        let script = nix::unistd::Pid::from_raw(rig.read("script.pid")?.trim().parse()?);
        ensure!(frozen_by(script) == Some(freezer), "the script never gave way");
        Ok(())
    })?;
    job.release()?;
    ensure!(corun.wait()?.succeeded()?.stdout == "done\n");
    let [script, mpi] = rig.report()?;
    ensure!(script.ranks.is_empty());
    mpi.ensure_exact(&job.ledgers()?)?;
    rig.ensure_nothing_left()
}

/// The exit code is that of the first failing job in the order given, although that job is the last
/// to end.
fn the_first_failure_is_the_exit_code(rig: &Rig) -> Result<()> {
    let commands = ["true", "until test -e ended; do sleep 0.1; done; exit 5", ">ended; exit 6"];
    rig.run(&corun(rig, "gang", "auto")?.args(commands))?.exited(5)?;
    ensure!(rig.report()?.map(|job| job.exit_code) == [0, 5, 6]);
    Ok(())
}

fn a_missing_command_spares_the_other(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "ring.c")?;
    let corun = corun(rig, "gang", "auto")?.arg("no-such-program").arg(job.command());
    rig.run(&corun)?.exited(127)?.said(&["no-such-program"])?;
    let [_, report] = rig.report()?;
    report.ensure_exact(&job.ledgers()?)
}

fn each_job_has_a_temporary_directory(rig: &Rig) -> Result<()> {
    let line = |more| format!("touch $OMPI_MCA_orte_tmpdir_base/session; echo $TMPDIR {more}");
    let corun = rig.lockstep("corun")?.args([line("> first"), line("> second; touch $TMPDIR/own")]);
    rig.run(&corun.after("unset TMPDIR"))?.succeeded()?;
    let [first, second] =
        [rig.read("first")?, rig.read("second")?].map(|it| PathBuf::from(it.trim()));
    // A file of the job's own is kept, and nothing else is.
    fs::remove_file(second.join("own"))?;
    ensure!(fs::metadata(&second)?.mode() & 0o777 == 0o700);
    fs::remove_dir(&second)?;
    ensure!(first != second && !first.exists());

    let theirs = rig.path("theirs");
    fs::create_dir(&theirs)?;
    rig.run(&corun.env("TMPDIR", theirs.display()))?.succeeded()?;
    fs::remove_file(theirs.join("own"))?;
    Ok(fs::remove_dir(theirs)?)
}
