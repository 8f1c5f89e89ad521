//! Choosing nodes: how long it takes, and what `search` saves over whole replays.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use lockstep_place::replay::{Replay, ReplayRules};
use lockstep_place::workload::{self, WorkloadRecord};
use lockstep_place::{
    Algorithm, Allocator, CommClass, CommPattern, CommProfile, NodeRequest, NodeUse, Occupancy,
    Topology,
};

use super::rig::BenchRig;
use super::sample::Measurements;
use super::table::{ResultTable, verdict};
use crate::shell::step;

const JOB_NODES: u32 = 1000;
const LIMIT_MS: f64 = 20.0;

pub fn measure(rig: &BenchRig) -> Result<Vec<ResultTable>> {
    let topology = five_thousand_nodes()?;
    step("Placing 1,000 nodes of 5,000");
    let speed = speed(&topology, rig.pick(100, 5))?;
    step("Replaying job logs");
    Ok(vec![speed, savings(&topology, rig.pick(1000, 100))?])
}

/// 25 groups of 20 leaves of 10 nodes. Small leaves are the hard case: a job spans many.
fn five_thousand_nodes() -> Result<Topology> {
    let leaves = (0..500).map(|n| format!("SwitchName=s{n} Nodes=n{n}-[0-9]\n"));
    let groups =
        (0..25).map(|n| format!("SwitchName=g{n} Switches=s[{}-{}]\n", n * 20, n * 20 + 19));
    let text: String = leaves.chain(groups).collect();
    Ok(Topology::parse(&(text + "SwitchName=top Switches=g[0-24]"))?)
}

fn speed(topology: &Topology, rounds: usize) -> Result<ResultTable> {
    let caption = "Milliseconds to place 1,000 nodes of 5,000, among other jobs: median and range.";
    let mut table = ResultTable::new(caption, &["Pattern", "adaptive", "search", "Target"]);
    for pattern in CommPattern::ALL {
        let adaptive = times(topology, Algorithm::Adaptive, pattern, rounds)?;
        let search = times(topology, Algorithm::Search, pattern, rounds)?;
        let target = verdict(format_args!("under {LIMIT_MS}"), search.median() < LIMIT_MS);
        table.row([pattern.to_string(), adaptive.spread(2), search.spread(2), target]);
    }
    Ok(table)
}

/// Times the placement of the large job while 20 smaller ones come and go and fragment the leaves.
fn times(
    topology: &Topology,
    algorithm: Algorithm,
    pattern: CommPattern,
    rounds: usize,
) -> Result<Measurements> {
    const OTHERS: usize = 20;
    let (mut cluster, mut allocator) =
        (Occupancy::idle(topology), Allocator::new(topology, algorithm));
    let request =
        |nodes| NodeRequest { nodes, profile: CommProfile { class: CommClass::Comm, pattern } };
    let (mut random, mut running, mut sample) =
        (fastrand::Rng::with_seed(1), Vec::new(), Measurements::default());
    for id in 1..=(OTHERS + rounds) as u64 {
        let small =
            allocator.start(id, request(random.u32(1..190)), &cluster).context("no room")?;
        cluster.set(small.nodes.iter().copied(), NodeUse::Communicating);
        running.push((id, small.nodes));
        if running.len() > OTHERS {
            let start = Instant::now();
            allocator.start(0, request(JOB_NODES), &cluster).context("no room")?;
            sample.push(start.elapsed().as_secs_f64() * 1e3);
            allocator.end(0);
            let (ended, nodes) = running.swap_remove(random.usize(..running.len()));
            cluster.set(nodes, NodeUse::Free);
            allocator.end(ended);
        }
    }
    Ok(sample)
}

fn savings(synthetic: &Topology, jobs: usize) -> Result<ResultTable> {
    let caption = format!("Mean cost of the first {jobs} jobs.");
    let mut table = ResultTable::new(
        caption,
        &["Replay", "Pattern", "default", "adaptive", "search", "Saving", "Target"],
    );
    let mut add = |name: &str,
                   topology: &Topology,
                   log: &[WorkloadRecord],
                   margins: [Option<f64>; 2]| {
        for (pattern, margin) in [CommPattern::Rhvd, CommPattern::Rd].into_iter().zip(margins) {
            let divisor = std::num::NonZero::<u64>::MIN;
            let replay = Replay::new(
                topology,
                log,
                ReplayRules { pattern, divisor, limit: Some(jobs), comm_share: 0.5 },
            );
            let costs @ [_, adaptive, search] =
                [Algorithm::Default, Algorithm::Adaptive, Algorithm::Search].map(|it| {
                    replay.mean_cost(&replay.as_logged(it, |_, _| {})).unwrap_or(f64::NAN)
                });
            let saving = 100.0 * (1.0 - search / adaptive);
            let target = margin.map(|least| verdict(format_args!("{least}%"), saving >= least));
            let figures =
                costs.map(|cost| format!("{cost:.1}")).into_iter().chain([format!("{saving:.1}%")]);
            table.row(
                [name.to_owned(), pattern.to_string()].into_iter().chain(figures).chain(target),
            );
        }
    };
    add("Random jobs on the tree above", synthetic, &random_log(jobs), [None; 2]);
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data");
    if data.is_dir() {
        let topology = Topology::load(&data.join("topologies/cineca-leonardo.conf"))?;
        let log = workload::load(&data.join("workloads/theta-2022.swf"))?;
        add("Theta's 2022 log on Leonardo", &topology, &log, [Some(15.0), Some(12.0)]);
    } else {
        table.row(["Leonardo: skipped, as there is no ../shared/data".to_owned()]);
    }
    Ok(table)
}

/// Jobs of 2 to 2,048 nodes, log-uniformly distributed, that keep 5,000 nodes about 75% busy.
fn random_log(jobs: usize) -> Vec<WorkloadRecord> {
    let mut random = fastrand::Rng::with_seed(1);
    let job = |index: usize| WorkloadRecord {
        name: index.to_string(),
        submit: 140.0 * index as f64,
        run_time: f64::from(random.u32(60..3600)),
        size: (1.0 + 10.0 * random.f64()).exp2() as u64,
        communication: None,
    };
    (0..jobs).map(job).collect()
}
