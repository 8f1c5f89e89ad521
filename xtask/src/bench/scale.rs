//! The agent's CPU and memory use: with no job, and beside many ranks that mostly sleep.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::agent::BenchAgent;
use super::daemon::Daemon;
use super::mpi::{Mpi, RankLayout};
use super::rig::BenchRig;
use super::table::{ResultTable, percent, verdict};
use crate::shell::step;

/// The wait before measuring, which leaves start-up out of the agent's load.
const SETTLING: Duration = Duration::from_secs(1);
const EXIT_LIMIT: Duration = Duration::from_secs(2);

/// The targets for CPU use, as a share of a core, and for memory in megabytes.
struct AgentTargets(f64, f64);
const IDLE: AgentTargets = AgentTargets(0.001, 30.0);
const BUSY: AgentTargets = AgentTargets(0.02, 100.0);

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    let span = Duration::from_secs(rig.pick(10, 1));
    let caption = format!("The agent over {span:?}. Beside ranks, that includes one scrape.");
    let mut table = ResultTable::new(caption, &["Beside", "Quantity", "Measured", "Target"]);
    let mut add = |case: &str, rows: Vec<[String; 3]>| {
        for row in rows {
            table.row([case.to_owned()].into_iter().chain(row));
        }
    };

    step("The idle agent");
    let agent = BenchAgent::start(rig)?;
    sleep(SETTLING);
    add("nothing", footprint(&agent, agent.load(span, false)?, &IDLE)?);
    agent.stop()?;

    let ranks = rig.pick(128, 8);
    for &mpi in &rig.mpis {
        let case = format!("{ranks} ranks of {mpi}");
        step(format!("The agent beside {case}"));
        add(&case, beside_ranks(rig, mpi, ranks, span)?);
    }
    Ok(table)
}

fn beside_ranks(
    rig: &BenchRig,
    mpi: Mpi,
    ranks: usize,
    span: Duration,
) -> Result<Vec<[String; 3]>> {
    let agent = BenchAgent::start(rig)?;
    let roll = rig.path("roll");
    fs::write(&roll, "")?;
    let line = format!("exec {}", rig.job(mpi, RankLayout::Crowd(ranks), "doze", "roll"));
    let mut job = Daemon::start(&mut rig.shell(&line), rig.path("doze.log"))?;
    job.wait_for(|_| fs::read(&roll).ok().filter(|roll| roll.len() == ranks))?;
    sleep(SETTLING);

    let mut rows = footprint(&agent, agent.load(span, true)?, &BUSY)?;
    let metrics = agent.scrape()?;
    let seen = metrics.sum("lockstep_ranks").unwrap_or(0.0);
    rows.push(["ranks seen".into(), seen.to_string(), verdict(ranks, seen == ranks as f64)]);
    let partial = metrics.sum("lockstep_job_partial_ranks");
    let shown = partial.map_or("-".into(), |partial| partial.to_string());
    rows.push(["partial ranks".into(), shown, verdict(0, partial == Some(0.0))]);
    let exit = agent.stop()?;
    let target = verdict(format!("≤ {EXIT_LIMIT:?}"), exit <= EXIT_LIMIT);
    rows.push(["time to exit".into(), format!("{:.2}s", exit.as_secs_f64()), target]);

    fs::remove_file(roll)?;
    job.finish()?;
    Ok(rows)
}

fn footprint(
    agent: &BenchAgent,
    load: f64,
    &AgentTargets(max_load, max_mb): &AgentTargets,
) -> Result<Vec<[String; 3]>> {
    let mb = agent.resident_mb()?;
    let load_target = verdict(format!("< {}", percent(max_load)), load < max_load);
    let memory_target = verdict(format!("< {max_mb} MB"), mb < max_mb);
    Ok(vec![
        ["share of a core".into(), percent(load), load_target],
        ["resident memory".into(), format!("{mb:.1} MB"), memory_target],
    ])
}
