//! The adaptive policy parks waiting ranks, honours jobs' settings, and changes no result.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{frozen_by, need_freezer, need_program};
use lockstep_tests::metrics::{self, Scrape};
use lockstep_tests::{
    Cmd, Mpi, ReportedJob, Rig, Route, Suite, TestJob, TestProcess, cmd, each_mpi_and_route,
};
use nix::sys::signal::Signal;

use crate::corun::{FREEZERS, wait_until_frozen};
use crate::timelines;

const PARKS: &str = "lockstep_parks_total";
const SWITCHES: &str = "lockstep_switches_total";

/// More parks than a round of `waits.c` has steps, so that parks hit every part of its pattern.
const MANY: f64 = 40.0;

/// Two of the four combinations, which still cover each MPI and each route.
const CROSSED: [(Mpi, Route); 2] = [(Mpi::OpenMpi, Route::Pmpi), (Mpi::Mpich, Route::Ebpf)];

pub fn register(suite: &mut Suite) {
    let mut parked = |pattern: &str, (mpi, route)| {
        let (name, pattern) = (format!("parked::{pattern}::{mpi}::{route}"), pattern.to_owned());
        suite.test(name, move |rig| parked(rig, mpi, route, &pattern));
    };
    for (seed, setting) in each_mpi_and_route().enumerate() {
        parked("allreduce", setting);
        parked(&format!("random={seed}"), setting);
    }
    for pattern in
        ["rendezvous", "one_sided", "nonblocking", "subcommunicators", "polling", "hot", "threads"]
    {
        for setting in CROSSED {
            parked(pattern, setting);
        }
    }
    suite.test("parks_are_in_the_timeline", parks_are_in_the_timeline);
    for (mpi, route) in CROSSED {
        suite.test(format!("tight::{mpi}::{route}"), move |rig| tight(rig, mpi, route));
    }
    for freezer in FREEZERS {
        suite.test(format!("killed_while_parking::{freezer}"), move |rig| killed(rig, freezer));
    }
    suite.test("a_sleeper_gives_up_its_slice", a_sleeper_gives_up_its_slice);
    suite.test("an_interactive_job_starves_nobody", an_interactive_job_starves_nobody);
    suite.test("an_unobserved_job_goes_first", an_unobserved_job_goes_first);
    suite.test("stop_with_never", stop_with_never);
    suite.test("stop_with_a_signal", stop_with_a_signal);
    suite.test("bad_descriptions", bad_descriptions);
    suite.test("promtool_finds_nothing_wrong", promtool_finds_nothing_wrong);
}

/// Two jobs of `waits.c`, whose heavy ranks are on different cores.
fn pair<'rig>(rig: &'rig Rig, mpi: Mpi, pattern: &str) -> Result<[TestJob<'rig>; 2]> {
    let job = rig.job(mpi, "waits.c")?.arg(pattern);
    let job = job.launched_under(cmd!["env", "HYDRA_BINDING=core"]);
    Ok([job.named("first"), job.named("second").arg("mirrored")])
}

/// A running `corun`, whose jobs go on until they are released.
struct Corun<'rig> {
    rig: &'rig Rig,
    process: TestProcess<'rig>,
    address: String,
}

impl<'rig> Corun<'rig> {
    fn start(rig: &'rig Rig, flags: Cmd, jobs: &[TestJob]) -> Result<Self> {
        let corun = rig.lockstep("corun")?.args(["--policy", "adaptive", "--slice", "50ms"]);
        let corun = corun.args(["--metrics", "127.0.0.1:0"]).running(&flags);
        let mut process = rig.spawn(&corun.args(jobs.iter().map(TestJob::command)))?;
        let address = process.logged_address("serving metrics on http://")?;
        jobs.iter().try_for_each(|job| job.wait_until_paused().map(drop))?;
        Ok(Self { rig, process, address })
    }

    fn through(rig: &'rig Rig, route: Route, jobs: &[TestJob]) -> Result<Self> {
        route.need()?;
        Self::start(rig, cmd!["--probe", route], jobs)
    }

    fn wait_for(&self, least: f64, counter: &str) -> Result<()> {
        self.rig.eventually(|| {
            let count = Scrape::fetch(&self.address)?.sum(counter);
            ensure!(count >= least, "{counter} is only {count}");
            Ok(())
        })
    }

    fn finish<const N: usize>(self, jobs: &[TestJob; N]) -> Result<[ReportedJob; N]> {
        jobs.iter().try_for_each(TestJob::release)?;
        self.process.wait()?.succeeded()?;
        self.rig.ensure_nothing_left()?;
        let reports = self.rig.report()?;
        ensure!(reports.iter().all(|job| job.ranks.len() == 2), "a rank was not observed");
        Ok(reports)
    }
}

fn parked_s(job: &ReportedJob) -> f64 {
    job.ranks.iter().map(|rank| rank.parked_s).sum()
}

