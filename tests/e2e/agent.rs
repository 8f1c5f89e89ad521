//! `node-agent` finds jobs that a plain `mpirun` started, and exports them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::{BpfObject, need_program};
use lockstep_tests::metrics::{self, CALLS};
use lockstep_tests::{
    Ledger, Mpi, Products, Rig, Route, Suite, TestAgent, cmd, each_mpi_and_route,
};
use nix::sys::signal::Signal;

pub fn register(suite: &mut Suite) {
    suite.test("portable_plain_mpirun", plain_mpirun);
    for (mpi, route) in each_mpi_and_route() {
        let mut test = |name: &str, body: fn(&Rig, &TestAgent, Mpi) -> Result<()>| {
            let name = format!("{name}::{mpi}::{route}");
            suite.test(name, move |rig| body(rig, &TestAgent::start(rig, route)?, mpi));
        };
        test("every_family", |rig, agent, mpi| agent.ensure_observes(&rig.job(mpi, "families.c")?));
        test("threads", |rig, agent, mpi| agent.ensure_observes(&rig.job(mpi, "threads.c")?));
        test("two_jobs_at_once", two_jobs_at_once);
        test("killed_rank", killed_rank);
    }
    for route in Route::BOTH {
        suite.test(format!("leaves_a_rank_to_run::{route}"), move |rig| beside_run(rig, route));
    }
    suite.test("two_agents_count_a_rank_once", two_agents_count_a_rank_once);
    suite.test("two_routes_count_a_rank_once", two_routes_count_a_rank_once);
    suite.test("counters_never_fall", counters_never_fall);
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        suite.test(format!("job_outlives_{signal}"), move |rig| job_outlives(rig, signal));
    }
    suite.test("promtool_finds_nothing_wrong", promtool_finds_nothing_wrong);
    suite.test("prometheus_scrapes_it", prometheus_scrapes_it);
}

fn plain_mpirun(rig: &Rig) -> Result<()> {
    let job = rig.job(Mpi::Mpich, "ring.c")?;
    TestAgent::start_with(rig, &Products::built()?, Route::best(), &[])?.ensure_observes(&job)
}

fn two_jobs_at_once(rig: &Rig, agent: &TestAgent, mpi: Mpi) -> Result<()> {
    let short = rig.job(mpi, "ring.c")?.arg("pause");
    let long = short.named("long").arg("long");
    let launchers = [&short, &long].map(|job| rig.spawn(&agent.visible(job.command())));
    agent.wait_for_ranks(4)?;
    ensure!(agent.metrics()?.sum("lockstep_jobs") == 2.0);
    short.release()?;
    long.release()?;
    for launcher in launchers {
        launcher?.wait()?.succeeded()?;
    }
    agent.ensure_exact(&[&short, &long])
}

fn killed_rank(rig: &Rig, agent: &TestAgent, mpi: Mpi) -> Result<()> {
    let job = rig.job(mpi, "ring.c")?.arg("kill");
    rig.run(&agent.visible(job.command()))?.failed()?;
    agent.ensure_exact(&[&job])
}

/// The agent must not export a job that `lockstep run` observes. The second job, which it must
/// export, shows that it was watching.
fn beside_run(rig: &Rig, route: Route) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    let job = rig.job(Mpi::Mpich, "ring.c")?;
    rig.observe(route, &job.command())?.ensure_exact(&job.ledgers()?)?;
    agent.ensure_observes(&job.named("plain").arg("long"))
}

fn two_agents_count_a_rank_once(rig: &Rig) -> Result<()> {
    let agents = [TestAgent::start(rig, Route::Ebpf)?, TestAgent::start(rig, Route::Ebpf)?];
    let job = rig.job(Mpi::OpenMpi, "ring.c")?;
    rig.run(&job.command())?.succeeded()?;
    let made = Ledger::counts(&job.ledgers()?);
    rig.eventually(|| {
        let mut exported = BTreeMap::<String, f64>::new();
        for agent in &agents {
            for (function, count) in agent.final_metrics(0)?.by_job(CALLS).into_values().flatten() {
                *exported.entry(function).or_default() += count;
            }
        }
        ensure!(exported == made, "made {made:?}\nexported {exported:?}");
        Ok(())
    })
}

fn two_routes_count_a_rank_once(rig: &Rig) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    let job = rig.job(Mpi::Mpich, "ring.c")?;
    rig.run(&agent.with_shim(job.command()))?.succeeded()?;
    agent.ensure_exact(&[&job])
}

