//! `lockstep pilot`, as an ordinary user: under a real Slurm, from a PBS node file, and alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use lockstep_tests::{Cmd, Mpi, Products, Rig, Slurm, Suite, cmd, host};
use nix::sys::signal::Signal;

pub fn register(suite: &mut Suite) {
    suite.test("cut_off_twice_and_finished", cut_off_twice_and_finished);
    suite.test("a_script_submits_mpi_jobs", a_script_submits_mpi_jobs);
    suite.test("pbs_node_file", pbs_node_file);
    suite.test("waiting_jobs_pass_to_the_next", waiting_jobs_pass_to_the_next);
}

const UNFINISHED: i32 = 75;

fn program(rig: &Rig, name: &str, text: &str) -> Result<()> {
    fs::write(rig.path(name), format!("#!/bin/sh\n{text}\n"))?;
    Ok(fs::set_permissions(rig.path(name), Permissions::from_mode(0o755))?)
}

fn lines(rig: &Rig, name: &str) -> Vec<String> {
    let mut lines: Vec<_> = rig.read(name).unwrap_or_default().lines().map(String::from).collect();
    lines.sort();
    lines
}

fn wait_for_lines(rig: &Rig, name: &str, count: usize) -> Result<()> {
    rig.eventually(|| {
        let lines = lines(rig, name);
        ensure!(lines.len() == count, "{name} has {lines:?}");
        Ok(())
    })
}

/// Nine tasks on two cores. Each pilot has tickets for three to finish; the others hang.
fn cut_off_twice_and_finished(rig: &Rig) -> Result<()> {
    let products = Products::unprivileged(rig)?;
    let slurm = Slurm::start(rig, 2, &[])?;
    program(
        rig,
        "task",
        r#"
        echo "$1" >> started
        for ticket in $(seq "$(cat tickets)"); do
            mkdir "ticket$ticket" && exec echo "$1 $PREPARED $(id -u)" >> finished
        done
        exec sleep 1000"#,
    )?;
    let task = |task: u32| format!("t{task} 1 1 t{task}\n");
    fs::write(rig.path("commands"), (0..9).map(task).collect::<String>())?;
    fs::write(
        rig.path("resource_rig.json"),
        r#"{"rig": {
        "resource": {"lrms": "slurm", "cores_per_node": 1},
        "bootstrap": {"pre_bootstrap_0": ["export PREPARED=yes"]}}}"#,
    )?;
    let pilot = |tickets: u32| {
        fs::write(rig.path("tickets"), tickets.to_string())?;
        let flags = "--config resource_rig.json --site rig --nodes 2 --time 1h --margin 5m";
        let farm = "farm --mode onecore ./task commands out";
        slurm.run(&products.lockstep("pilot").args(flags.split(' ')).args(farm.split(' ')))
    };
    let ensure_exit = |job: &str, code| {
        let record = slurm.run(&cmd!["scontrol", "show", "job", job])?;
        ensure!(record.contains(&format!(" ExitCode={code}:0")), "{record}\n{}", slurm.output(job));
        Ok(())
    };

    let first = pilot(3)?;
    wait_for_lines(rig, "started", 3 + 2)?;
    slurm.run(&cmd!["scontrol", "update", format!("JobId={first}"), "TimeLimit=4"])?;
    slurm.run(&cmd!["scancel", "--batch", "--signal=CONT", first])?;
    slurm.wait_for(&first, "FAILED")?;
    ensure_exit(&first, UNFINISHED)?;
    ensure!(slurm.output(&first).contains("stopping before the time limit"));
    ensure!(lines(rig, "finished").len() == 3);

    let second = pilot(6)?;
    wait_for_lines(rig, "started", 5 + 3 + 2)?;
    slurm.run(&cmd!["scancel", second])?;
    slurm.wait_for(&second, "CANCELLED")?;

    slurm.wait_for(&pilot(9)?, "COMPLETED")?;
    let each_once: Vec<_> = (0..9).map(|task| format!("t{task} yes 65534")).collect();
    ensure!(lines(rig, "finished") == each_once, "finished: {:?}", lines(rig, "finished"));
    slurm.wait_until_idle()
}

