//! When no rank was seen, the summary gives the true reason and no other.

use std::fs;

use anyhow::{Result, ensure};
use lockstep_tests::{Cmd, Mpi, Products, Rig, Route, Slurm, Suite, cmd};

const REASONS: [&str; 8] = [
    "in the background",
    "the command failed",
    "another PMPI tool",
    "through a handle",
    "ran elsewhere",
    "LD_PRELOAD was replaced",
    "linked in",
    "not an MPI program",
];

pub fn register(suite: &mut Suite) {
    for route in Route::BOTH {
        suite.test(format!("a_failed_launch::{route}"), move |rig| failed(rig, route));
    }
    for mpi in Mpi::BOTH {
        suite.test(format!("hidden_by_a_tool::{mpi}"), move |rig| hidden(rig, mpi));
    }
    suite.test("hidden_by_a_tool_in_the_program", hidden_inside);
    suite.test("a_launch_in_the_background", background);
    suite.test("a_cleared_preload", cleared);
    suite.test("calls_through_a_handle", handle);
    suite.test("a_static_mpi", linked_in);
    suite.test("ranks_of_srun", srun);
}

fn ensure_reason(rig: &Rig, run: &Cmd, reason: &str) -> Result<()> {
    let said = rig.run(run)?.stderr.split_whitespace().collect::<Vec<_>>().join(" ");
    let given: Vec<&str> = REASONS.into_iter().filter(|it| said.contains(it)).collect();
    ensure!(given == [reason], "{said}");
    Ok(())
}

/// `lockstep run` with the PMPI library, as an ordinary user, for whom eBPF is unavailable.
fn preloading(rig: &Rig, command: &Cmd) -> Result<Cmd> {
    Ok(Products::unprivileged(rig)?
        .lockstep("run")
        .args(["--probe", "pmpi", "--"])
        .running(command))
}

fn failed(rig: &Rig, route: Route) -> Result<()> {
    route.need()?;
    let launch = rig.job_of(Mpi::OpenMpi, cmd!["./absent"])?.command();
    let run = rig.lockstep("run")?.arg("--probe").arg(route).arg("--").running(&launch);
    ensure_reason(rig, &run, "the command failed")
}

fn hidden(rig: &Rig, mpi: Mpi) -> Result<()> {
    let tool = rig.compile_plain("other_tool.c", &["-shared", "-fPIC"])?;
    let job = rig.job(mpi, "hot.c")?.each_rank_under(cmd![].env("LD_PRELOAD", tool));
    ensure_reason(rig, &preloading(rig, &job.command())?, "another PMPI tool")
}

fn hidden_inside(rig: &Rig) -> Result<()> {
    let past_us = ["Init", "Init_thread", "Finalize", "Allreduce", "Sendrecv"]
        .map(|it| format!("-DMPI_{it}=PMPI_{it}"));
    let program = Mpi::Mpich.compile(rig, "hot.c", &past_us.each_ref().map(String::as_str))?;
    let job = rig.job_of(Mpi::Mpich, cmd![program])?;
    ensure_reason(rig, &preloading(rig, &job.command())?, "another PMPI tool")
}

fn background(rig: &Rig) -> Result<()> {
    let script = "(until [ -e over ]; do sleep 0.1; done) >/dev/null 2>&1 &";
    ensure_reason(
        rig,
        &rig.lockstep("run")?.args(["--", "sh", "-c", script]),
        "in the background",
    )?;
    Ok(fs::write(rig.path("over"), "")?)
}

fn cleared(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "hot.c")?.each_rank_under(cmd!["env", "-u", "LD_PRELOAD"]);
    ensure_reason(rig, &preloading(rig, &job.command())?, "LD_PRELOAD was replaced")
}

fn handle(rig: &Rig) -> Result<()> {
    let script = "import ctypes, time
mpi = ctypes.CDLL('libmpich.so.12', ctypes.RTLD_GLOBAL)
mpi.MPI_Init(None, None)
time.sleep(2)
mpi.MPI_Finalize()";
    fs::write(rig.path("handle.py"), script)?;
    let job = rig.job_of(Mpi::Mpich, cmd!["/usr/bin/python3", "handle.py"])?;
    ensure_reason(rig, &preloading(rig, &job.command())?, "through a handle")
}

fn linked_in(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::StaticMpich, "hot.c")?;
    ensure_reason(rig, &preloading(rig, &job.command())?, "linked in")
}

/// With `--export=NONE`, Slurm's tasks have a clean environment, so they look like ranks on another
/// node.
fn srun(rig: &Rig) -> Result<()> {
    let slurm = Slurm::start(rig, 1, &[])?;
    let program = Mpi::Mpich.compile(rig, "hot.c", &[])?;
    let srun = cmd!["srun", "-n2", "--mpi=pmi2", "--export=NONE", program];
    ensure_reason(
        rig,
        &slurm.inside(&rig.lockstep("run")?.arg("--").running(&srun)),
        "ran elsewhere",
    )
}
