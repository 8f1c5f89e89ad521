//! Jobs that a careless probe would crash give the same results as without Lockstep.

use anyhow::{Result, ensure};
use lockstep_tests::{Mpi, Rig, Route, Suite, cmd, each_mpi_and_route};

pub fn register(suite: &mut Suite) {
    suite
        .test("portable_throw", |rig| escape(rig, Mpi::Mpich, Route::best(), "throw", "reduction"));
    for route in Route::BOTH {
        suite.test(format!("a_job_can_opt_out::{route}"), move |rig| a_job_can_opt_out(rig, route));
    }
    for (mpi, route) in each_mpi_and_route() {
        for how in ["longjmp", "throw", "ucontext"] {
            for callback in ["handler", "reduction"] {
                let name = format!("{how}_from_{callback}::{mpi}::{route}");
                suite.test(name, move |rig| escape(rig, mpi, route, how, callback));
            }
        }
        suite.test(format!("seccomp::{mpi}::{route}"), move |rig| seccomp(rig, mpi, route));
    }
}

fn escape(rig: &Rig, mpi: Mpi, route: Route, how: &str, callback: &str) -> Result<()> {
    let job = rig.job(mpi, "escape.cpp")?.arg(how).arg(callback);
    let alone = job.named("alone");
    rig.run(&alone.command())?.succeeded()?;
    ensure!(alone.ledgers()?[0].fact("escapes")? == 10.0);

    let report = rig.observe(route, &job.command())?;
    let ledgers = job.ledgers()?;
    let abandoned = if callback == "handler" { "MPI_Ssend" } else { "MPI_Reduce" };
    for ((rank, ledger), alone) in report.with_ledgers(&ledgers)?.into_iter().zip(alone.ledgers()?)
    {
        ensure!(ledger.fact("escapes")? == alone.fact("escapes")?);
        rank.ensure_counts(ledger)?;
        if how != "ucontext" && ledger.fact("escapes")? > 0.0 {
            ensure!(!rank.call(abandoned)?.exact, "calls that never ended have an exact time");
        }
    }
    Ok(())
}

fn seccomp(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let confine = cmd![rig.compile_plain("confine.c", &[])?, "known-calls"];
    let job = rig.job(mpi, "ring.c")?.each_rank_under(confine);
    rig.observe(route, &job.command())?.ensure_exact(&job.ledgers()?)
}

fn a_job_can_opt_out(rig: &Rig, route: Route) -> Result<()> {
    let job = rig.job(Mpi::OpenMpi, "ring.c")?;
    let report = rig.observe(route, &job.command().env("LOCKSTEP_OBSERVE", "off"))?;
    ensure!(report.ranks.is_empty() && report.unobserved.len() == 2);
    ensure!(report.unobserved.iter().all(|process| process.cause == "opted_out"));
    Ok(())
}
