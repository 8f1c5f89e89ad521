//! The controller's CPU and memory use with thousands of simulated agents.

mod crowd;

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::crowd::Crowd;
use super::loopback::LoopbackCluster;
use super::rig::BenchRig;
use super::sample::Measurements;
use super::table::{ResultTable, percent, verdict};
use crate::shell::{RunCommand, step};

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    let header =
        ["Agents", "Queued", "Running", "Share of a core", "Peak memory", "`jobs`, ms", "Target"];
    let mut load = ResultTable::new("One controller with simulated agents of 64 cores.", &header);
    for agents in rig.pick([200, 2000], [10, 100]) {
        step(format!("{agents} simulated agents"));
        load.row(under_load(rig, agents, agents * 50)?);
    }
    Ok(load)
}

fn under_load(rig: &BenchRig, agents: usize, queued: usize) -> Result<Vec<String>> {
    let cluster = LoopbackCluster::start(rig, &format!("crowd{agents}"), &[])?;
    let crowd = Crowd::new(&cluster.directory, &cluster.address)?;
    // About `agents` jobs leave the queue to run, so submit that many more.
    crowd.submit(queued + agents)?;
    crowd.join(agents)?;
    cluster.wait_for_nodes(agents)?;
    sleep(Duration::from_secs(rig.pick(10, 1)));

    let (began, before, mut listings) =
        (Instant::now(), cluster.controller.cpu_time()?, Measurements::default());
    for _ in 0..rig.pick(15, 2) {
        sleep(Duration::from_secs(1));
        let asked = Instant::now();
        cluster.lockstep(&["jobs"]).read()?;
        listings.push(asked.elapsed().as_secs_f64() * 1e3);
    }
    let share = (cluster.controller.cpu_time()? - before).div_duration_f64(began.elapsed());
    let megabytes = cluster.controller.megabytes("VmHWM")?;

    ensure!(!cluster.controller.log().contains("out of reach"), "an agent lost its connection");
    let listing: Value =
        serde_json::from_str(&cluster.lockstep(&["jobs", "--json", "--limit", "5000"]).read()?)?;
    let jobs = listing["jobs"].as_array().context("no jobs")?;
    let running = jobs.iter().filter(|job| job["state"] != "pending").count();
    let waiting = listing["omitted"].as_u64().unwrap_or(0) as usize + jobs.len() - running;
    let is_met = share < 1.0 && megabytes < 500.0 && listings.median() <= 200.0;
    let counts = [agents, waiting, running].map(|count| count.to_string());
    let figures = [
        percent(share),
        format!("{megabytes:.0} MB"),
        listings.spread(0),
        verdict("< 1 core, < 500 MB, ≤ 200 ms", is_met),
    ];
    Ok(counts.into_iter().chain(figures).collect())
}