fn a_script_submits_mpi_jobs(rig: &Rig) -> Result<()> {
    let products = Products::unprivileged(rig)?;
    let slurm = Slurm::start(rig, 1, &[])?;
    // Submit through `srun`, as from a login node. That gives each job the variables of a Slurm
    // step.
    let srun = "srun --jobid=$LOCKSTEP_PILOT --overlap -N1 -n1";
    let mut script = String::from("set -e\n");
    for mpi in Mpi::BOTH {
        let ring = mpi.compile(rig, "ring.c", &[])?;
        script += &format!(
            "job=$(JOB={mpi} {srun} bin/lockstep submit -n 2 -- {ring})
             bin/lockstep wait $job
             bin/lockstep report $job --report {mpi}.json\n"
        );
    }
    program(rig, "work", &script)?;
    let sbatch = cmd!["sbatch", "--parsable", "--exclusive", "--wrap", "bin/lockstep pilot ./work"];
    slurm.wait_for(&slurm.run(&products.as_user(&sbatch))?, "COMPLETED")?;
    for mpi in Mpi::BOTH {
        let [report] =
            lockstep_tests::ReportFile::read(rig, &format!("{mpi}.json"))?.into_jobs()?;
        report.ensure_exact(&rig.job(mpi, "ring.c")?.named(mpi.to_string()).ledgers()?)?;
    }
    Ok(())
}

/// Both hosts are this machine, in a network of the test's own.
fn pbs_node_file(rig: &Rig) -> Result<()> {
    host::need_root()?;
    host::need_program("ip")?;
    let products = Products::unprivileged(rig)?;
    fs::write(rig.path("nodes"), "localhost\r\nfar\r\n")?;
    fs::write(
        rig.path("agent.json"),
        r#"{"config": {"standard": {"task_launch_method": "./rsh"}}}"#,
    )?;
    program(rig, "rsh", r#"echo "$1" >> reached; shift; exec sh -c "$*""#)?;
    let pilot = (products.lockstep("pilot").args([
        "--config",
        "agent.json",
        "bin/lockstep",
        "nodes",
        "--json",
    ]))
    .env("PBS_NODEFILE", "nodes")
    .env("NCPUS", 1);
    let isolated =
        cmd!["unshare", "-nu"].running(&pilot.after("hostname localhost; ip link set lo up"));
    let listing: serde_json::Value =
        serde_json::from_str(&rig.run(&isolated)?.succeeded()?.stdout)?;
    let nodes = listing["nodes"].as_array().into_iter().flatten();
    let nodes: Vec<_> = nodes.map(|node| format!("{} {}", node["name"], node["cores"])).collect();
    ensure!(nodes == [r#""far" 1"#, r#""localhost" 1"#], "{listing}");
    ensure!(lines(rig, "reached") == ["far"]);
    rig.ensure_nothing_left()
}

fn waiting_jobs_pass_to_the_next(rig: &Rig) -> Result<()> {
    let products = Products::unprivileged(rig)?;
    let pilot = || products.lockstep("pilot").args(["--dir", "queue"]);
    let submit = |script: &str| -> Cmd {
        (products.lockstep("submit").args(["--exclusive", "--", "sh", "-c", script]))
            .env("LOCKSTEP_STATE_DIR", "queue")
    };
    let first = rig.spawn(&pilot())?;
    rig.eventually(|| first.stderr().find("pilot ready").ok_or(anyhow::anyhow!("not ready")))?;
    rig.run(&pilot())?.exited(125)?.said(&["another pilot is running"])?;
    rig.run(&submit("echo one >> ran; exec sleep 1000"))?.succeeded()?;
    wait_for_lines(rig, "ran", 1)?;
    rig.run(&submit("echo two >> ran"))?.succeeded()?;
    first.signal(Signal::SIGTERM)?;
    first.wait()?.exited(UNFINISHED)?;
    rig.ensure_nothing_left()?;
    ensure!(lines(rig, "ran") == ["one"]);

    rig.run(&pilot().arg("true"))?.succeeded()?;
    ensure!(lines(rig, "ran") == ["one", "two"]);
    rig.ensure_nothing_left()
}
