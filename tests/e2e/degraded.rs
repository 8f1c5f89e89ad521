//! Without root, BPF or a freezer, Lockstep says so and does what it still can.

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{need_program, need_root, new_cgroup};
use lockstep_tests::{Cmd, Mpi, Output, Products, Rig, Route, Suite, TestAgent, cmd};

use crate::corun::Pair;

/// The phrases by which the fallback to the PMPI library may be announced.
const FALLBACK: &[&str] = &["PMPI library", "liblockstep_pmpi"];

pub fn register(suite: &mut Suite) {
    suite.test("denied_real_time_priority_is_reported", denied_real_time_priority_is_reported);
    suite.test("portable_doctor_names_the_route", doctor_names_the_route);
    suite.test("no_root::run_falls_back", no_root_run_falls_back);
    suite.test("no_root::agent_falls_back", no_root_agent_falls_back);
    suite.test("no_root::corun_uses_signals", no_root_corun_uses_signals);
    suite.test("no_root::ebpf_is_refused", no_root_ebpf_is_refused);
    suite.test("no_root::doctor", no_root_doctor);
    suite.test("no_bpf::run_falls_back", no_bpf_run_falls_back);
    suite.test("no_bpf::ebpf_is_refused", no_bpf_ebpf_is_refused);
    suite.test("no_bpf::doctor", no_bpf_doctor);
    suite.test("no_freezer::corun_uses_signals", no_freezer_corun_uses_signals);
    suite.test("no_freezer::a_named_freezer_is_refused", no_freezer_a_named_freezer_is_refused);
}

fn route_in(doctor: &Output) -> Result<String> {
    let findings: serde_json::Value = serde_json::from_str(&doctor.stdout)?;
    Ok(findings["route"].as_str().context("the doctor names no route")?.into())
}

fn doctor_names_the_route(rig: &Rig) -> Result<()> {
    let doctor = Products::built()?.lockstep("doctor");
    let route = route_in(&rig.run(&doctor.clone().arg("--json"))?)?;
    match Route::announced() {
        Some(announced) => ensure!(route == announced),
        None if Route::best() == Route::Pmpi => ensure!(route == "pmpi"),
        None => ensure!(["multi-uprobe", "classic-uprobe"].contains(&route.as_str()), "{route}"),
    }
    ensure!(rig.run(&doctor)?.stdout.contains(&route));
    rig.ensure_nothing_left()
}

/// Under `CONFIG_RT_GROUP_SCHED`, a new cpu cgroup has no real-time budget. On other kernels,
/// real-time priority is refused only without `CAP_SYS_NICE`.
fn denied_real_time_priority_is_reported(rig: &Rig) -> Result<()> {
    need_root()?;
    let holder = rig.spawn(&cmd!["sleep", "600"])?;
    let (refusing, cause) = match new_cgroup("cpu", holder.pid()) {
        Ok(cgroup) if cgroup.join("cpu.rt_runtime_us").exists() => {
            let enter = format!("echo $$ >{}/cgroup.procs", cgroup.display());
            (cmd![].after(&enter), "CONFIG_RT_GROUP_SCHED")
        }
        _ => (cmd!["prlimit", "--rtprio=0", "setpriv", "--bounding-set=-sys_nice"], "CAP_SYS_NICE"),
    };
    let products = Products::built()?;
    let doctor = rig.run(&refusing.clone().running(&products.lockstep("doctor")))?.stdout;
    let row = doctor.lines().find(|row| row.starts_with("NO  priority"));
    ensure!(row.is_some_and(|row| row.contains(cause)), "{doctor}");
    let run = refusing.running(&products.lockstep("run").arg("true"));
    rig.run(&run)?.succeeded()?.said(&[cause]).map(drop)
}

/// Checks that `run` announces the PMPI library, and counts exactly through it.
fn falls_back(rig: &Rig, run: Cmd, mpi: Mpi) -> Result<()> {
    let job = rig.job(mpi, "ring.c")?;
    let run = run.args(["--report", "report.json", "--"]).running(&job.command());
    rig.run(&run)?.succeeded()?.said(FALLBACK)?;
    let [report] = rig.report()?;
    ensure!(report.probe.as_deref() == Some("pmpi"));
    report.ensure_exact(&job.ledgers()?)
}

