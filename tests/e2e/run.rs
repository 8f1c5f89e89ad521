//! `lockstep run` as a command: what passes through, what it prints, and what it refuses.

use anyhow::{Context, Result, ensure};
use lockstep_tests::{Mpi, Products, Rig, Route, Suite, cmd};

pub fn register(suite: &mut Suite) {
    suite.test("stdio_and_exit_code_pass_through", stdio_and_exit_code_pass_through);
    suite.test("a_signal_gives_128_plus_its_number", a_signal_gives_128_plus_its_number);
    suite.test("a_failing_job_gets_its_report", a_failing_job_gets_its_report);
    suite.test("ctrl_c_still_gives_a_report", ctrl_c_still_gives_a_report);
    suite.test("ebpf_preloads_nothing", ebpf_preloads_nothing);
    for route in Route::BOTH {
        suite.test(format!("efficiencies::{route}"), move |rig| efficiencies(rig, route));
        suite.test(format!("not_mpi::{route}"), move |rig| not_mpi(rig, route));
    }
    suite.test("missing_command", missing_command);
    suite.test("bad_flags", bad_flags);
    suite.test("bad_report_paths", bad_report_paths);
}

fn stdio_and_exit_code_pass_through(rig: &Rig) -> Result<()> {
    let run = rig.lockstep("run")?.args(["--", "sh", "-c", "cat; echo complaint >&2; exit 42"]);
    let output = rig.run(&cmd!["sh", "-c", format!("echo input | {run}")])?;
    ensure!(output.exited(42)?.said(&["complaint"])?.stdout == "input\n");
    Ok(())
}

fn a_signal_gives_128_plus_its_number(rig: &Rig) -> Result<()> {
    let (output, _) = rig.observe_with(Route::best(), &[], &cmd!["sh", "-c", "kill -KILL $$"])?;
    output.exited(137).map(drop)
}

fn a_failing_job_gets_its_report(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "ring.c")?.arg("fail");
    let (output, report) = rig.observe_with(Route::best(), &[], &job.command())?;
    output.exited(3)?;
    ensure!(report.name == "ring");
    report.ensure_exact(&job.ledgers()?)
}

fn ctrl_c_still_gives_a_report(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::OpenMpi, "ring.c")?.arg("pause");
    let run = rig.spawn(&rig.lockstep("run")?.arg("--").running(&job.command()))?;
    let ledgers = job.wait_until_paused()?;
    run.press_ctrl_c()?;
    run.wait()?.failed()?;
    let [report] = rig.report()?;
    for (rank, ledger) in report.with_ledgers(&ledgers)? {
        ensure!(rank.call("MPI_Send")?.count == ledger.count("MPI_Send"));
        ensure!(!rank.finalized);
    }
    rig.ensure_nothing_left()
}

fn ebpf_preloads_nothing(rig: &Rig) -> Result<()> {
    let (output, _) = rig.observe_with(Route::Ebpf, &[], &cmd!["env"])?;
    ensure!(output.stdout.contains("PATH=") && !output.stdout.contains("LD_PRELOAD"));
    Ok(())
}

/// One rank works and the other waits, so the load balance is a half however busy the machine is.
fn efficiencies(rig: &Rig, route: Route) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "steps.c")?.arg("skewed");
    let (output, report) = rig.observe_with(route, &[], &job.command())?;
    let output = output.succeeded()?.said(&["MPI_Allreduce"])?.said(&["load balance"])?;
    ensure!(output.stdout.is_empty(), "the summary belongs on standard error");

    let ledgers = job.ledgers()?;
    let (mut useful, mut running) = (Vec::new(), 0.0_f64);
    for (rank, ledger) in report.with_ledgers(&ledgers)? {
        let own_share = ledger.fact("mpi_s")? / ledger.fact("wall_s")?;
        ensure!((rank.mpi_s / rank.wall_s - own_share).abs() < 0.15, "{own_share} vs {rank:?}");
        useful.push(rank.running_s() - rank.mpi_s);
        running = running.max(rank.running_s());
    }
    let most = useful[0].max(useful[1]);
    let pop = report.efficiency.context("no efficiencies")?;
    ensure!((pop.load_balance - (useful[0] + useful[1]) / 2.0 / most).abs() < 0.001);
    ensure!((pop.communication - most / running).abs() < 0.001);
    ensure!((pop.parallel - pop.load_balance * pop.communication).abs() < 0.001);
    ensure!(pop.load_balance < 0.65);
    Ok(())
}

fn not_mpi(rig: &Rig, route: Route) -> Result<()> {
    let (output, report) = rig.observe_with(route, &[], &cmd!["echo", "hello"])?;
    let output = output.succeeded()?.said(&["no MPI", "not an MPI"])?;
    ensure!(output.stdout == "hello\n");
    ensure!(report.ranks.is_empty() && report.overhead.is_none(), "a report of zeros: {report:?}");
    Ok(())
}

fn missing_command(rig: &Rig) -> Result<()> {
    let run = Products::built()?.lockstep("run").arg("--");
    rig.run(&run.clone().arg("no-such-program"))?.exited(127)?.said(&["no-such-program"])?;
    std::fs::write(rig.path("plain-file"), "")?;
    rig.run(&run.arg("./plain-file"))?.exited(126)?.said(&["plain-file"]).map(drop)
}

fn bad_flags(rig: &Rig) -> Result<()> {
    let products = Products::built()?;
    let refused = [
        ("run", "--probe", "psychic"),
        ("run", "--budget", "0%"),
        ("run", "--budget", "lots"),
        ("corun", "--policy", "lottery"),
        ("corun", "--slice", "0"),
        ("corun", "--slice", "soon"),
        ("corun", "--freezer", "v3"),
    ];
    for (subcommand, flag, value) in refused {
        let command = products.lockstep(subcommand).args([flag, value, "--", "true", "true"]);
        rig.run(&command)?.exited(2)?.said(&[flag])?;
    }
    for subcommand in ["run", "corun"] {
        rig.run(&products.lockstep(subcommand))?.exited(2)?.said(&["usage"])?;
    }
    Ok(())
}

/// A bad report path must be refused before the job starts, not after a day's run.
fn bad_report_paths(rig: &Rig) -> Result<()> {
    std::fs::create_dir(rig.path("directory.json"))?;
    for path in ["missing/report.json", "report.docx", "directory.json"] {
        let run = Products::built()?.lockstep("run").args(["--report", path, "--", "touch", "ran"]);
        rig.run(&run)?.failed()?.said(&[path])?;
        ensure!(!rig.path("ran").exists(), "the job ran although {path} cannot be written");
    }
    Ok(())
}
