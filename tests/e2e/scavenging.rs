//! A scavenger job runs in a main job's waiting time on two Slurm nodes, and nothing that ends or
//! stops either job, or the agent, leaves a rank behind.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_tests::cluster::{HEAD, USERS};
use lockstep_tests::host::{descendants, frozen_by};
use lockstep_tests::{Cmd, Mpi, Rig, Suite, TestJob, TestProcess, TestSite, cmd};
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde_json::Value;

/// A limit that is never reached, so that parks go on however busy the machine is.
const FLAGS: [&str; 4] = ["--scavenge", "scavenge", "--max-slowdown", "50%"];
const MAIN: usize = 0;
const SCAVENGER: usize = 1;

pub fn register(suite: &mut Suite) {
    suite.test("both_jobs_are_billed", both_jobs_are_billed);
    suite.test("a_job_can_opt_out", a_job_can_opt_out);
    suite.test("the_agent_can_be_killed", the_agent_can_be_killed);
    suite.test("a_scavenger_can_end_with_no_agent", a_scavenger_can_end_with_no_agent);
    for (name, which) in [("main", MAIN), ("scavenger", SCAVENGER)] {
        suite.test(format!("suspended_and_cancelled::{name}"), move |rig| {
            suspended_and_cancelled(rig, which)
        });
        suite.test(format!("timed_out::{name}"), move |rig| timed_out(rig, which));
    }
    suite.test("a_mistyped_partition_is_named", a_mistyped_partition_is_named);
    suite.test("an_unsafe_node_only_observes", an_unsafe_node_only_observes);
}

/// The lines of the manual for `slurm.conf`.
fn partitions() -> &'static str {
    let page = include_str!("../../docs/scavenging.md");
    page.split("```text\n").nth(1).and_then(|it| it.split("```").next()).unwrap_or_default()
}

/// A main job and a scavenger, each with one rank on each node.
struct SharedNodes<'rig> {
    rig: &'rig Rig,
    site: TestSite<'rig>,
    jobs: [TestJob<'rig>; 2],
    ids: [String; 2],
    ranks: [[Pid; 2]; 2],
}

impl<'rig> SharedNodes<'rig> {
    /// `variable` is for the main job.
    fn start(rig: &'rig Rig, variable: &str) -> Result<Self> {
        Self::start_under(rig, "", [cmd!["env", variable], cmd!["env"]])
    }

    /// With more `settings` for Slurm, and each job's ranks under its wrapper.
    fn start_under(rig: &'rig Rig, settings: &str, [main, scavenger]: [Cmd; 2]) -> Result<Self> {
        let site = TestSite::start_with(rig, &[partitions(), settings].concat(), &FLAGS)?;
        let job = rig
            .job(Mpi::Mpich, "waits.c")?
            .launched_by(cmd!["srun", "--mpi=pmi2"])
            .arg("allreduce");
        let jobs = [
            job.named("main").each_rank_under(main),
            job.named("scavenger").arg("mirrored").each_rank_under(scavenger),
        ];
        let submit = |which: usize, partition| {
            let sbatch = cmd![
                "sbatch",
                "--parsable",
                "-N2",
                "-t10",
                "-p",
                partition,
                "--wrap",
                jobs[which].command()
            ];
            let id = site.run(HEAD, USERS[which], &sbatch)?.succeeded()?.stdout.trim().to_owned();
            jobs[which].wait_until_paused().with_context(|| site.slurm.output(&id)).map(|_| id)
        };
        // The scavenger comes first, since it would be slow to start beside the other.
        let (scavenger, main) = (submit(SCAVENGER, "scavenge")?, submit(MAIN, "main")?);
        let ranks = [jobs[MAIN].pids()?, jobs[SCAVENGER].pids()?];
        Ok(Self { rig, site, jobs, ids: [main, scavenger], ranks })
    }

    fn lending(rig: &'rig Rig) -> Result<Self> {
        let nodes = Self::start(rig, "LOCKSTEP_LEND=on")?;
        nodes.wait_until_parked().map(|()| nodes)
    }

    /// Waits until the main job's light rank, which is on the second node, is parked.
    fn wait_until_parked(&self) -> Result<()> {
        let parked = self.rig.until(|| Ok(frozen_by(self.ranks[MAIN][1]) == Some("signal")));
        parked.with_context(|| self.site.daemon(2).map(TestProcess::stderr).unwrap_or_default())
    }

    fn report(&self, which: usize) -> Result<Value> {
        let report = cmd!["lockstep", "report", self.ids[which], "--report", "report.json"];
        self.site.run(HEAD, 0, &report)?.succeeded()?;
        Ok(serde_json::from_str::<Value>(&self.rig.read("report.json")?)?["jobs"][0].take())
    }