/// Checks that `run --probe ebpf` gives the cause, and neither runs the job nor reports.
fn refuses_ebpf(rig: &Rig, run: Cmd, cause: &[&str]) -> Result<()> {
    let run = run.args(["--probe", "ebpf", "--report", "report.json", "--", "touch", "ran"]);
    rig.run(&run)?.failed()?.said(cause)?;
    ensure!(!rig.path("ran").exists() && !rig.path("report.json").exists());
    Ok(())
}

fn gangs_by_signals(rig: &Rig, corun: Cmd) -> Result<()> {
    let pair = Pair::new(rig, Mpi::Mpich, "pause")?;
    let corun = corun.args(["--policy", "gang", "--report", "report.json"]);
    let corun = rig.spawn(&corun.args(pair.commands()))?;
    ensure!(pair.release_once_frozen()? == "signal");
    corun.wait()?.succeeded()?.said(&["signal", "SIGSTOP"])?;
    let reports = pair.ensure_exact()?;
    ensure!(reports.iter().flat_map(|job| &job.ranks).any(|rank| rank.frozen_s > 0.0));
    rig.ensure_nothing_left()
}

fn no_root_run_falls_back(rig: &Rig) -> Result<()> {
    falls_back(rig, Products::unprivileged(rig)?.lockstep("run"), Mpi::OpenMpi)
}

fn no_root_agent_falls_back(rig: &Rig) -> Result<()> {
    let products = Products::unprivileged(rig)?;
    let agent = TestAgent::start_with(rig, &products, Route::Pmpi, &[])?;
    ensure!(agent.process.stderr().to_lowercase().contains("pmpi"), "it does not say so");
    let job = rig.job(Mpi::Mpich, "ring.c")?;
    rig.run(&products.as_user(&agent.visible(job.command())))?.succeeded()?;
    agent.ensure_exact(&[&job])
}

fn no_root_corun_uses_signals(rig: &Rig) -> Result<()> {
    // The test needs `nobody` inside root's cgroup. An ordinary user's own cgroup may be delegated,
    // and then the cgroup freezer would work.
    need_root()?;
    gangs_by_signals(rig, Products::unprivileged(rig)?.lockstep("corun"))
}

fn no_root_ebpf_is_refused(rig: &Rig) -> Result<()> {
    refuses_ebpf(rig, Products::unprivileged(rig)?.lockstep("run"), &["root", "sudo"])
}

fn no_root_doctor(rig: &Rig) -> Result<()> {
    let doctor = Products::unprivileged(rig)?.lockstep("doctor");
    ensure!(route_in(&rig.run(&doctor.clone().arg("--json"))?)? == "pmpi");
    let advice = rig.run(&doctor)?.stdout;
    ensure!(advice.contains("root") || advice.contains("sudo"), "it gives no fix");
    Ok(())
}

fn without_bpf(rig: &Rig, subcommand: &str) -> Result<Cmd> {
    let confine = cmd![rig.compile_plain("confine.c", &[])?, "no-bpf"];
    Ok(confine.running(&Products::built()?.lockstep(subcommand)))
}

fn no_bpf_run_falls_back(rig: &Rig) -> Result<()> {
    falls_back(rig, without_bpf(rig, "run")?, Mpi::Mpich)
}

fn no_bpf_ebpf_is_refused(rig: &Rig) -> Result<()> {
    refuses_ebpf(rig, without_bpf(rig, "run")?, &["BPF"])
}

fn no_bpf_doctor(rig: &Rig) -> Result<()> {
    let expected = if need_root().is_ok() { "sample" } else { "pmpi" };
    ensure!(route_in(&rig.run(&without_bpf(rig, "doctor")?.arg("--json"))?)? == expected);
    Ok(())
}

/// `corun` in a private mount namespace that has no cgroup file systems.
fn without_freezer() -> Result<Cmd> {
    need_root()?;
    need_program("unshare")?;
    let corun = Products::built()?.lockstep("corun").after("umount --lazy /sys/fs/cgroup");
    Ok(cmd!["unshare", "--mount", "--propagation", "private"].running(&corun))
}

fn no_freezer_corun_uses_signals(rig: &Rig) -> Result<()> {
    gangs_by_signals(rig, without_freezer()?)
}

fn no_freezer_a_named_freezer_is_refused(rig: &Rig) -> Result<()> {
    for freezer in ["v2", "v1"] {
        let corun = without_freezer()?.args(["--freezer", freezer, "touch ran", "true"]);
        rig.run(&corun)?.failed()?.said(&["freezer"])?;
        ensure!(!rig.path("ran").exists());
    }
    Ok(())
}
