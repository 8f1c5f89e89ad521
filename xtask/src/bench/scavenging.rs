//! Imbalanced LAMMPS under Slurm, beside a scavenger that counts its work.

use std::fs;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use nix::sys::prctl::set_child_subreaper;

use super::daemon::Daemon;
use super::filter::RowFilter;
use super::rig::BenchRig;
use super::sample::{Measurements, turns};
use super::slurm::BenchSlurm;
use super::table::{ResultTable, verdict};
use crate::shell::{RunCommand, quote, step};

/// Each case's name, the side of its box, and its steps.
const CASES: [(&str, u32, u32); 2] =
    [("LAMMPS, 4,600 atoms", 10, 6000), ("LAMMPS, 41,000 atoms", 30, 1800)];
/// The work after which `programs/counter.c` prints a line.
const COUNTED_S: f64 = 0.005;

#[derive(Clone, Copy, PartialEq)]
enum Company {
    Nobody,
    /// A scavenger under `node-agent --scavenge`.
    Lockstep,
    /// A scavenger with `cpu.idle`, with `mpi_yield_when_idle` in the main job and no agent.
    IdleAndYield,
}

const ARMS: [Company; 3] = [Company::Nobody, Company::Lockstep, Company::IdleAndYield];

/// One run of the main job.
struct MainRun {
    wall_s: f64,
    /// The core-seconds in which one rank waited for the other, by LAMMPS's own timers.
    waiting_s: f64,
    /// The scavenger's work meanwhile.
    scavenged_s: f64,
    /// The slowdown in its report, if that has a figure.
    billed: Option<f64>,
}

pub fn measure(rig: &BenchRig, filter: &RowFilter) -> Result<ResultTable> {
    // `slurmstepd` leaves its parent, and must stay our descendant for the agent to observe it.
    set_child_subreaper(true)?;
    let table =
        BenchSlurm::start(rig, "cgroup").and_then(|slurm| measure_cases(rig, &slurm, filter));
    set_child_subreaper(false)?;
    table
}

fn measure_cases(rig: &BenchRig, slurm: &BenchSlurm, filter: &RowFilter) -> Result<ResultTable> {
    let rounds = rig.rounds(9);
    let mut table = ResultTable::new(
        format!("Scavenging under Slurm, on Open MPI. Median and range, rounds: {rounds}."),
        &[
            "Main job",
            "Alone, s",
            "Scavenger",
            "Main job's time, over alone",
            "By its report",
            "Share of its waiting that is used",
            "Target",
        ],
    );
    for (name, side, steps) in CASES.into_iter().filter(|case| filter.includes(case.0)) {
        step(format!("Scavenging: {name}"));
        let mut runs: [Vec<MainRun>; 3] = Default::default();
        for arm in (0..rounds).flat_map(|round| turns(round, ARMS.len())) {
            runs[arm].push(run(rig, slurm, ARMS[arm], side, steps / rig.pick(1, 5))?);
        }
        let of = |arm: usize, figure: fn(&MainRun) -> f64| {
            Measurements::from_iter(runs[arm].iter().map(figure))
        };
        for (arm, way) in [(1, "`--scavenge`"), (2, "`cpu.idle` and yield")] {
            let time = of(arm, |it| it.wall_s).over(&of(0, |it| it.wall_s));
            let used = of(arm, |it| it.scavenged_s).over(&of(0, |it| it.waiting_s));
            let targets =
                [verdict("≤ 1.02", time.median() <= 1.02), verdict("≥ 0.70", used.median() >= 0.7)];
            let (billed, target) = if ARMS[arm] == Company::Lockstep {
                (billed_times(&runs[arm]), targets.join(", "))
            } else {
                Default::default()
            };
            table.row([
                name.into(),
                of(0, |it| it.wall_s).spread(1),
                way.into(),
                time.spread(3),
                billed,
                used.spread(2),
                target,
            ]);
        }
    }
    Ok(table)
}

