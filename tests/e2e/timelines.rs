//! `--report FILE.pftrace`, read back with Perfetto's own Python package.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use lockstep_tests::{Mpi, Products, ReportedJob, Rig, Route, Suite, TestJob, cmd, need};
use serde::Deserialize;

use crate::corun::Pair;

pub fn register(suite: &mut Suite) {
    for route in Route::BOTH {
        suite.test(format!("has_every_call::{route}"), move |rig| has_every_call(rig, route));
        suite.test(format!("shows_freezes::{route}"), move |rig| shows_freezes(rig, route));
    }
    suite.test("marks_where_probes_were_shed", marks_where_probes_were_shed);
    suite.test("accounts_for_a_flood_of_calls", accounts_for_a_flood_of_calls);
    suite.test("is_not_made_from_a_stored_report", is_not_made_from_a_stored_report);
}

pub const FLAGS: [&str; 2] = ["--report", "run.pftrace"];

#[derive(Debug, Deserialize)]
pub struct Slice {
    job: String,
    pub track: String,
    name: String,
    start_s: f64,
    end_s: f64,
    count: u64,
}

/// The slices of `run.pftrace`.
pub fn read(rig: &Rig) -> Result<Vec<Slice>> {
    let usual = || std::env::home_dir().unwrap_or_default().join(".cache/lockstep/perfetto");
    let package = std::env::var_os("LOCKSTEP_TEST_PERFETTO").map_or_else(usual, PathBuf::from);
    need(package.join("perfetto").exists(), "Perfetto's Python package")?;
    let reader = cmd!["/usr/bin/python3", "-B", rig.copy_source("read_trace.py")?, FLAGS[1]];
    let output = rig.run(&reader.env("PYTHONPATH", package.display()))?;
    Ok(serde_json::from_str(&output.succeeded()?.stdout)?)
}

pub fn seconds<'a>(slices: impl IntoIterator<Item = &'a Slice>) -> f64 {
    slices.into_iter().map(|slice| slice.end_s - slice.start_s).sum()
}

fn on<'a>(slices: &'a [Slice], track: &str) -> Vec<&'a Slice> {
    slices.iter().filter(|slice| slice.track == track).collect()
}

fn trace(rig: &Rig, route: Route, job: &TestJob) -> Result<(ReportedJob, Vec<Slice>)> {
    let (output, report) = rig.observe_with(route, &FLAGS, &job.command())?;
    output.succeeded()?;
    Ok((report, read(rig)?))
}

fn has_every_call(rig: &Rig, route: Route) -> Result<()> {
    let job = rig.job(Mpi::OpenMpi, "ring.c")?;
    let (report, slices) = trace(rig, route, &job)?;
    ensure!(slices.iter().all(|slice| slice.job == "Job 1: ring" && !slice.track.contains("gaps")));
    for (rank, ledger) in report.with_ledgers(&job.ledgers()?)? {
        let calls = on(&slices, &format!("Rank {}", rank.rank));
        let mut counts = BTreeMap::<&str, u64>::new();
        for call in &calls {
            *counts.entry(&call.name).or_default() += 1;
        }
        let recorded = ledger.calls.iter().map(|(name, recorded)| (name.as_str(), recorded.count));
        ensure!(counts == recorded.collect(), "{counts:?}");
        ensure!((seconds(calls) - rank.mpi_s).abs() < 1e-3);
    }
    Ok(())
}

fn shows_freezes(rig: &Rig, route: Route) -> Result<()> {
    route.need()?;
    let pair = Pair::new(rig, Mpi::Mpich, "pause")?;
    let corun = rig.lockstep("corun")?.args(FLAGS).args(["--policy", "gang", "--probe"]).arg(route);
    let corun = rig.spawn(&corun.args(pair.commands()))?;
    pair.release_once_frozen()?;
    corun.wait()?.succeeded()?;

    let slices = read(rig)?;
    for (id, job) in (1..).zip(rig.report::<2>()?) {
        for rank in &job.ranks {
            let mut freezes = on(&slices, &format!("Rank {}, frozen", rank.rank));
            freezes.retain(|slice| slice.job == format!("Job {id}: steps"));
            ensure!(!freezes.is_empty() && (seconds(freezes) - rank.frozen_s).abs() < 1e-3);
        }
    }
    Ok(())
}

fn marks_where_probes_were_shed(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "hot.c")?;
    let (report, slices) = trace(rig, Route::Ebpf, &job)?;
    for (rank, ledger) in report.with_ledgers(&job.ledgers()?)? {
        let gaps = on(&slices, &format!("Rank {}, gaps", rank.rank));
        ensure!(gaps.iter().any(|gap| gap.name == "No probes on MPI_Sendrecv"), "{gaps:?}");
        let calls = on(&slices, &format!("Rank {}", rank.rank));
        let cold = calls.iter().filter(|call| call.name == "MPI_Allreduce").count() as u64;
        let has_lost = calls.iter().any(|call| call.name.starts_with("Calls lost"));
        ensure!(cold == ledger.count("MPI_Allreduce") || has_lost, "{cold} cold calls");
    }
    Ok(())
}

fn accounts_for_a_flood_of_calls(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "hot.c")?.arg("brief");
    let (report, slices) = trace(rig, Route::Pmpi, &job)?;
    for (rank, ledger) in report.with_ledgers(&job.ledgers()?)? {
        let shown: u64 =
            on(&slices, &format!("Rank {}", rank.rank)).iter().map(|it| it.count).sum();
        ensure!(
            shown == ledger.calls.values().map(|recorded| recorded.count).sum::<u64>(),
            "{shown}"
        );
        let has_lost =
            |track: String| on(&slices, &track).iter().any(|it| it.name.contains("lost"));
        let marks = ["", ", gaps"].map(|suffix| has_lost(format!("Rank {}{suffix}", rank.rank)));
        ensure!(marks[0] == marks[1], "a loss is not among the gaps");
    }
    Ok(())
}

fn is_not_made_from_a_stored_report(rig: &Rig) -> Result<()> {
    rig.observe(Route::best(), &cmd!["true"])?;
    let report = Products::built()?.lockstep("report").arg("report.json");
    rig.run(&report.args(FLAGS))?.failed()?.said(&["lockstep run"])?;
    ensure!(!rig.path(FLAGS[1]).exists());
    Ok(())
}