    /// Lets a job end by itself. Its ranks check that every round gave the same result.
    fn complete(&self, which: usize) -> Result<()> {
        self.jobs[which].release()?;
        self.site.slurm.wait_for(&self.ids[which], "COMPLETED")
    }

    /// Checks that one job has ended in this state with all its ranks, and that the other goes on.
    fn ensure_only_ended(&self, which: usize, state: &str) -> Result<()> {
        self.site.slurm.wait_for(&self.ids[which], state)?;
        self.rig.until(|| Ok(!descendants().iter().any(|pid| self.ranks[which].contains(pid))))?;
        self.complete(1 - which)?;
        self.site.slurm.wait_until_idle()?;
        let is_ours = |it: &std::path::PathBuf| it.to_string_lossy().contains("-scavenger-");
        self.rig.until(|| Ok(!self.rig.cgroups().iter().any(is_ours)))
    }
}

/// The cores that the processes use in the next second.
fn cores_used(pids: [Pid; 2]) -> Result<f64> {
    let cpu_s = || {
        pids.iter()
            .map(|&pid| Ok(Duration::from(ClockId::pid_cpu_clock_id(pid)?.now()?).as_secs_f64()))
            .sum::<Result<f64>>()
    };
    let before_s = cpu_s()?;
    sleep(Duration::from_secs(1));
    Ok(cpu_s()? - before_s)
}

fn both_jobs_are_billed(rig: &Rig) -> Result<()> {
    let nodes = SharedNodes::lending(rig)?;
    for pid in nodes.ranks.concat() {
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        ensure!(cgroups.contains("/step_0"), "{cgroups}");
    }
    rig.until(|| {
        let bill = &nodes.report(MAIN)?["lending"];
        Ok(bill["lent_core_s"].as_f64() > Some(1.0) && bill["slowdown"].is_number())
    })?;
    nodes.complete(MAIN)?;
    nodes.ensure_only_ended(MAIN, "COMPLETED")?;
    let [main, scavenger] = [nodes.report(MAIN)?, nodes.report(SCAVENGER)?];
    let lent_s = main["lending"]["lent_core_s"].as_f64().context("no bill")?;
    // The scavenger has also had the cores while the main job had no ranks.
    let borrowed_s = scavenger["lending"]["borrowed_core_s"].as_f64().context("no bill")?;
    ensure!(
        (1.0..borrowed_s * 1.01).contains(&lent_s),
        "{lent_s} s were lent, and {borrowed_s} s borrowed"
    );
    // The kernel gives an idle cgroup a little time even while nobody is parked.
    let parked_s: f64 = main["ranks"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|it| it["parked_s"].as_f64())
        .sum();
    let wall_s = main["wall_s"].as_f64().context("no time")?;
    ensure!(lent_s < parked_s + 0.25 * wall_s, "{lent_s} s were lent, and {parked_s} s parked");
    for (which, phrase) in [(MAIN, "lent about"), (SCAVENGER, "borrowed about")] {
        let text = nodes
            .site
            .run(HEAD, USERS[which], &cmd!["lockstep", "report", nodes.ids[which]])?
            .succeeded()?
            .stdout;
        ensure!(text.contains(phrase), "{text}");
    }
    rig.eventually(|| {
        let history =
            nodes.site.run(HEAD, 0, &cmd!["lockstep", "history", "--json"])?.succeeded()?.stdout;
        let total = serde_json::from_str::<Value>(&history)?["total"].take();
        let hours = total["lent_core_hours"].as_f64().context("no bill")?;
        ensure!(
            (hours * 3600.0 - lent_s).abs() < 0.01 * lent_s
                && total["slowdown_range"][1].as_f64() > total["slowdown"].as_f64(),
            "{history}"
        );
        Ok(())
    })
}

fn a_job_can_opt_out(rig: &Rig) -> Result<()> {
    let nodes = SharedNodes::start(rig, "LOCKSTEP_LEND=0")?;
    rig.until(|| Ok(cores_used(nodes.ranks[SCAVENGER])? < 0.05))?;
    // A round of stretches passes, in which any other job would lend.
    sleep(Duration::from_secs(4));
    nodes.complete(MAIN)?;
    let main = nodes.report(MAIN)?;
    ensure!(main["lending"].is_null(), "{main}");
    ensure!(
        main["ranks"].as_array().context("no ranks")?.iter().all(|it| it["parked_s"] == 0.0),
        "{main}"
    );
    nodes.ensure_only_ended(MAIN, "COMPLETED")
}