/// The main job's time over its time alone, by those of its reports that have a figure.
fn billed_times(runs: &[MainRun]) -> String {
    let times = Measurements::from_iter(runs.iter().filter_map(|it| Some(1.0 + it.billed?)));
    match times.sorted().len() {
        0 => "no figure".into(),
        count if count == runs.len() => times.spread(3),
        count => format!("{}, in {count} of {}", times.spread(3), runs.len()),
    }
}

fn start_agent(rig: &BenchRig, slurm: &BenchSlurm) -> Result<Daemon> {
    let agent = quote(&rig.product("node-agent").get_program().to_string_lossy());
    let flags =
        format!("--scavenge scavenge --state-dir scavenging --under {}", std::process::id());
    let mut agent =
        Daemon::start(&mut slurm.shell(&format!("exec {agent} {flags}")), rig.path("agent.log"))?;
    agent.wait_for(|log| log.contains("serving metrics").then_some(()))?;
    Ok(agent)
}

/// The slowdown in the report of the latest job.
fn billed_slowdown(rig: &BenchRig, slurm: &BenchSlurm) -> Result<Option<f64>> {
    let id =
        slurm.shell("squeue --noheader --states=all --sort=-i --format=%A | head -1").read()?;
    let run = rig.lockstep("report", &["--state-dir", "scavenging", id.trim()])?;
    Ok(run.report.job_with(2)?.lending.as_ref().and_then(|it| it.slowdown))
}

fn run(
    rig: &BenchRig,
    slurm: &BenchSlurm,
    company: Company,
    side: u32,
    steps: u32,
) -> Result<MainRun> {
    rig.native("rm -rf began ended counted; touch counted")?;
    let agent = (company == Company::Lockstep).then(|| start_agent(rig, slurm)).transpose()?;
    let yields = company == Company::IdleAndYield;
    if company != Company::Nobody {
        let join = if yields { "echo $$ > idle/cgroup.procs;" } else { "" };
        let (suffix, rate) = (rig.mpis[0].suffix(), rig.rate);
        let script = format!("srun sh -c '{join} exec ./counter.{suffix} {rate} >> counted'");
        let line = format!("sbatch -p scavenge -n2 -o /dev/null --wrap {}", quote(&script));
        slurm
            .shell(&format!(
                "{line} && timeout 60 sh -c 'until [ -s counted ]; do sleep 0.1; done'"
            ))
            .read()?;
    }
    let variables = format!(
        "OMPI_MCA_pml=ob1 OMPI_MCA_btl=vader,self OMPI_MCA_mpi_yield_when_idle={}",
        u8::from(yields)
    );
    let input = format!(
        "-in timed.in -log none -var name 0 -var heavy 0 -var steps 0 -var side {side} -var timed {steps}"
    );
    let log = slurm
        .shell(&format!("{variables} srun --mpi=pmix -n2 --cpu-bind=cores lmp {input}"))
        .read()?;
    let billed = if agent.is_some() { billed_slowdown(rig, slurm)? } else { None };
    slurm.clear()?;

    let time = |name| {
        anyhow::Ok(
            fs::metadata(rig.path(name))?.modified()?.duration_since(UNIX_EPOCH)?.as_secs_f64(),
        )
    };
    let span = time("began")?..time("ended")?;
    let counted = fs::read_to_string(rig.path("counted"))?;
    let counts =
        counted.lines().filter(|line| line.parse().is_ok_and(|at| span.contains(&at))).count();
    let timers =
        log.lines().rfind(|line| line.starts_with("Comm ")).context("LAMMPS printed no timers")?;
    // The columns are the least, the mean and the greatest time of a rank.
    let comm_s = Vec::from_iter(timers.split('|').filter_map(|it| it.trim().parse::<f64>().ok()));
    Ok(MainRun {
        wall_s: span.end - span.start,
        waiting_s: comm_s[2] - comm_s[0],
        scavenged_s: counts as f64 * COUNTED_S,
        billed,
    })
}
