//! `lockstep run` reports the same counts and bytes as the program's own ledger.

use anyhow::{Result, ensure};
use lockstep_tests::metrics::CALLS;
use lockstep_tests::{Mpi, Rig, Route, Suite, TestAgent, cmd, each_mpi_and_route};

pub fn register(suite: &mut Suite) {
    for mpi in Mpi::BOTH {
        suite.test(format!("portable_common_calls::{mpi}"), move |rig| common_calls(rig, mpi));
    }
    suite.test("portable_threads", |rig| threads(rig, Mpi::Mpich, Route::best()));
    // Debian 13's MPICH 4.2.1 often exits with 0 after a rank was killed.
    suite.test("portable_killed_rank", |rig| killed_rank(rig, Mpi::OpenMpi, Route::best()));
    for (mpi, route) in each_mpi_and_route() {
        let mut test = |name: &str, body: fn(&Rig, Mpi, Route) -> Result<()>| {
            suite.test(format!("{name}::{mpi}::{route}"), move |rig| body(rig, mpi, route));
        };
        test("every_family", every_family);
        test("threads", threads);
        test("thread_churn", thread_churn);
        test("threads_share_their_mpi_time", threads_share_their_mpi_time);
        test("killed_rank", killed_rank);
        test("abort", abort);
        test("script_with_two_mpiruns", script_with_two_mpiruns);
    }
}

fn common_calls(rig: &Rig, mpi: Mpi) -> Result<()> {
    let job = rig.job(mpi, "ring.c")?;
    rig.run(&rig.lockstep("run")?.arg("--").running(&job.command()))?.succeeded()?;
    let [report] = rig.report()?;
    ensure!(report.probe == Some(Route::best().to_string()));
    report.ensure_exact(&job.ledgers()?)
}

fn every_family(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let job = rig.job(mpi, "families.c")?;
    let report = rig.observe(route, &job.command())?;
    let ledgers = job.ledgers()?;
    report.ensure_exact(&ledgers)?;
    ensure!(
        mpi != Mpi::Mpich || ledgers[0].count("MPI_Bcast_c") == 1,
        "no large counts were tried"
    );
    for rank in &report.ranks {
        ensure!(rank.finalized);
        let calls: u64 = rank.calls.values().map(|call| call.count).sum();
        let durations = rank.histograms.values().flat_map(|kind| &kind.duration_ns);
        ensure!(durations.map(|bucket| bucket.count).sum::<u64>() == calls);
        let in_calls: f64 = rank.calls.values().map(|call| call.time_s).sum();
        ensure!((in_calls - rank.mpi_s).abs() < 0.001, "{in_calls} s in calls of {}", rank.mpi_s);
    }
    Ok(())
}

fn threads(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let job = rig.job(mpi, "threads.c")?;
    rig.observe(route, &job.command())?.ensure_exact(&job.ledgers()?)
}

/// A thread's slot is freed once the agent has read it, so each wave of threads waits for that.
fn thread_churn(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    // The calls of both ranks before the first wave, and in each wave.
    const CALLS_A_STEP: f64 = 200.0;
    let agent = TestAgent::start(rig, route)?;
    let job = rig.job(mpi, "threads.c")?.arg("churn");
    let launcher = rig.spawn(&agent.visible(job.command()))?;
    for wave in 0..6 {
        rig.eventually(|| {
            let metrics = agent.metrics()?;
            let swaps = metrics.named(CALLS).filter(|it| it.label("function") == "MPI_Sendrecv");
            let swaps: f64 = swaps.map(|sample| sample.value).sum();
            ensure!(swaps == CALLS_A_STEP * f64::from(wave + 1), "{swaps} before wave {wave}");
            Ok(())
        })?;
        std::fs::write(rig.path(format!("wave.{wave}")), "")?;
    }
    launcher.wait()?.succeeded()?;
    agent.ensure_exact(&[&job])
}

/// Four threads wait through the same second: four seconds of calls, but one of MPI time.
fn threads_share_their_mpi_time(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let job = rig.job(mpi, "threads.c")?.arg("overlap");
    let report = rig.observe(route, &job.command())?;
    let ledgers = job.ledgers()?;
    let (waiter, ledger) = report.with_ledgers(&ledgers)?[0];
    let own_mpi_s = ledger.fact("mpi_s")?;
    ensure!(waiter.mpi_s > 0.75 * own_mpi_s);
    ensure!(waiter.mpi_s < 1.05 * own_mpi_s);
    ensure!(waiter.call("MPI_Recv")?.time_s > 2.0 * waiter.mpi_s);
    Ok(())
}

fn killed_rank(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let job = rig.job(mpi, "ring.c")?.arg("kill");
    let (output, report) = rig.observe_with(route, &[], &job.command())?;
    output.failed()?;
    ensure!(report.ranks.get(1).is_some_and(|killed| !killed.finalized));
    report.ensure_exact(&job.ledgers()?)
}

fn abort(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let job = rig.job(mpi, "ring.c")?.arg("abort");
    let (output, report) = rig.observe_with(route, &[], &job.command())?;
    output.failed()?;
    ensure!(report.ranks.get(1).is_some_and(|aborted| aborted.finalized));
    report.ensure_exact(&job.ledgers()?)
}

fn script_with_two_mpiruns(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let first = rig.job(mpi, "ring.c")?;
    let second = first.named("second").arg("long");
    let script = format!("{} && {}", first.command(), second.command());
    let report = rig.observe(route, &cmd!["sh", "-c", script])?;
    report.ensure_exact(&[first.ledgers()?, second.ledgers()?].concat())
}