fn the_agent_can_be_killed(rig: &Rig) -> Result<()> {
    let mut nodes = SharedNodes::lending(rig)?;
    for kills_guardian in [false, true] {
        let agent = nodes.site.daemon(2)?.pid();
        let is_guardian = |pid: &Pid| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            status.contains("freeze-guardian") && status.contains(&format!("PPid:\t{agent}\n"))
        };
        let guardian = descendants().into_iter().find(is_guardian).context("no guardian")?;
        // The agent is stopped first, so that it dies in a park.
        rig.until(|| {
            kill(agent, Signal::SIGCONT)?;
            nodes.wait_until_parked()?;
            kill(agent, Signal::SIGSTOP)?;
            sleep(Duration::from_millis(20));
            Ok(frozen_by(nodes.ranks[MAIN][1]).is_some())
        })?;
        if kills_guardian {
            kill(guardian, Signal::SIGKILL)?;
        }
        nodes.site.kill_daemon(2)?;
        rig.until(|| Ok(frozen_by(nodes.ranks[MAIN][1]).is_none()))?;
        // Only the scavenger starves.
        let [main, scavenger] = nodes.ranks.map(|ranks| cores_used([ranks[1]; 2]));
        ensure!(main? > 10.0 * scavenger?);
        nodes.site.start_daemon_with(2, &FLAGS)?;
        nodes.wait_until_parked()?;
    }
    nodes.complete(MAIN)?;
    nodes.complete(SCAVENGER)?;
    nodes.site.slurm.wait_until_idle()
}

/// With an idle cgroup's share of a busy core, freeing the memory would outlast Slurm's patience.
fn a_scavenger_can_end_with_no_agent(rig: &Rig) -> Result<()> {
    let hog = r#"[ $SLURM_PROCID = 0 ] || exec "$@"
                 dd if=/dev/zero bs=700M | (head -c1 > $$.full; sleep 600) &
                 until [ -s $$.full ]; do sleep 0.1; done; exec "$@""#;
    let wrappers = [cmd!["env"], cmd!["sh", "-c", hog, "sh"]];
    // The emulated machine is slow enough to outlast Slurm's default.
    let is_emulated = std::env::var_os("LOCKSTEP_TEST_GUEST").is_some();
    let patience = if is_emulated { "" } else { "UnkillableStepTimeout=10" };
    let mut nodes = SharedNodes::start_under(rig, patience, wrappers)?;
    nodes.wait_until_parked()?;
    nodes.site.kill_daemon(1)?;
    nodes.site.kill_daemon(2)?;
    nodes.site.slurm.run(&cmd!["scancel", nodes.ids[SCAVENGER]])?;
    nodes.ensure_only_ended(SCAVENGER, "CANCELLED")
}

fn suspended_and_cancelled(rig: &Rig, which: usize) -> Result<()> {
    let nodes = SharedNodes::lending(rig)?;
    let (slurm, id, ranks) = (&nodes.site.slurm, &nodes.ids[which], nodes.ranks[which]);
    slurm.run(&cmd!["scontrol", "suspend", id])?;
    rig.until(|| Ok(ranks.iter().all(|&pid| matches!(frozen_by(pid), Some("v1" | "v2")))))?;
    for _ in 0..3 {
        ensure!(cores_used(ranks)? < 0.001, "a suspended rank ran");
    }
    // The other job has the cores, and is not held in any stretch.
    let other = nodes.ranks[1 - which];
    rig.until(|| Ok(cores_used(other)? > 0.5 && cores_used(other)? > 0.5))?;
    slurm.run(&cmd!["scontrol", "resume", id])?;
    rig.until(|| Ok(cores_used(ranks)? > 0.05))?;
    nodes.wait_until_parked()?;
    slurm.run(&cmd!["scancel", id])?;
    nodes.ensure_only_ended(which, "CANCELLED")
}

fn timed_out(rig: &Rig, which: usize) -> Result<()> {
    let nodes = SharedNodes::lending(rig)?;
    let job = format!("JobId={}", nodes.ids[which]);
    nodes.site.slurm.run(&cmd!["scontrol", "update", job, "EndTime=now+2"])?;
    nodes.ensure_only_ended(which, "TIMEOUT")
}

fn an_unsafe_node_only_observes(rig: &Rig) -> Result<()> {
    let site = TestSite::start_with(rig, "ProctrackType=proctrack/pgid", &FLAGS)?;
    let log = site.daemon(1)?.stderr();
    ensure!(log.contains("only observed") && log.contains("proctrack/cgroup"), "{log}");
    Ok(())
}

fn a_mistyped_partition_is_named(rig: &Rig) -> Result<()> {
    let site = TestSite::start_with(rig, partitions(), &["--scavenge", "scavange"])?;
    rig.until(|| Ok(site.daemon(1)?.stderr().contains("no partition scavange")))
}
