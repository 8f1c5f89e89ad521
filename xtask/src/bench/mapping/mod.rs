//! `lockstep map`: how long it takes, and how its mappings by traffic compare with Scotch's.

mod pattern;

use std::fs;
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::pattern::TrafficPattern;
use super::mpi::{Mpi, RankLayout};
use super::rig::BenchRig;
use super::sample::Measurements;
use super::table::{ResultTable, verdict};
use crate::shell::{RunCommand, step};

/// Scotch's default, its best quality, and its best quality by recursive bisection alone.
const SCOTCH_STRATEGIES: [&[&str]; 3] = [&[], &["-cq"], &["-cqr"]];

pub fn measure(rig: &BenchRig) -> Result<Vec<ResultTable>> {
    Ok(vec![speed(rig)?, quality(rig)?])
}

/// Equal hosts under equal leaf switches, under one root.
#[derive(Clone, Copy)]
struct UniformCluster {
    leaves: usize,
    hosts_a_leaf: usize,
    slots: usize,
}

impl UniformCluster {
    const OPTIONS: [&str; 5] = ["map", "--hostfile", "hosts", "--topology", "topology.conf"];

    fn new([leaves, hosts_a_leaf, slots]: [usize; 3]) -> Self {
        Self { leaves, hosts_a_leaf, slots }
    }

    /// Writes the cluster's description for Lockstep and for Scotch.
    fn write(self, rig: &BenchRig) -> Result<()> {
        let Self { leaves, hosts_a_leaf, slots } = self;
        let host = |number| format!("n{number} slots={slots} sockets=2 cores={slots}\n");
        fs::write(rig.path("hosts"), (0..leaves * hosts_a_leaf).map(host).collect::<String>())?;
        let leaf = |leaf: usize| {
            let (first, next) = (leaf * hosts_a_leaf, (leaf + 1) * hosts_a_leaf);
            format!("SwitchName=s{leaf} Nodes=n[{first}-{}]\n", next - 1)
        };
        let root = format!("SwitchName=root Switches=s[0-{}]\n", leaves - 1);
        fs::write(rig.path("topology.conf"), (0..leaves).map(leaf).collect::<String>() + &root)?;
        Ok(fs::write(rig.path("target"), format!("tleaf 2 {leaves} 2 {hosts_a_leaf} 2\n"))?)
    }

    /// The sum of bytes times network links, given each rank's host.
    fn cost(self, pattern: &TrafficPattern, hosts: &[usize]) -> Result<f64> {
        ensure!(hosts.len() == pattern.ranks, "{} of {} ranks", hosts.len(), pattern.ranks);
        let links = |a: usize, b: usize| match a / self.hosts_a_leaf == b / self.hosts_a_leaf {
            true => 2 * u64::from(a != b),
            false => 4,
        };
        let costs = pattern.flows.iter().map(|&(a, b, bytes)| bytes * links(hosts[a], hosts[b]));
        Ok(costs.sum::<u64>() as f64)
    }
}

fn speed(rig: &BenchRig) -> Result<ResultTable> {
    step("Mapping 100,000 ranks");
    UniformCluster::new([125, 25, 32]).write(rig)?;
    fs::write(
        rig.path("traffic.json"),
        TrafficPattern::stencil([50, 50, 40], false).shuffled().report(),
    )?;
    let seconds = |options: &str, should_succeed: bool| -> Result<Measurements> {
        let mut sample = Measurements::default();
        for _ in 0..rig.rounds(3) {
            let mut map = rig.product("lockstep");
            map.args(UniformCluster::OPTIONS).arg("--json").args(options.split(' '));
            let began = Instant::now();
            let status = map.stdout(Stdio::null()).stderr(Stdio::null()).status()?;
            sample.push(began.elapsed().as_secs_f64());
            ensure!(status.success() == should_succeed, "lockstep map {options}: {status}");
        }
        Ok(sample)
    };

    let caption = "Mapping 100,000 ranks to 3,125 hosts under 125 switches";
    let mut table = ResultTable::new(caption, &["Mapping", "Seconds", "Target"]);
    let mut row = |name: &str, seconds: f64| {
        table.row([name.into(), format!("{seconds:.2}"), verdict("under 1 s", seconds < 1.0)]);
    };
    row("By slot", seconds("-n 100000", true)?.median());
    let bound = "-n 100000 --map-by socket --bind-to core";
    row("By socket, bound to cores", seconds(bound, true)?.median());
    // Asking for the wrong number of ranks ends the command just after it has read its files, which
    // gives the reading time.
    let reading = seconds("--traffic traffic.json -n 1", false)?.median();
    row("By traffic, files read", seconds("--traffic traffic.json", true)?.median() - reading);
    table.row(["Reading the report and the other files".into(), format!("{reading:.2}")]);
    Ok(table)
}

