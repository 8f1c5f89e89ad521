//! Every kind of job is counted exactly, by each route that can reach it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{need_program, need_root};
use lockstep_tests::metrics::{self, CALLS};
use lockstep_tests::{Cmd, Ledger, Mpi, Rig, Route, Suite, TestAgent, TestJob, cmd, need};

/// Whether Lockstep launches the job or finds it.
#[derive(Clone, Copy)]
enum ObservedBy {
    Run(Route),
    TestAgent(Route),
}

impl ObservedBy {
    fn ensure_exact(self, rig: &Rig, job: &TestJob) -> Result<()> {
        match self {
            Self::Run(route) => rig.observe(route, &job.command())?.ensure_exact(&job.ledgers()?),
            Self::TestAgent(route) => TestAgent::start(rig, route)?.ensure_observes(job),
        }
    }
}

pub fn register(suite: &mut Suite) {
    for mpi in Mpi::BOTH {
        for (binding, flag) in [("mpif_h", "-UF08"), ("mpi_f08", "-DF08")] {
            kind(suite, &format!("{binding}::{mpi}"), &Route::BOTH, move |rig| {
                rig.job_of(mpi, cmd![mpi.compile(rig, "exchange.F90", &[flag])?])
            });
        }
    }
    kind(suite, "mpi4py", &Route::BOTH, mpi4py);
    kind(suite, "static", &[Route::Ebpf], |rig| rig.job(Mpi::StaticMpich, "families.c"));
    kind(suite, "container", &Route::BOTH, |rig| contained(rig, &rig.job(Mpi::Mpich, "ring.c")?));
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Mpich5Abi, Mpi::Intel] {
        kind(suite, &mpi.to_string(), &Route::BOTH, move |rig| rig.job(mpi, "families.c"));
    }
    for route in Route::BOTH {
        let mut test = |name: &str, job: fn(&Rig) -> Result<TestJob<'_>>| {
            let name = format!("{name}::{route}");
            suite.test(name, move |rig| ObservedBy::Run(route).ensure_exact(rig, &job(rig)?));
        };
        test("sessions_alone", |rig| rig.job(Mpi::Mpich5, "session.c"));
        test("fixed_addresses", |rig| {
            let program = Mpi::OpenMpi.compile(rig, "ring.c", &["-fno-pic", "-no-pie"])?;
            rig.job_of(Mpi::OpenMpi, cmd![program])
        });
        test("wrapped_and_oddly_named", wrapped_and_oddly_named);
    }
    suite.test("containers_that_share_a_layer", containers_that_share_a_layer);
    for route in Route::BOTH {
        suite.test(format!("replaced_library::{route}"), move |rig| replaced_library(rig, route));
    }
    for mpi in Mpi::BOTH {
        suite.test(format!("began_before_the_agent::{mpi}"), move |rig| {
            began_before_the_agent(rig, &rig.job(mpi, "ring.c")?.arg("pause"), || Ok(()))
        });
    }
    suite.test("began_before_the_agent::and_lost_its_library", |rig| {
        began_before_the_agent(rig, &on_private_library(rig)?, || replace_library(rig))
    });
    suite.test("unobservable::is_listed_by_run", unobservable_is_listed_by_run);
    suite.test("unobservable::is_listed_by_the_agent", unobservable_is_listed_by_the_agent);
}

fn kind(
    suite: &mut Suite,
    name: &str,
    routes: &[Route],
    job: impl Fn(&Rig) -> Result<TestJob<'_>> + Copy + Send + 'static,
) {
    for &route in routes {
        for (how, observed_by) in
            [("run", ObservedBy::Run(route)), ("agent", ObservedBy::TestAgent(route))]
        {
            let name = format!("{name}::{route}::{how}");
            suite.test(name, move |rig| observed_by.ensure_exact(rig, &job(rig)?));
        }
    }
}

fn mpi4py(rig: &Rig) -> Result<TestJob<'_>> {
    // The distribution's module is built for its own Python and its default MPI.
    let python = "/usr/bin/python3";
    let found = rig.run(&cmd![python, "-c", "import mpi4py"]).is_ok_and(|run| run.code() == 0);
    need(found, "python3-mpi4py")?;
    rig.job_of(Mpi::OpenMpi, cmd![python, rig.copy_source("exchange.py")?])
}

/// Each rank is the child of a script that has the same rank variables, and the program's path is
/// not UTF-8.
fn wrapped_and_oddly_named(rig: &Rig) -> Result<TestJob<'_>> {
    let program = Mpi::Mpich.compile(rig, "ring.c", &[])?;
    fs::copy(program, rig.path(OsStr::from_bytes(b"caf\xe9")))?;
    rig.job_of(Mpi::Mpich, cmd!["sh", "-c", "./caf*; exit $?"])
}

/// Copies MPICH's library into a new directory.
fn copy_library(rig: &Rig, dir: &str) -> Result<()> {
    let copy = rig.path(dir).join("libmpich.so.12");
    if !copy.exists() {
        fs::create_dir(rig.path(dir))?;
        fs::copy(Mpi::system_library("libmpich.so.12")?, copy)?;
    }
    Ok(())
}