/// Compares the jobs' results with a run without Lockstep. The ranks themselves check that all
/// their rounds agree.
fn ensure_results_as_alone(rig: &Rig, jobs: &[TestJob]) -> Result<()> {
    let alone = jobs[0].named("alone").arg("once");
    rig.run(&alone.command())?.succeeded()?;
    let expected = alone.ledgers()?[0].fact("result")?;
    for job in jobs {
        for ledger in job.ledgers()? {
            ensure!(ledger.fact("result")? == expected);
        }
    }
    Ok(())
}

fn parked(rig: &Rig, mpi: Mpi, route: Route, pattern: &str) -> Result<()> {
    let jobs = pair(rig, mpi, pattern)?;
    let corun = Corun::through(rig, route, &jobs)?;
    corun.wait_for(MANY, PARKS)?;
    let reports = corun.finish(&jobs)?;
    ensure!(reports.iter().map(parked_s).sum::<f64>() > 0.0);
    ensure!(reports.iter().flat_map(|job| &job.ranks).all(|rank| rank.parked_s <= rank.mpi_s));
    ensure_results_as_alone(rig, &jobs)
}

fn parks_are_in_the_timeline(rig: &Rig) -> Result<()> {
    let jobs = pair(rig, Mpi::Mpich, "allreduce")?;
    let corun = Corun::start(rig, Cmd::default().args(timelines::FLAGS), &jobs)?;
    corun.wait_for(MANY, PARKS)?;
    let reported: f64 = corun.finish(&jobs)?.iter().map(parked_s).sum();
    let slices = timelines::read(rig)?;
    let parks: Vec<_> = slices.iter().filter(|slice| slice.track.ends_with(", parked")).collect();
    ensure!(parks.len() as f64 >= MANY - 4.0, "only {} parks", parks.len());
    // A park can overlap a freeze. The report does not count the overlap as parked, but the
    // timeline shows it.
    ensure!(timelines::seconds(parks) >= reported * 0.9);
    Ok(())
}

fn tight(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let jobs = pair(rig, mpi, "tight")?;
    let corun = Corun::through(rig, route, &jobs)?;
    corun.wait_for(MANY, SWITCHES)?;
    for job in corun.finish(&jobs)? {
        ensure!(parked_s(&job) == 0.0);
        ensure!(job.ranks.iter().all(|rank| rank.frozen_s > 0.0));
    }
    Ok(())
}

fn killed(rig: &Rig, freezer: &str) -> Result<()> {
    need_freezer(freezer)?;
    let jobs = pair(rig, Mpi::Mpich, "allreduce")?;
    let corun = Corun::start(rig, cmd!["--freezer", freezer], &jobs)?;
    corun.wait_for(1.0, PARKS)?;
    let [heavy, light] = jobs[0].pids()?;
    rig.eventually(|| {
        ensure!(frozen_by(heavy).is_none() && frozen_by(light).is_some(), "no rank is parked");
        corun.process.signal(Signal::SIGKILL)
    })?;
    jobs.iter().try_for_each(TestJob::release)?;
    ensure!(corun.process.wait()?.code() == 137);
    rig.ensure_nothing_left()?;
    ensure_results_as_alone(rig, &jobs)
}

