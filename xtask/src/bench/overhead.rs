//! What observing at the default budget costs a job, beside what bpftrace costs it.

use anyhow::Result;

use super::bpftrace;
use super::mpi::Mpi;
use super::rig::BenchRig;
use super::sample::{Measurements, turns};
use super::table::{ResultTable, percent, verdict};
use super::workload::{Length, Timing, Workload};
use crate::shell::step;

const LIMIT: f64 = 1.01;
/// Observing cannot speed a job up, so a ratio below this means that the run was too noisy to
/// judge.
const FLOOR: f64 = 0.98;

const CAPTION: &str = "\
Overhead: observed over native, as the median and range of interleaved rounds.
`Blocks` compares mean over median block time. It sees interruptions through the noise, and is what
loops are judged by. `Whole run` also sees an even slowing. `Agent CPU` includes start-up, and
`Claimed` is the report's figure. bpftrace sums time in the hottest calls, on one short run.";

/// All the rounds of a workload, either native or observed.
#[derive(Default)]
struct WorkloadRuns {
    seconds: Measurements,
    interrupted: Measurements,
}

impl WorkloadRuns {
    fn add(&mut self, timing: &Timing) {
        self.seconds.push(timing.seconds);
        if let Some(ratio) = timing.interrupted {
            self.interrupted.push(ratio);
        }
    }
}

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    let header = [
        "Program",
        "MPI",
        "Rounds",
        "Blocks",
        "Whole run",
        "Agent CPU",
        "Claimed",
        "bpftrace",
        "Target",
    ];
    let mut table = ResultTable::new(CAPTION, &header);
    for workload in Workload::ALL {
        for &mpi in &rig.mpis {
            let mut row = vec![workload.name().into(), mpi.to_string()];
            match workload.executable(rig, mpi) {
                Ok(_) => {
                    step(format!("Overhead: {} on {mpi}", workload.name()));
                    row.extend(compare(rig, workload, mpi)?);
                }
                Err(reason) => {
                    row.resize(header.len() - 1, "-".into());
                    row.push(format!("skipped: {reason}"));
                }
            }
            table.row(row);
        }
    }
    Ok(table)
}

fn compare(rig: &BenchRig, workload: Workload, mpi: Mpi) -> Result<[String; 7]> {
    let rounds = rig.rounds(if workload == Workload::Hpcc { 3 } else { 5 });
    let (mut native, mut observed) = (WorkloadRuns::default(), WorkloadRuns::default());
    let (mut cpu_ms, mut claimed) = (Measurements::default(), Measurements::default());
    for turn in (0..rounds).flat_map(|round| turns(round, 2)) {
        let line = workload.prepare(rig, mpi, rig.pick(Length::Full, Length::Short))?;
        if turn == 0 {
            native.add(&workload.timing(rig, &rig.native(&line)?)?);
        } else {
            let run = rig.observed("ebpf", &line)?;
            observed.add(&workload.timing(rig, &run.printed)?);
            claimed.push(run.report.job_with(2)?.overhead.unwrap_or(f64::NAN));
            cpu_ms.push(run.cpu.as_secs_f64() * 1e3);
        }
    }

    let whole = observed.seconds.over(&native.seconds);
    let blocks = Some(observed.interrupted.over(&native.interrupted));
    let blocks = blocks.filter(|blocks| !blocks.median().is_nan());
    let traced = traced_over_native(rig, workload, mpi)
        .inspect_err(|error| eprintln!("warning: {error:#}"))
        .map_or("failed".into(), |ratio| format!("{ratio:.2}"));
    Ok([
        rounds.to_string(),
        blocks.as_ref().map_or("-".into(), |blocks| blocks.spread(3)),
        whole.spread(3),
        format!("{:.0} ms", cpu_ms.median()),
        percent(claimed.median()),
        traced,
        judge(blocks.unwrap_or(whole).median()),
    ])
}

fn judge(ratio: f64) -> String {
    let target = format!("≤ {LIMIT}");
    if ratio < FLOOR {
        format!("{target}: too noisy to tell")
    } else {
        verdict(target, ratio <= LIMIT)
    }
}

fn traced_over_native(rig: &BenchRig, workload: Workload, mpi: Mpi) -> Result<f64> {
    let line = || workload.prepare(rig, mpi, Length::Short);
    let native = workload.timing(rig, &rig.native(&line()?)?)?;
    let executable = workload.executable(rig, mpi)?;
    let printed = bpftrace::trace(rig, &executable, workload.functions(), &line()?)?;
    Ok(workload.timing(rig, &printed)?.seconds / native.seconds)
}
