//! Whatever Lockstep does to a Slurm job, its processes stay in Slurm's cgroups and `scancel` ends them.

use std::fs;

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{descendants, frozen_by};
use lockstep_tests::{Cmd, Mpi, Products, Rig, Slurm, Suite, TestJob, cmd};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub fn register(suite: &mut Suite) {
    for layout in ["v1", "hybrid"] {
        suite.test(format!("an_adopted_job::{layout}"), move |rig| adopted(rig, layout));
        suite.test(format!("roots_corun::{layout}"), move |rig| corun(rig, layout));
        suite.test(format!("roots_pilot::{layout}"), move |rig| pilot(rig, layout));
    }
}

fn start<'rig>(rig: &'rig Rig, layout: &str) -> Result<Slurm<'rig>> {
    let slurm = Slurm::start(rig, 2, &[])?;
    if layout == "v1" {
        slurm.run(&cmd!["umount", "--all", "--types", "cgroup2"])?;
    }
    Ok(slurm)
}

/// Removes Slurm's variables, so that Lockstep can recognise the job only by its cgroups.
fn without_slurms_variables(command: &Cmd) -> Cmd {
    command.after("unset $(env | grep -o '^SLURM[A-Z_]*')")
}

fn ensure_cancelled(rig: &Rig, slurm: &Slurm, id: &str, ranks: &[Pid]) -> Result<()> {
    let own = fs::read_to_string("/proc/self/cgroup")?;
    for pid in ranks {
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        let last = |start: &str| cgroups.lines().find(|it| it.contains(start))?.rsplit('/').next();
        ensure!(last(":freezer:").is_some_and(|name| name.starts_with("step_")), "{cgroups}");
        let mut elsewhere = cgroups.lines().filter(|line| !line.contains(":freezer:"));
        ensure!(elsewhere.all(|line| own.lines().any(|it| it == line)), "{cgroups}");
    }
    slurm.run(&cmd!["scancel", id])?;
    rig.until(|| Ok(!descendants().iter().any(|pid| ranks.contains(pid))))?;
    slurm.wait_until_idle()
}

fn adopted(rig: &Rig, layout: &str) -> Result<()> {
    let (slurm, products) = (start(rig, layout)?, Products::built()?);
    let inside = |command: Cmd| slurm.inside(&command.env("LOCKSTEP_STATE_DIR", "state"));
    let lockstep = |words: &[&str]| rig.run(&inside(products.lockstep(words[0]).args(&words[1..])));
    lockstep(&["keygen", "key"])?.succeeded()?;
    rig.spawn(&inside(products.lockstep("serve").args(["--key", "key", "--listen", "127.0.0.1"])))?;
    let agent = products.node_agent().args(["-a", "127.0.0.1", "--key", "key", "--under"]);
    let agent = rig.spawn(&inside(agent.arg(std::process::id())))?;
    rig.until(|| Ok(agent.stderr().contains("serving metrics")))?;

    let job =
        rig.job(Mpi::Mpich, "heartbeat.c")?.each_rank_under(without_slurms_variables(&cmd![]));
    let job =
        job.launched_by(cmd!["srun", "-N2", "-n2", "--mpi=pmi2"].env("UCX_TLS", "posix,self"));
    rig.spawn(&slurm.inside(&job.command()))?;
    job.wait_until_paused()?;
    let ranks = job.pids()?;
    // Each node's step has its own launcher, so an agent that sees both may list two jobs.
    rig.eventually(|| {
        for id in ["1", "2"] {
            lockstep(&["adopt", id])?;
            lockstep(&["suspend", id])?;
        }
        ensure!(ranks.map(frozen_by) == [Some("signal"); 2], "the ranks are not held");
        Ok(())
    })?;
    // Send `SIGCONT`, as `scontrol resume` does. The agent must stop the ranks again.
    ranks.iter().try_for_each(|&pid| kill(pid, Signal::SIGCONT))?;
    rig.until(|| Ok(ranks.map(frozen_by) == [Some("signal"); 2]))?;
    ensure_cancelled(rig, &slurm, "1", &ranks)
}

fn ranks_of(jobs: &[TestJob]) -> Result<Vec<Pid>> {
    jobs.iter().try_for_each(|job| job.wait_until_paused().map(drop))?;
    Ok(jobs.iter().map(TestJob::pids).collect::<Result<Vec<_>>>()?.concat())
}

fn corun(rig: &Rig, layout: &str) -> Result<()> {
    let slurm = start(rig, layout)?;
    let job = rig.job(Mpi::Mpich, "heartbeat.c")?;
    let jobs = [job.named("a"), job.named("b")];
    let corun = |freezer: &str| {
        let corun = rig.lockstep("corun")?.args(["--policy", "gang", "--freezer", freezer]);
        anyhow::Ok(without_slurms_variables(&corun.args(jobs.iter().map(TestJob::command))))
    };
    let srun = || cmd!["srun", "-n1", "-c2", "--mpi=none"];
    let refused = rig.run(&slurm.inside(&srun().running(&corun("v1")?)))?;
    refused.exited(125)?.said(&["must stay in Slurm's cgroups"])?;
    let doctor = slurm.run(&srun().running(&Products::built()?.lockstep("doctor")))?;
    ensure!(doctor.contains("none is needed") && !doctor.contains("systemd-run"), "{doctor}");

    let id = slurm.run(&cmd!["sbatch", "--parsable", "-c2", "--wrap", corun("auto")?])?;
    let ranks = ranks_of(&jobs)?;
    rig.eventually(|| ranks.iter().find_map(|&pid| frozen_by(pid)).context("none is held"))?;
    ensure_cancelled(rig, &slurm, &id, &ranks)
}

/// The pilot's agents run as root here, so they could move each job into cgroups of their own. They
/// must not.
fn pilot(rig: &Rig, layout: &str) -> Result<()> {
    let (slurm, products) = (start(rig, layout)?, Products::built()?);
    let program = Mpi::Mpich.compile(rig, "heartbeat.c", &[])?;
    let submit = products.lockstep("submit").args(["-n", "2", "--mem", "1G", "--", &program]);
    let pilot =
        products.lockstep("pilot").args(["--site", "slurm", "--nodes", "2", "--time", "10m"]);
    let id = slurm.run(&pilot.running(&submit).env("JOB", "job").env("UCX_TLS", "posix,self"))?;
    let ranks = ranks_of(&[rig.job(Mpi::Mpich, "heartbeat.c")?])?;
    ensure_cancelled(rig, &slurm, &id, &ranks)
}