fn a_sleeper_gives_up_its_slice(rig: &Rig) -> Result<()> {
    const MANY_SLICES: Duration = Duration::from_secs(1);
    let ([busy, _], [_, sleeper]) =
        (pair(rig, Mpi::Mpich, "tight")?, pair(rig, Mpi::Mpich, "asleep")?);
    let jobs = [busy, sleeper];
    let corun = Corun::start(rig, cmd![], &jobs)?;
    let [rank, _] = jobs[0].pids()?;
    rig.eventually(|| {
        let began = Instant::now();
        while began.elapsed() < MANY_SLICES {
            ensure!(frozen_by(rank).is_none(), "the busy job gives way to one that sleeps");
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    })?;
    corun.finish(&jobs)?;
    ensure_chosen(rig, "sleeping")
}

fn ensure_chosen(rig: &Rig, mode: &str) -> Result<()> {
    let report: serde_json::Value = serde_json::from_str(&rig.read("report.json")?)?;
    let modes = report["adaptive"]["modes"].as_array().context("the report has no modes")?;
    ensure!(modes.iter().any(|choice| choice["mode"] == mode), "{mode} is not in {modes:?}");
    Ok(())
}

/// The interactive job always has work, and is released only once the other has ended.
fn an_interactive_job_starves_nobody(rig: &Rig) -> Result<()> {
    let jobs = pair(rig, Mpi::Mpich, "tight")?;
    let corun = Corun::start(rig, cmd!["--interactive", 2], &jobs)?;
    wait_until_frozen(rig, &jobs[1])?;
    wait_until_frozen(rig, &jobs[0])?;
    jobs[0].release()?;
    rig.eventually(|| jobs[0].ledgers())?;
    corun.finish(&jobs)?;
    ensure_chosen(rig, "interactive")
}

fn an_unobserved_job_goes_first(rig: &Rig) -> Result<()> {
    let [observed, unobserved] = pair(rig, Mpi::Mpich, "tight")?;
    let jobs = [observed, unobserved.launched_under(cmd!["env", "LOCKSTEP_OBSERVE=off"])];
    let corun = Corun::start(rig, cmd![], &jobs)?;
    wait_until_frozen(rig, &jobs[0])?;
    jobs.iter().try_for_each(TestJob::release)?;
    corun.process.wait()?.succeeded()?;
    ensure_chosen(rig, "unfreezable")
}

/// One job opts out of freezing through its environment, while two others take turns.
fn stop_with_never(rig: &Rig) -> Result<()> {
    let [first, second] = pair(rig, Mpi::Mpich, "tight")?;
    let [never, _] = pair(rig, Mpi::Mpich, "allreduce")?;
    let never = never.named("never").launched_under(cmd!["env", "LOCKSTEP_STOP_WITH=never"]);
    let jobs = [first, second, never];
    let corun = Corun::start(rig, cmd![], &jobs)?;
    jobs[..2].iter().try_for_each(|job| wait_until_frozen(rig, job).map(drop))?;
    let [_, _, never] = corun.finish(&jobs)?;
    ensure!(never.ranks.iter().all(|rank| rank.frozen_s == 0.0 && rank.parked_s == 0.0));
    Ok(())
}

/// The ranks block the signal, so it stays pending however late they run.
fn stop_with_a_signal(rig: &Rig) -> Result<()> {
    let jobs = pair(rig, Mpi::Mpich, "allreduce")?;
    let jobs = jobs.map(|job| job.each_rank_under(cmd!["env", "--block-signal=USR2"]));
    let corun = Corun::start(rig, cmd!["--stop-with", "1=signal:USR2"], &jobs)?;
    wait_until_frozen(rig, &jobs[0])?;
    ensure!(were_told(&jobs[0])? == [true; 2], "it was frozen without notice");
    wait_until_frozen(rig, &jobs[1])?;
    ensure!(were_told(&jobs[1])? == [false; 2], "a job that did not ask got the signal");
    let [told, _] = corun.finish(&jobs)?;
    ensure!(parked_s(&told) == 0.0, "a park comes without notice");
    Ok(())
}

fn were_told(job: &TestJob) -> Result<[bool; 2]> {
    let [first, second] = job.pids()?.map(|pid| {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let mask = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"));
        let pending = u64::from_str_radix(mask.context("no pending signals")?.trim(), 16)?;
        anyhow::Ok(pending & 1 << (Signal::SIGUSR2 as u32 - 1) != 0)
    });
    Ok([first?, second?])
}

fn bad_descriptions(rig: &Rig) -> Result<()> {
    let refuses = |command: Cmd, phrase| {
        rig.run(&command.args(["touch ran", "touch ran"]))?.failed()?.said(&[phrase])?;
        ensure!(!rig.path("ran").exists(), "a job was started");
        Ok(())
    };
    let corun = rig.lockstep("corun")?;
    for (flag, value, phrase) in [
        ("--interactive", "0", "from 1"),
        ("--interactive", "3", "job 3"),
        ("--stop-with", "never", "JOB=HOW"),
        ("--stop-with", "3=never", "job 3"),
        ("--stop-with", "1=gently", "freeze, signal:NAME or never"),
        ("--stop-with", "1=signal:NOPE", "signal's name"),
        ("--stop-with", "1=signal:KILL", "cannot catch"),
    ] {
        refuses(corun.clone().args([flag, value]), phrase)?;
    }
    for variable in ["LOCKSTEP_INTERACTIVE", "LOCKSTEP_STOP_WITH"] {
        refuses(corun.clone().env(variable, "maybe"), variable)?;
        refuses(corun.clone().arg(format!("{variable}=maybe touch ran")), variable)?;
    }
    Ok(())
}

fn promtool_finds_nothing_wrong(rig: &Rig) -> Result<()> {
    need_program("promtool")?;
    let jobs = pair(rig, Mpi::Mpich, "allreduce")?;
    let corun = Corun::start(rig, cmd![], &jobs)?;
    for counter in [SWITCHES, PARKS, metrics::CALLS] {
        corun.wait_for(1.0, counter)?;
    }
    fs::write(rig.path("scrape"), metrics::get(&corun.address, "/metrics")?)?;
    corun.finish(&jobs)?;
    let output = rig.run(&cmd!["sh", "-c", "promtool check metrics < scrape"])?.succeeded()?;
    ensure!(output.stdout.is_empty() && output.stderr.is_empty());
    Ok(())
}