fn quality(rig: &BenchRig) -> Result<ResultTable> {
    step("Measuring the traffic of LAMMPS");
    let (ranks, clusters) = rig.pick((48, [[2, 3, 8], [3, 4, 4]]), (12, [[2, 2, 3], [3, 2, 2]]));
    let lammps = lammps(rig, ranks)?;
    let mut cases = vec![
        ("LAMMPS", lammps.clone(), clusters[0]),
        ("LAMMPS, shuffled", lammps.clone().shuffled(), clusters[0]),
        ("LAMMPS, shuffled", lammps.shuffled(), clusters[1]),
    ];
    for (name, sides, is_periodic, cluster) in [
        ("32 × 32 grid", [32, 32, 1], false, [4, 8, 32]),
        ("30 × 20 grid", [30, 20, 1], false, [5, 6, 20]),
        ("64 × 64 torus", [64, 64, 1], true, [8, 16, 32]),
        ("8 × 8 × 8 torus", [8, 8, 8], true, [4, 8, 16]),
        ("12 × 12 × 12 grid", [12, 12, 12], false, [3, 12, 48]),
        ("16 × 16 × 16 torus", [16, 16, 16], true, [8, 8, 64]),
        ("32 × 32 × 16 grid", [32, 32, 16], false, [16, 16, 64]),
    ] {
        cases.push((name, TrafficPattern::stencil(sides, is_periodic).shuffled(), cluster));
    }

    step("Mapping by traffic, and with Scotch");
    let header = ["Traffic", "Switches × hosts × slots", "Of by slot", "Of Scotch", "Target"];
    let mut table = ResultTable::new("Bytes times links after mapping by traffic", &header);
    for (name, pattern, shape) in cases {
        let cluster = UniformCluster::new(shape);
        cluster.write(rig)?;
        fs::write(rig.path("traffic.json"), pattern.report())?;
        fs::write(rig.path("graph"), pattern.scotch_graph())?;
        let ours = cluster.cost(&pattern, &by_lockstep(rig)?)?;
        let in_order: Vec<_> = (0..pattern.ranks).map(|rank| rank / cluster.slots).collect();
        let by_slot = cluster.cost(&pattern, &in_order)?;
        let mut scotch = f64::INFINITY;
        for strategy in SCOTCH_STRATEGIES {
            scotch = scotch.min(cluster.cost(&pattern, &by_scotch(rig, strategy)?)?);
        }
        table.row([
            name.into(),
            shape.map(|count| count.to_string()).join(" × "),
            format!("{:.3}", ours / by_slot),
            format!("{:.3}", ours / scotch),
            verdict("at most 1.05", ours <= 1.05 * scotch),
        ]);
    }
    Ok(table)
}

fn lammps(rig: &BenchRig, ranks: usize) -> Result<TrafficPattern> {
    let launcher = Mpi::Openmpi.launcher(RankLayout::Crowd(ranks));
    let line = format!("{launcher} lmp -in melt.in -var steps 20 -log none");
    let options = ["--probe", "pmpi", "--budget", "off", "--", "bash", "-c", &line];
    rig.lockstep("run", &options)?.report.job_with(ranks)?;
    TrafficPattern::from_report(&fs::read(rig.path("report.json"))?)
}

fn by_lockstep(rig: &BenchRig) -> Result<Vec<usize>> {
    #[derive(Deserialize)]
    struct MapOutput {
        ranks: Vec<MapOutputRank>,
    }
    #[derive(Deserialize)]
    struct MapOutputRank {
        host: String,
    }
    let mut map = rig.product("lockstep");
    let json =
        map.args(UniformCluster::OPTIONS).args(["--traffic", "traffic.json", "--json"]).read()?;
    let MapOutput { ranks } = serde_json::from_str(&json)?;
    ranks.iter().map(|rank| Ok(rank.host.trim_start_matches('n').parse()?)).collect()
}

/// Scotch may put a few ranks too many on a host. That only improves its figure, so it is allowed.
fn by_scotch(rig: &BenchRig, strategy: &[&str]) -> Result<Vec<usize>> {
    let text = rig.shell(&format!("scotch_gmap -Cd {} graph target", strategy.join(" "))).read()?;
    let pair = |line: &str| -> Option<(usize, usize)> {
        let (rank, host) = line.split_once('\t')?;
        Some((rank.parse().ok()?, host.parse().ok()?))
    };
    let pairs: Option<Vec<_>> = text.lines().skip(1).map(pair).collect();
    let mut pairs = pairs.context("cannot read Scotch's mapping")?;
    pairs.sort_unstable();
    Ok(pairs.into_iter().map(|(_, host)| host).collect())
}