/// The job in mount and PID namespaces of its own, with its library on an overlay seen only there.
fn contained<'rig>(rig: &'rig Rig, job: &TestJob<'rig>) -> Result<TestJob<'rig>> {
    need_root()?;
    need_program("unshare")?;
    copy_library(rig, "layer")?;
    fs::create_dir_all(rig.path("root"))?;
    let mounts = "mount -t tmpfs scratch root; mkdir root/upper root/work root/lib; \
        mount -t overlay image -o lowerdir=layer,upperdir=root/upper,workdir=root/work root/lib; \
        test -f root/lib/libmpich.so.12; export LD_LIBRARY_PATH=$PWD/root/lib";
    let unshare = cmd!["unshare", "--mount", "--pid", "--fork", "--mount-proc"];
    let container = unshare.running(&Cmd::default().after(mounts));
    need(rig.run(&container.clone().arg("true"))?.code() == 0, "namespaces and overlayfs")?;
    Ok(job.clone().launched_under(container))
}

/// Both jobs' probes land on one underlying file, and their ranks have the same process ids.
fn containers_that_share_a_layer(rig: &Rig) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    let short = contained(rig, &rig.job(Mpi::Mpich, "ring.c")?.arg("pause"))?;
    let long = short.named("long").arg("long");
    let launchers = [rig.spawn(&short.command())?, rig.spawn(&long.command())?];
    agent.wait_for_ranks(4)?;
    short.release()?;
    long.release()?;
    for launcher in launchers {
        launcher.wait()?.succeeded()?;
    }
    agent.ensure_exact(&[&short, &long])
}

fn on_private_library(rig: &Rig) -> Result<TestJob<'_>> {
    copy_library(rig, "lib")?;
    let search = Cmd::default().env("LD_LIBRARY_PATH", rig.path("lib").display());
    Ok(rig.job(Mpi::Mpich, "ring.c")?.arg("pause").each_rank_under(search))
}

/// Replaces the library as a package upgrade does: its name now leads to another MPI, whose
/// functions are at other offsets.
fn replace_library(rig: &Rig) -> Result<()> {
    fs::copy(Mpi::system_library("libmpi.so.40")?, rig.path("lib/new"))?;
    Ok(fs::rename(rig.path("lib/new"), rig.path("lib/libmpich.so.12"))?)
}

fn replaced_library(rig: &Rig, route: Route) -> Result<()> {
    let agent = TestAgent::start(rig, route)?;
    let job = on_private_library(rig)?;
    let launcher = rig.spawn(&agent.visible(job.command()))?;
    job.wait_until_paused()?;
    replace_library(rig)?;
    let maps = fs::read_to_string(format!("/proc/{}/maps", job.pids()?[0]))?;
    ensure!(maps.contains("libmpich.so.12 (deleted)"), "the job uses another copy");
    job.release()?;
    launcher.wait()?.succeeded()?;
    agent.ensure_exact(&[&job])
}

fn began_before_the_agent(
    rig: &Rig,
    job: &TestJob,
    meanwhile: impl Fn() -> Result<()>,
) -> Result<()> {
    Route::Ebpf.need()?;
    let launcher = rig.spawn(&job.command())?;
    let missed = Ledger::counts(&job.wait_until_paused()?);
    meanwhile()?;
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    agent.wait_for_ranks(2)?;
    job.release()?;
    launcher.wait()?.succeeded()?;

    let metrics = agent.final_metrics(1)?;
    ensure!(metrics.sum("lockstep_job_partial_ranks") == 2.0);
    let mut made = Ledger::counts(&job.ledgers()?);
    for (function, count) in &missed {
        *made.entry(function.clone()).or_default() -= count;
    }
    let mut exported = metrics.by_job(CALLS).into_values().next().context("no calls")?;
    // The agent attached at an unknown point among the broadcasts of the pause.
    ensure!(exported.remove("MPI_Bcast") <= made.remove("MPI_Bcast"));
    ensure!(exported == made, "made {made:?} after the pause\nexported {exported:?}");
    Ok(())
}

/// A stripped, statically linked program has no symbols to probe, and preloading cannot intercept
/// its MPI.
fn unobservable(rig: &Rig) -> Result<TestJob<'_>> {
    let program = Mpi::StaticMpich.compile(rig, "ring.c", &["-s"])?;
    rig.job_of(Mpi::StaticMpich, cmd![program])
}

fn unobservable_is_listed_by_run(rig: &Rig) -> Result<()> {
    let job = unobservable(rig)?;
    let (output, report) = rig.observe_with(Route::Ebpf, &[], &job.command())?;
    ensure!(report.ranks.is_empty());
    let mut listed: Vec<_> = report.unobserved.iter().map(|one| f64::from(one.pid)).collect();
    let mut ranks = job.ledgers()?.iter().map(|own| own.fact("pid")).collect::<Result<Vec<_>>>()?;
    listed.sort_by(f64::total_cmp);
    ranks.sort_by(f64::total_cmp);
    ensure!(listed == ranks);
    let first = &report.unobserved[0];
    ensure!(!first.cause.is_empty() && !first.reason.is_empty());
    output.succeeded()?.said(&[&first.reason]).map(drop)
}

fn unobservable_is_listed_by_the_agent(rig: &Rig) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    let job = unobservable(rig)?.arg("pause");
    let launcher = rig.spawn(&job.command())?;
    rig.eventually(|| {
        let metrics = agent.metrics()?;
        ensure!(metrics.sum("lockstep_unobserved_processes") == 2.0);
        ensure!(metrics.named(CALLS).count() == 0);
        Ok(())
    })?;
    ensure!(metrics::get(&agent.address, "/jobs")?.contains("\"reason\""));
    job.release()?;
    launcher.wait()?.succeeded().map(drop)
}