/// Estimates are revised while a job with removed probes runs, which is when a counter could most
/// easily fall.
fn counters_never_fall(rig: &Rig) -> Result<()> {
    let agent = TestAgent::start(rig, Route::best())?;
    let job = rig.job(Mpi::Mpich, "hot.c")?;
    let _launcher = rig.spawn(&agent.visible(job.command()))?;
    let mut highest = BTreeMap::new();
    rig.eventually(|| {
        let metrics = agent.metrics()?;
        let ended = job.ledgers().is_ok() && metrics.sum("lockstep_jobs") == 0.0;
        for sample in metrics.0.iter().filter(|sample| sample.name.ends_with("_total")) {
            let before = highest.insert((sample.name.clone(), sample.labels.clone()), sample.value);
            assert!(before <= Some(sample.value), "{sample:?} was {before:?}");
        }
        ensure!(ended && metrics.sum(CALLS) > 0.0, "the job has not been seen to end");
        Ok(())
    })
}

fn job_outlives(rig: &Rig, signal: Signal) -> Result<()> {
    let agent = TestAgent::start(rig, Route::Ebpf)?;
    let job = rig.job(Mpi::Mpich, "ring.c")?.arg("pause");
    let launcher = rig.spawn(&job.command())?;
    agent.wait_for_ranks(2)?;
    let objects = BpfObject::held_by(agent.process.pid());
    ensure!(!objects.is_empty(), "the agent holds no probes");
    agent.process.signal(signal)?;
    ensure!(agent.process.wait()?.code() == if signal == Signal::SIGKILL { 137 } else { 0 });
    crate::chaos::ensure_unloaded(rig, &objects)?;
    job.release()?;
    launcher.wait()?.succeeded().map(drop)
}

fn promtool_finds_nothing_wrong(rig: &Rig) -> Result<()> {
    need_program("promtool")?;
    let agent = TestAgent::start(rig, Route::best())?;
    let ended = rig.job(Mpi::Mpich, "families.c")?;
    agent.ensure_observes(&ended)?;
    let running = rig.job(Mpi::Mpich, "ring.c")?.named("running").arg("pause");
    let _launcher = rig.spawn(&agent.visible(running.command()))?;
    agent.wait_for_ranks(2)?;

    std::fs::write(rig.path("scrape"), metrics::get(&agent.address, "/metrics")?)?;
    let output = rig.run(&cmd!["sh", "-c", "promtool check metrics < scrape"])?.succeeded()?;
    ensure!(output.stdout.is_empty() && output.stderr.is_empty());
    let metrics = agent.metrics()?;
    ensure!(metrics.by_job("lockstep_mpi_seconds_total").len() == 2);
    for sample in &metrics.0 {
        ensure!(sample.name.starts_with("lockstep_"), "{sample:?}");
        ensure!(sample.label("rank").is_empty() && sample.label("pid").is_empty(), "{sample:?}");
    }
    Ok(())
}

fn prometheus_scrapes_it(rig: &Rig) -> Result<()> {
    need_program("prometheus")?;
    let agent = TestAgent::start(rig, Route::best())?;
    let config = serde_json::json!({
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [agent.address]}]}],
    });
    std::fs::write(rig.path("prometheus.yml"), config.to_string())?;
    let flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=series"];
    let command = cmd!["prometheus", "--web.listen-address=127.0.0.1:0"].args(flags);
    let mut prometheus = rig.spawn(&command)?;
    let address = prometheus.logged_address("msg=\"Listening on\" address=")?;

    let job = rig.job(Mpi::OpenMpi, "ring.c")?;
    agent.ensure_observes(&job)?;
    let made = Ledger::counts(&job.ledgers()?);
    rig.eventually(|| {
        let answer = metrics::get(&address, &format!("/api/v1/query?query={CALLS}"))?;
        let answer: serde_json::Value = serde_json::from_str(&answer)?;
        let mut stored = BTreeMap::new();
        for series in answer["data"]["result"].as_array().context("no result")? {
            let function = series["metric"]["function"].as_str().context("no function")?;
            let value = series["value"][1].as_str().context("no value")?;
            stored.insert(function.to_owned(), value.parse::<f64>()?);
        }
        ensure!(stored == made, "made {made:?}\nPrometheus has {stored:?}");
        Ok(())
    })
}
