//! A cluster: how well nodes switch together, how soon a job runs, and what sharing gains.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::loopback::LoopbackCluster;
use super::rig::BenchRig;
use super::sample::Measurements;
use super::slurm::BenchSlurm;
use super::table::{ResultTable, verdict};
use crate::shell::{RunCommand, quote, step};

const SLICE: Duration = Duration::from_millis(20);

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    let mut table = ResultTable::new(
        "A cluster of two agents, one on each core.",
        &["Quantity", "Measured", "Target"],
    );
    step("Two nodes that switch together");
    let cluster = LoopbackCluster::start(
        rig,
        "pair",
        &["--policy", "gang", "-t", &SLICE.as_millis().to_string()],
    )?;
    let agents = cluster.two_agents()?;
    let skews = skews(&cluster)?;
    let at = |fraction: f64| skews[((skews.len() - 1) as f64 * fraction).round() as usize] * 1e3;
    table.row([
        format!("skew of {} freezes and thaws, median", skews.len()),
        format!("{:.3} ms", at(0.5)),
    ]);
    table.row([
        "the same, 99th percentile".into(),
        format!("{:.3} ms", at(0.99)),
        verdict("≤ 1 ms", at(0.99) <= 1.0),
    ]);

    step("A trivial job, beside Slurm");
    let [srun, ours] = latencies(&cluster)?;
    let ratio = ours.over(&srun);
    table.row(["`srun true`, ms".into(), srun.spread(1)]);
    table.row(["`submit true` and `wait`, ms".into(), ours.spread(1)]);
    table.row(["their ratio".into(), ratio.spread(2), verdict("< 0.5", ratio.median() < 0.5)]);

    drop((agents, cluster));

    step("Imbalanced jobs across two nodes");
    let ratio = sharing_gain(rig)?;
    table.row(["two skewed jobs, `adaptive` over `serial`".into(), ratio.spread(2)]);

    Ok(table)
}

/// The time from each freeze and thaw on one node to the nearest on the other, in ascending order.
fn skews(cluster: &LoopbackCluster) -> Result<Vec<f64>> {
    let rig = cluster.rig;
    let program = format!("./gaps.{}", rig.mpis[rig.mpis.len() - 1].suffix());
    let (seconds, shortest) = (rig.pick("12", "3"), (SLICE / 2).as_secs_f64().to_string());
    let submit =
        |name| cluster.lockstep(&["submit", "-n", "2", &program, name, seconds, &shortest]).read();
    let ids = [submit("first")?, submit("second")?];
    cluster.lockstep(&["wait", ids[0].trim(), ids[1].trim()]).read()?;

    let gaps = |file: &str| -> Result<Vec<(f64, f64)>> {
        let text = fs::read_to_string(rig.path(file))?;
        let gap = |line: &str| {
            line.split_once(' ').and_then(|(from, to)| from.parse().ok().zip(to.parse().ok()))
        };
        text.lines().map(|line| gap(line).context("a line is not two times")).collect()
    };
    let mut skews = Vec::new();
    for job in ["first", "second"] {
        let (here, there) = (gaps(&format!("{job}.0"))?, gaps(&format!("{job}.1"))?);
        ensure!(here.len() > 40, "the jobs did not take turns");
        // Skip the first and last gaps, when the other job is starting or ending on the same cores.
        for &(frozen, thawed) in &here[15..here.len() - 15] {
            let nearest = |edge: fn(&(f64, f64)) -> f64, time: f64| {
                there.iter().map(|gap| (edge(gap) - time).abs()).fold(f64::MAX, f64::min)
            };
            skews.extend([nearest(|gap| gap.0, frozen), nearest(|gap| gap.1, thawed)]);
        }
    }
    skews.sort_by(f64::total_cmp);
    Ok(skews)
}

/// The time of two jobs under `adaptive` over that under `serial`. Each has one rank on each node,
/// and their heavy ranks are on different nodes.
fn sharing_gain(rig: &BenchRig) -> Result<Measurements> {
    let program = format!("./step.{}", rig.mpis[rig.mpis.len() - 1].suffix());
    let mut times: [Measurements; 2] = Default::default();
    for round in 0..rig.rounds(3) {
        for (policy, sample) in ["serial", "adaptive"].into_iter().zip(&mut times) {
            let cluster =
                LoopbackCluster::start(rig, &format!("{policy}{round}"), &["--policy", policy])?;
            let (_agents, began) = (cluster.two_agents()?, Instant::now());
            for heavy in [0, 1] {
                let line = format!(
                    "submit -n 2 {program} --rate {} --seconds 3 --step-us 20000 --heavy {heavy}",
                    rig.rate
                );
                cluster.lockstep(&line.split(' ').collect::<Vec<_>>()).read()?;
            }
            cluster.lockstep(&["wait", "1", "2"]).read()?;
            sample.push(began.elapsed().as_secs_f64());
        }
    }
    Ok(times[1].over(&times[0]))
}

/// The milliseconds that a trivial job takes under Slurm, and under Lockstep.
fn latencies(cluster: &LoopbackCluster) -> Result<[Measurements; 2]> {
    let rig = cluster.rig;
    fs::write(rig.path("latency.sh"), include_str!("latency.sh"))?;
    let (slurm, lockstep) = (BenchSlurm::start(rig, "pgid")?, rig.product("lockstep"));
    let lockstep = quote(&lockstep.get_program().to_string_lossy());
    let mut script = slurm.shell(&format!("bash latency.sh {} {lockstep}", rig.pick(21, 3)));
    let mut samples: [Measurements; 2] = Default::default();
    for line in script.env("LOCKSTEP_STATE_DIR", &cluster.directory).read()?.lines() {
        let times: Vec<f64> = line.split(' ').map(str::parse).collect::<Result<_, _>>()?;
        for (sample, span) in samples.iter_mut().zip(times.chunks_exact(2)) {
            sample.push((span[1] - span[0]) * 1e3);
        }
    }
    Ok(samples)
}
