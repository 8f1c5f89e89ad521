//! The collector beside thousands of simulated agents, with a large job and a long history.

mod nodes;
mod part;

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rusqlite::Connection;

use self::nodes::{LARGE_JOB, SimulatedNodes};
use self::part::RANKS;
use super::loopback::LoopbackCluster;
use super::rig::BenchRig;
use super::table::{ResultTable, percent, verdict};
use crate::shell::{RunCommand, step};

pub fn measure(rig: &BenchRig) -> Result<ResultTable> {
    let (count, large_ranks, stored) = rig.pick((2000, 100_000, 1_000_000), (20, 1000, 1000));
    let title = format!("One collector with {count} simulated nodes of {RANKS} ranks.");
    let mut table = ResultTable::new(&title, &["Quantity", "Measured", "Target"]);
    let mut row = |quantity: &str, measured: String, target: &str, is_met: bool| {
        table.row(vec![quantity.into(), measured, verdict(target, is_met)]);
    };
    let cluster = LoopbackCluster::start(rig, "collector", &["--collect"])?;
    let seconds = |arguments: &[&str], expected: &str| {
        let began = Instant::now();
        let printed = cluster.lockstep(arguments).read()?;
        ensure!(printed.contains(expected), "{arguments:?} printed {printed}");
        Ok(began.elapsed().as_secs_f64())
    };

    step(format!("{count} simulated nodes"));
    let large_nodes = u32::div_ceil(large_ranks, RANKS);
    let nodes = SimulatedNodes::join(&cluster, count, large_nodes)?;
    cluster.wait_for_nodes(count as usize)?;
    let (began, before) = (Instant::now(), cluster.controller.cpu_time()?);
    sleep(Duration::from_secs(rig.pick(20, 2)));
    let share = (cluster.controller.cpu_time()? - before).div_duration_f64(began.elapsed());
    let megabytes = cluster.controller.megabytes("VmHWM")?;
    row("share of a core", percent(share), "< 100%", share < 1.0);
    row("peak memory", format!("{megabytes:.0} MB"), "< 1,000 MB", megabytes < 1000.0);

    step("A large job");
    nodes.end_large_job();
    let (job, ranks) = (LARGE_JOB.to_string(), format!("{} ranks", large_nodes * RANKS));
    let (shown_s, slowest_s) = std::thread::scope(|scope| {
        let (report, mut slowest_s) = (scope.spawn(|| seconds(&["report", &job], &ranks)), 0.0);
        while !report.is_finished() {
            slowest_s = seconds(&["history"], "job")?.max(slowest_s);
            sleep(Duration::from_millis(200));
        }
        anyhow::Ok((report.join().expect("it does not panic")?, slowest_s))
    })?;
    let megabytes = cluster.controller.megabytes("VmHWM")?;
    let large = format!("report of {ranks}");
    row(&large, format!("{shown_s:.1} s"), "< 10 s", shown_s < 10.0);
    row("slowest other request meanwhile", format!("{slowest_s:.2} s"), "< 1 s", slowest_s < 1.0);
    row("peak memory with it", format!("{megabytes:.0} MB"), "< 1,000 MB", megabytes < 1000.0);
    ensure!(!cluster.controller.log().contains("out of reach"), "an agent lost its connection");
    drop(nodes);

    step("A long history");
    plant_history(&Connection::open(cluster.directory.join("collector.db"))?, stored)?;
    for by in ["job", "user", "account", "program"] {
        let taken_s = seconds(&["history", "--by", by], "core-hours")?;
        row(
            &format!("history of {stored} jobs, by {by}"),
            format!("{taken_s:.2} s"),
            "< 1 s",
            taken_s < 1.0,
        );
    }
    Ok(table)
}

/// Jobs of 1,000 users, 100 accounts and 300 programs, which ended 20 s apart.
fn plant_history(store: &Connection, jobs: u32) -> Result<()> {
    store.execute(
        "WITH RECURSIVE ids (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM ids WHERE n < ?1)
         INSERT INTO summaries SELECT n, n, 2000 + n % 1000, unixepoch() - 20 * (?1 - n), 7200,
             7200 - n % 7200, n % 7200, 1, 'Load imbalance', 'account' || (n % 100),
             'program' || (n % 300), n, 0, 0, 0, n % 7200, 0, 0, 0 FROM ids",
        [jobs],
    )?;
    Ok(())
}
