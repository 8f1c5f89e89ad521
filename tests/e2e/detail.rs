//! The report's details: traffic by peer, call sites, and phases over time.

use anyhow::{Context, Result, ensure};
use lockstep_tests::{Ledger, Mpi, ReportedRank, Rig, Route, Suite, cmd, each_mpi_and_route};

pub fn register(suite: &mut Suite) {
    let newer = [Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Mpich5Abi, Mpi::Intel];
    for mpi in Mpi::BOTH.into_iter().chain(newer) {
        for route in Route::BOTH {
            suite.test(format!("traffic::{mpi}::{route}"), move |rig| traffic(rig, mpi, route));
        }
    }
    suite.test("traffic::static_mpich::ebpf", |rig| traffic(rig, Mpi::StaticMpich, Route::Ebpf));
    for (mpi, route) in each_mpi_and_route() {
        suite
            .test(format!("traffic::fortran::{mpi}::{route}"), move |rig| fortran(rig, mpi, route));
    }
    for route in Route::BOTH {
        suite.test(format!("call_sites_and_phases::{route}"), move |rig| sites(rig, route));
    }
}

/// Checks each rank's peers against its ledger.
fn traffic(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let program = mpi.compile(rig, "traffic.c", &[])?;
    let job = rig.job_of(mpi, cmd![&program, ":", "-n", "2", &program])?;
    let (output, report) = rig.observe_with(route, &["--budget", "off"], &job.command())?;
    output.succeeded()?;
    ensure!(report.ranks.len() == 4, "{:?}", report.unobserved);
    let check = |rank: &ReportedRank| {
        let ledger: Ledger = rig.read(&format!("job.{}.ledger", rank.rank))?.parse()?;
        let mut recorded = Vec::new();
        for peer in 0..4 {
            let fact = |what| ledger.fact(&format!("{what}_to_{peer}")).map(|it| it as u64);
            recorded.push((peer, fact("messages")?, fact("bytes")?));
        }
        recorded.retain(|&(_, messages, _)| messages > 0);
        let traffic = rank.traffic()?;
        ensure!(traffic.rows() == recorded, "rank {} sent {recorded:?}: {traffic:?}", rank.rank);
        ensure!(traffic.accuracy == "exact", "{traffic:?}");
        Ok(())
    };
    report.ranks.iter().try_for_each(check)
}

fn fortran(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let job = rig.job_of(mpi, cmd![mpi.compile(rig, "exchange.F90", &["-DF08"])?])?;
    let report = rig.observe(route, &job.command())?;
    for (rank, ledger) in report.with_ledgers(&job.ledgers()?)? {
        let traffic = rank.traffic()?;
        let sends = ["MPI_Send", "MPI_Startall"].map(|function| ledger.calls[function]);
        let messages = sends.iter().map(|it| it.count).sum();
        let recorded = (1 - rank.rank, messages, sends.iter().filter_map(|it| it.bytes).sum());
        ensure!(traffic.accuracy == "exact" && traffic.rows() == [recorded], "{traffic:?}");
    }
    Ok(())
}

fn sites(rig: &Rig, route: Route) -> Result<()> {
    let job = rig.job_of(Mpi::Mpich, cmd![Mpi::Mpich.compile(rig, "sites.c", &["-g"])?])?;
    let report = rig.observe(route, &job.command())?;
    for (rank, ledger) in report.with_ledgers(&job.ledgers()?)? {
        let sites = &rank.call_sites;
        for (caller, line, count) in
            [("meet_once", "first_line", 1), ("meet_often", "second_line", 5)]
        {
            let line = Some(ledger.fact(line)? as u32);
            let here = || sites.iter().filter(|site| site.line == line);
            ensure!(here().map(|site| site.count).sum::<Option<u64>>() == Some(count), "{sites:?}");
            for site in here() {
                ensure!(site.function == "MPI_Barrier" && site.accuracy == "exact");
                ensure!(site.caller.as_deref() == Some(caller), "{site:?}");
                ensure!(site.file.as_deref() == Some("sites.c"), "{site:?}");
            }
        }
        let in_sites: f64 = sites.iter().map(|site| site.time_s).sum();
        ensure!((in_sites - rank.mpi_s).abs() < 1e-3, "{sites:?} against {}", rank.mpi_s);

        let phases = rank.phases.as_ref().context("no phases")?;
        let length = |nth: usize| phases.step_s.min(rank.wall_s - nth as f64 * phases.step_s);
        let shares = phases.collective.iter().enumerate();
        let in_steps: f64 = shares.map(|(nth, &it)| f64::from(it) / 100.0 * length(nth)).sum();
        ensure!((in_steps - rank.mpi_s).abs() < 0.02 * rank.wall_s, "{phases:?}: {}", rank.mpi_s);
        ensure!(phases.collective[0] == 0, "it began with a sleep: {phases:?}");
        ensure!(!rank.cpus.is_empty());
    }
    Ok(())
}
