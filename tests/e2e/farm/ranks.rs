//! The modes of `lockstep farm` whose tasks use MPI.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use lockstep_tests::cluster::{TestCluster, USERS};
use lockstep_tests::{Cmd, Mpi, Rig, Suite};
use nix::sys::signal::Signal;

use super::support::{ensure_tasks, ensure_words, farm, need_two_cpus, summary};

pub fn register(suite: &mut Suite) {
    for mpi in Mpi::BOTH {
        suite.test(format!("{mpi}::programs_get_their_own_cores"), move |rig| programs(rig, mpi));
        suite.test(format!("{mpi}::split_survives_crashes"), move |rig| crashes(rig, mpi));
        suite.test(format!("{mpi}::split_under_mpirun"), move |rig| under_mpirun(rig, mpi));
        suite.test(format!("{mpi}::hung_ranks_are_ended"), move |rig| hangs(rig, mpi));
        suite.test(format!("{mpi}::across_a_cluster"), move |rig| cluster(rig, mpi));
    }
    for mpi in [Mpi::OpenMpi5, Mpi::Mpich5Abi, Mpi::Intel] {
        suite.test(format!("{mpi}::split"), move |rig| other_mpi(rig, mpi));
    }
    suite.test("a_library_without_an_entry_point_is_refused", no_entry_point);
}

pub fn library(rig: &Rig, mpi: Mpi, entry_point: &str) -> Result<String> {
    mpi.compile(rig, "task.c", &["-shared", "-fPIC", &format!("-DENTRY={entry_point}")])
}

fn split_farm(rig: &Rig, mpi: Mpi, tasks: &str) -> Result<Cmd> {
    farm(rig, &["--mode", "split", "--cores", "2"], &library(rig, mpi, "dll_main")?, tasks)
}

/// What the ranks of a task printed for a `key`.
pub fn values(rig: &Rig, id: &str, key: &str) -> Result<BTreeSet<String>> {
    let log = rig.read(&format!("out/per_job_logs/{id}_out.txt"))?;
    let pairs = log.split_whitespace().filter_map(|word| word.split_once('='));
    Ok(pairs.filter(|pair| pair.0 == key).map(|pair| pair.1.to_owned()).collect())
}

/// Checks that the first task, `skew`, had two ranks on two CPUs, of which one mostly waited.
fn ensure_skewed_pair(rig: &Rig) -> Result<()> {
    ensure!(values(rig, "skew", "sum")?.iter().eq(["2"]));
    ensure!(values(rig, "skew", "cpu")?.len() == 2, "the ranks share a CPU");
    let errors = rig.read("out/per_job_logs/skew_err.txt")?;
    ensure!(errors.matches("error output").count() == 2 && !errors.contains("lockstep"), errors);
    let balance = summary(rig)?["tasks"][0]["efficiency"]["load_balance"].as_f64();
    ensure!((0.5..0.9).contains(&balance.context("no efficiency")?), "it is {balance:?}");
    Ok(())
}

/// The farm infers the mode and the launcher from the program. A batch job's variables must not
/// mislead it.
fn programs(rig: &Rig, mpi: Mpi) -> Result<()> {
    need_two_cpus()?;
    let tasks = "skew 2 1 skew\na 1 1\nb 1 1 fail\n";
    let farm = farm(rig, &["--cores", "2"], &mpi.compile(rig, "task.c", &[])?, tasks)?;
    let farm = farm.env("SLURM_JOBID", 1).env("SLURM_NODELIST", "localhost");
    rig.run(&farm.env("SLURM_TASKS_PER_NODE", 1))?.exited(1)?;
    ensure_tasks(rig, "exit_code", "[0, 0, 3]")?;
    ensure_skewed_pair(rig)?;
    ensure!(values(rig, "a", "cpu")?.is_disjoint(&values(rig, "b", "cpu")?));
    rig.ensure_nothing_left()
}

