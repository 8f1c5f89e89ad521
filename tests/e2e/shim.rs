//! The PMPI library does no harm to a job that has no agent, a failing agent, or another PMPI tool.

use anyhow::{Context, Result, ensure};
use lockstep_tests::{Mpi, Products, Rig, Route, Suite, TestAgent, cmd, each_mpi_and_route};
use nix::sys::signal::Signal;

pub fn register(suite: &mut Suite) {
    for mpi in Mpi::BOTH {
        suite.test(format!("no_agent::{mpi}"), move |rig| no_agent(rig, mpi));
        suite.test(format!("agent_dies::{mpi}"), move |rig| agent_dies(rig, mpi));
    }
    suite.test("agent_hangs", agent_hangs);
    suite.test("linked_in", |rig| ensure_observed_when_linked(rig, Mpi::Mpich, &[]));
    suite.test("linked_into_a_static_mpi", linked_into_a_static_mpi);
    for (mpi, route) in each_mpi_and_route() {
        suite.test(format!("another_tool::{mpi}::{route}"), move |rig| {
            another_tool(rig, mpi, route)
        });
    }
}

fn no_agent(rig: &Rig, mpi: Mpi) -> Result<()> {
    let job = rig.job(mpi, "families.c")?;
    let command = (job.command().env("LD_PRELOAD", Products::built()?.shim()))
        .env("LOCKSTEP_SOCKET", rig.path("absent.sock").display());
    let output = rig.run(&command)?.succeeded()?;
    ensure!(output.stdout.is_empty() && !output.stderr.to_lowercase().contains("lockstep"));
    job.ledgers().map(drop)
}

fn agent_dies(rig: &Rig, mpi: Mpi) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Pmpi)?;
    let job = rig.job(mpi, "ring.c")?.arg("pause");
    let launcher = rig.spawn(&agent.visible(job.command()))?;
    agent.wait_for_ranks(2)?;
    agent.process.signal(Signal::SIGKILL)?;
    agent.process.wait()?;
    job.release()?;
    launcher.wait()?.succeeded()?;
    job.ledgers().map(drop)
}

fn agent_hangs(rig: &Rig) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Pmpi)?;
    let job = rig.job(Mpi::Mpich, "ring.c")?;
    agent.process.signal(Signal::SIGSTOP)?;
    rig.run(&agent.visible(job.command()))?.succeeded()?;
    job.ledgers().map(drop)
}

/// Links as `docs/pmpi.md` says, and runs with nothing preloaded.
fn ensure_observed_when_linked(rig: &Rig, mpi: Mpi, more_flags: &[&str]) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Pmpi)?;
    let shim = Products::built()?.shim();
    let dir = shim.rsplit_once('/').context("no directory")?.0;
    let (search, rpath) = (format!("-L{dir}"), format!("-Wl,-rpath,{dir}"));
    let flags = [&[&search, &rpath, "-llockstep_pmpi"], more_flags].concat();
    let program = mpi.compile(rig, "ring.c", &flags)?;
    agent.ensure_observes(&rig.job_of(mpi, cmd!["env", "-u", "LD_PRELOAD", program])?)
}

fn linked_into_a_static_mpi(rig: &Rig) -> Result<()> {
    let (shim, archive) = (Products::built()?.shim(), Mpi::system_library("libmpich.a")?);
    let wrapped = rig.run(&cmd!["nm", "-D", "--defined-only", "--format=just-symbols", shim])?;
    std::fs::write(rig.path("wrapped"), wrapped.succeeded()?.stdout)?;
    let hide = cmd!["objcopy", "--localize-symbols=wrapped", archive.display(), "private.a"];
    rig.run(&hide)?.succeeded()?;
    let flags = ["-rdynamic", "-Wl,--whole-archive", "private.a", "-Wl,--no-whole-archive"];
    ensure_observed_when_linked(rig, Mpi::StaticMpich, &flags)
}

fn another_tool(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    route.need()?;
    let tool = rig.compile_plain("other_tool.c", &["-shared", "-fPIC"])?;
    let job = rig.job(mpi, "ring.c")?;
    let run = rig.lockstep("run")?.arg("--probe").arg(route).arg("--").running(&job.command());
    let output = rig.run(&run.env("LD_PRELOAD", tool))?.succeeded()?;
    ensure!(output.stdout.matches("the other tool saw 2 barriers").count() == 2);
    let [report] = rig.report()?;
    report.ensure_exact(&job.ledgers()?)
}
