//! The task farm: how fast it gets through trivial tasks, and through a huge commands file.

mod schedules;

use std::fs;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::mpi::RankLayout;
use super::rig::BenchRig;
use super::sample::{Measurements, turns};
use super::table::{ResultTable, verdict};
use crate::shell::{RunCommand, step};

const CORES: &str = "2";
const MIN_SHARE_OF_XARGS: f64 = 0.6;
const MIN_GAIN_OVER_MPIRUN: f64 = 50.0;
const MAX_LOAD_S: f64 = 2.0;
const MAX_LOAD_MB: f64 = 300.0;

pub fn measure(rig: &BenchRig) -> Result<Vec<ResultTable>> {
    let mut rates = ResultTable::new(
        "The farm on two cores: trivial tasks a second, start-up, logs and checkpoint included.",
        &["Tasks", "Farm", "Compared with", "Its rate", "Ratio", "Target"],
    );
    step("One-core tasks");
    let count = rig.pick(5000, 200);
    write_tasks(rig, count, 1)?;
    let xargs = format!("seq {count} | xargs -P {CORES} -n 1 /bin/true");
    let rival = || rate(count, || rig.native(&xargs).map(drop));
    let ours = || farm_rate(rig, "fork", "/bin/true", count);
    let names = ["fork, 1 core".into(), "xargs -P".into()];
    rates.row(compare(rig, names, [&ours, &rival], MIN_SHARE_OF_XARGS)?);

    fs::write(rig.path("task.c"), include_str!("../programs/task.c"))?;
    for &mpi in &rig.mpis {
        step(format!("Two-rank tasks on {mpi}"));
        let (suffix, count, launches) = (mpi.suffix(), rig.pick(10_000, 200), rig.pick(5, 1));
        rig.native(&format!("mpicc.{suffix} -O2 task.c -o task.{suffix}"))?;
        rig.native(&format!("mpicc.{suffix} -O2 -shared -fPIC task.c -o task.{suffix}.so"))?;
        write_tasks(rig, count, 2)?;
        let line = rig.job(mpi, RankLayout::Crowd(2), "task", "");
        let rival =
            || rate(launches, || (0..launches).try_for_each(|_| rig.native(&line).map(drop)));
        let ours = || farm_rate(rig, "split", &format!("./task.{suffix}.so"), count);
        let names = [format!("split, 2 ranks, {mpi}"), "an mpirun each".into()];
        rates.row(compare(rig, names, [&ours, &rival], MIN_GAIN_OVER_MPIRUN)?);
    }
    Ok(vec![rates, loading(rig)?, schedules::measure(rig)?])
}

fn write_tasks(rig: &BenchRig, count: usize, ranks: u32) -> Result<()> {
    let line = |n| format!("task{n} {ranks} {} --input data/gene{n}.fasta\n", n * 7919 % 10_007);
    Ok(fs::write(rig.path("tasks.txt"), (0..count).map(line).collect::<String>())?)
}

fn rate(count: usize, run: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    run()?;
    Ok(count as f64 / began.elapsed().as_secs_f64())
}

fn farm_rate(rig: &BenchRig, mode: &str, program: &str, count: usize) -> Result<f64> {
    // Keep the directory until the end: ext4 is slow to create files where many were just deleted.
    let outdir = tempfile::tempdir_in(rig.path(""))?.keep();
    let mut farm = rig.product("lockstep");
    farm.args(["farm", "--mode", mode, "--cores", CORES, "--logs", "progress.txt"]);
    let rate = rate(count, || farm.args([program, "tasks.txt"]).arg(&outdir).read().map(drop))?;
    let done = fs::read_to_string(outdir.join("checkpoint_commands.txt"))?.lines().count();
    ensure!(done == count, "the farm did {done} of {count} tasks");
    Ok(rate)
}

type Runner<'a> = &'a dyn Fn() -> Result<f64>;

fn compare(
    rig: &BenchRig,
    names: [String; 2],
    runs: [Runner; 2],
    least: f64,
) -> Result<[String; 6]> {
    let mut samples: [Measurements; 2] = Default::default();
    for turn in (0..rig.rounds(3)).flat_map(|round| turns(round, runs.len())) {
        samples[turn].push(runs[turn]()?);
    }
    let ([ours, theirs], [name, rival]) = (samples, names);
    let ratio = ours.over(&theirs);
    let target = verdict(format!("≥ {least}"), ratio.median() >= least);
    Ok([name, ours.spread(0), rival, theirs.spread(1), ratio.spread(2), target])
}

/// The first task to start reads the farm's peak memory and fails, which ends the farm.
fn loading(rig: &BenchRig) -> Result<ResultTable> {
    step("A huge commands file");
    let count = rig.pick(1_000_000, 10_000);
    write_tasks(rig, count, 1)?;
    let program = "grep VmHWM /proc/$(cat farm.pid)/status >peak; false";
    let mut farm = rig.product("lockstep");
    farm.args(["farm", "--cores", "1", "--jobs-failure-fatal", program, "tasks.txt", "huge"]);
    let began = std::time::SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
    let mut farm = farm.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    fs::write(rig.path("farm.pid"), farm.id().to_string())?;
    farm.wait()?;
    let journal = fs::read_to_string(rig.path("huge/journal.jsonl"))?;
    let record: Value = serde_json::from_str(journal.lines().nth(1).context("no task ran")?)?;
    let seconds = record["start_unix_s"].as_f64().context("the task has no start")? - began;
    let peak = fs::read_to_string(rig.path("peak"))?;
    let kilobytes: f64 = peak.split_whitespace().nth(1).context("no peak")?.parse()?;
    let megabytes = kilobytes * 1024.0 / 1e6;

    let mut table = ResultTable::new(
        "Loading a commands file, until the first task starts.",
        &["Lines", "Seconds", "Peak MB", "Target"],
    );
    let is_met = seconds <= MAX_LOAD_S && megabytes <= MAX_LOAD_MB;
    let target = verdict(format!("≤ {MAX_LOAD_S} s and {MAX_LOAD_MB} MB"), is_met);
    table.row([count.to_string(), format!("{seconds:.2}"), format!("{megabytes:.0}"), target]);
    Ok(table)
}
