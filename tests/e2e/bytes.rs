//! The reported bytes equal the bytes sent, on every MPI and by both routes.

use anyhow::{Result, ensure};
use lockstep_tests::{Mpi, Rig, Route, Suite};

pub fn register(suite: &mut Suite) {
    let newer = [Mpi::OpenMpi5, Mpi::Mpich5, Mpi::Mpich5Abi, Mpi::Intel];
    for mpi in Mpi::BOTH.into_iter().chain(newer) {
        for route in Route::BOTH {
            suite.test(format!("{mpi}::{route}"), move |rig| bytes(rig, mpi, route));
        }
    }
    suite.test("static_mpich::ebpf", |rig| bytes(rig, Mpi::StaticMpich, Route::Ebpf));
}

fn bytes(rig: &Rig, mpi: Mpi, route: Route) -> Result<()> {
    let job = rig.job(mpi, "bytes.c")?;
    let (output, report) = rig.observe_with(route, &["--budget", "off"], &job.command())?;
    output.succeeded()?;
    let ledgers = job.ledgers()?;
    report.ensure_exact(&ledgers)?;
    for (rank, ledger) in report.with_ledgers(&ledgers)? {
        let recorded =
            (1 - rank.rank, ledger.fact("messages")? as u64, ledger.fact("bytes")? as u64);
        let traffic = rank.traffic()?;
        ensure!(
            traffic.accuracy == "exact" && traffic.rows() == [recorded],
            "{recorded:?}: {traffic:?}"
        );
    }
    Ok(())
}
