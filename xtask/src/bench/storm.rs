//! What an agent with no job costs a storm of other work, and whether it still sees ranks in time.

use std::time::Instant;

use anyhow::{Context, Result};

use super::agent::BenchAgent;
use super::daemon::Daemon;
use super::filter::RowFilter;
use super::interval::Interval;
use super::mpi::{Mpi, RankLayout};
use super::rig::BenchRig;
use super::sample::{Measurements, shuffled};
use super::table::{ResultTable, percent, verdict};
use crate::shell::step;

/// Each storm's name, its argument to `programs/storm.c`, and the most time that may be added to it, in percent.
const STORMS: [(&str, &str, Option<f64>); 2] =
    [("execs", "exec", Some(2.0)), ("executable mappings", "mmap", None)];
/// The agent reads a storm at its slowest pace after about this long.
const WARM_UP_S: f64 = 0.5;
const STRETCH_S: f64 = 0.5;
const LAUNCHES: &str = "launches in a storm";

pub fn measure(rig: &BenchRig, filter: &RowFilter) -> Result<Vec<ResultTable>> {
    let rounds = rig.rounds(150);
    let caption = format!(
        "Storms on two cores: the time that is added beside an idle agent, with its 95% interval. \
         Pairs of stretches: {rounds}."
    );
    let header = ["Storm", "A second, alone", "Added, %", "Agent's share of a core", "Target"];
    let mut costs = ResultTable::new(caption, &header);
    for (name, argument, limit) in STORMS.into_iter().filter(|it| filter.includes(it.0)) {
        step(format!("A storm of {name}"));
        let (alone, added, load) = compare(rig, argument, rounds)?;
        let cells = [name.into(), format!("{alone:.0}"), added.to_string(), percent(load)];
        costs.row(cells.into_iter().chain(limit.map(|limit| added.verdict_below(limit))));
    }

    let header = ["MPI", "Ranks", "Seen", "Partial", "Target"];
    let mut launches = ResultTable::new("Jobs that start during a storm of execs.", &header);
    for &mpi in rig.mpis.iter().filter(|_| filter.includes(LAUNCHES)) {
        step(format!("Launching jobs of {mpi} in a storm"));
        launches.row(launch_in_storm(rig, mpi)?);
    }
    Ok(vec![costs, launches])
}

/// The storm's rate alone, the percentage of time that an agent adds, and the agent's load.
fn compare(rig: &BenchRig, argument: &str, rounds: usize) -> Result<(f64, Interval, f64)> {
    let line = format!(
        "for cpu in 0 1; do taskset -c $cpu ./storm {argument} {WARM_UP_S} {STRETCH_S} & done; \
         wait"
    );
    let rate = || {
        let printed = rig.native(&line)?.0;
        let (first, second) = printed.split_once('\n').context("a storm printed no rate")?;
        anyhow::Ok(first.parse::<f64>()? + second.parse::<f64>()?)
    };
    let [mut alone, mut beside, mut load] = <[Measurements; 3]>::default();
    for has_agent in (0..rounds).flat_map(|_| shuffled([false, true])) {
        if has_agent {
            let agent = BenchAgent::start(rig)?;
            let (start, before) = (Instant::now(), agent.cpu_time()?);
            beside.push(rate()?);
            load.push((agent.cpu_time()? - before).div_duration_f64(start.elapsed()));
        } else {
            alone.push(rate()?);
        }
    }
    let logs =
        Interval::of_differences(beside.pairs(&alone).map(|(with, without)| (without / with).ln()));
    Ok((alone.median(), logs.map(|log| 100.0 * log.exp_m1()), load.median()))
}

fn launch_in_storm(rig: &BenchRig, mpi: Mpi) -> Result<[String; 5]> {
    let (jobs, agent) = (rig.pick(25, 2), BenchAgent::start(rig)?);
    let _storm = Daemon::start(&mut rig.shell("exec ./storm exec 0 300"), rig.path("storm.log"))?;
    for _ in 0..jobs {
        rig.native(&format!(
            "sleep {WARM_UP_S}; {}",
            rig.job(mpi, RankLayout::Pair, "crowd", "1")
        ))?;
    }
    let (ranks, (seen, partial)) = (f64::from(2 * jobs), agent.scrape()?.ranks_and_partial());
    let target = verdict("all seen, none partial", seen == ranks && partial == 0.0);
    Ok([mpi.to_string(), ranks.to_string(), seen.to_string(), partial.to_string(), target])
}