fn crashes(rig: &Rig, mpi: Mpi) -> Result<()> {
    need_two_cpus()?;
    let tasks = "skew 2 9 skew\nfail 2 8 fail\ncrash 2 7 crash\nexit 2 6 exit\nlast 2 5\n";
    rig.run(&split_farm(rig, mpi, tasks)?.after("ulimit -c 0"))?.exited(1)?;
    ensure_words(rig, "out/checkpoint_commands.txt", "last skew")?;
    ensure_words(rig, "out/failed_commands.txt", "crash exit fail")?;
    ensure_skewed_pair(rig)?;
    ensure!(rig.read("out/per_job_logs/fail_out.txt")?.starts_with("mpi-scheduler fail\n"));
    ensure!(values(rig, "crash", "pid")? == values(rig, "skew", "pid")?, "ranks were not reused");
    ensure!(values(rig, "crash", "calls")?.iter().eq(["1"]), "static variables were kept");
    rig.ensure_nothing_left()
}

/// The farm itself is started by `mpirun`, as scripts written for MPIScheduler do.
fn under_mpirun(rig: &Rig, mpi: Mpi) -> Result<()> {
    need_two_cpus()?;
    let library = library(rig, mpi, "exportable_main")?;
    let farm = farm(rig, &["--split-scheduler", "2"], &library, "skew 2 1 skew\n")?;
    rig.run(&mpi.launcher(rig)?.running(&farm))?.succeeded()?;
    ensure_skewed_pair(rig)?;
    rig.ensure_nothing_left()
}

fn hangs(rig: &Rig, mpi: Mpi) -> Result<()> {
    rig.run(&split_farm(rig, mpi, "a 2 1 hang\n")?.args(["--timeout", "100ms"]))?.exited(1)?;
    ensure_tasks(rig, "status", r#"["timeout"]"#)?;
    rig.ensure_nothing_left()?;

    let program = mpi.compile(rig, "task.c", &[])?;
    let running = rig.spawn(&farm(rig, &["--cores", "2"], &program, "b 2 1 hang\n")?)?;
    rig.eventually(|| (values(rig, "b", "pid")?.len() == 2).then_some(()).context("no ranks"))?;
    running.signal(Signal::SIGKILL)?;
    running.wait()?;
    rig.ensure_nothing_left()
}

/// Four nodes of one core, so each task spans two nodes, and the second task has no rank on the
/// job's first node.
fn cluster(rig: &Rig, mpi: Mpi) -> Result<()> {
    let cluster = TestCluster::start(rig, 4, &[])?;
    std::fs::write(rig.path("tasks"), "a 2 1\nb 2 1\n")?;
    let lockstep = rig.path("bin/lockstep").display().to_string();
    let runs = [
        ("mpi", mpi.compile(rig, "task.c", &[])?, &["-n", "4", "--once"][..]),
        ("split", library(rig, mpi, "dll_main")?, &["-N", "4"]),
    ];
    for (mode, program, flags) in runs {
        // Over TCP, MPICH 4.0 can hang in `MPI_Finalize`.
        let farm = ["env", "UCX_TLS=posix,self", &lockstep, "farm", "--mode", mode];
        let command = [&farm[..], &[&program, "tasks", "out"]].concat();
        cluster.finish(&cluster.submit(USERS[0], "farm", flags, &command)?)?;
        ensure_tasks(rig, "hosts", r#"[["n1", "n2"], ["n3", "n4"]]"#)?;
        ensure!(values(rig, "b", "host")?.iter().eq(["n3", "n4"]));
        ensure!(values(rig, "b", "sum")?.iter().eq(["2"]));
        ensure!(summary(rig)?["tasks"][1]["efficiency"].is_object());
        std::fs::remove_dir_all(rig.path("out"))?;
    }
    cluster.shut_down()
}

fn other_mpi(rig: &Rig, mpi: Mpi) -> Result<()> {
    need_two_cpus()?;
    let mut farm = split_farm(rig, mpi, "skew 2 1 skew\n")?;
    // The farm finds the other MPIs' launchers beside their libraries.
    if mpi == Mpi::Intel {
        farm = farm.arg("--mpirun").running(&mpi.tool("mpiexec")?);
    }
    rig.run(&mpi.with_libraries(rig, farm)?)?.succeeded()?;
    ensure_skewed_pair(rig)
}

fn no_entry_point(rig: &Rig) -> Result<()> {
    let farm = farm(rig, &["--mode", "split"], &library(rig, Mpi::Mpich, "other")?, "a 1 1\n")?;
    rig.run(&farm)?.exited(125)?.said(&["neither dll_main nor exportable_main"])?;
    rig.ensure_nothing_left()
}
