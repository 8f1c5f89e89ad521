//! No job is lost or run twice when daemons die or stall, links go down or disks fill.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lockstep_tests::cluster::{ClusterLayout, HEAD};
use lockstep_tests::host::frozen_by;
use lockstep_tests::{Mpi, Rig, Suite, TestCluster};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::cluster::wait_for_turn;
use crate::queue::{WAIT_FOR_TEST, reason};

pub fn register(suite: &mut Suite) {
    suite.test("jobs_survive_restarts", restarts);
    suite.test("ranks_lost_in_a_restart_make_the_job_inexact", lost_ranks);
    suite.test("no_freeze_outlasts_its_lease", leases);
    suite.test("a_lost_node_fails_or_requeues_its_jobs", lost_node);
    suite.test("a_full_disk_refuses_jobs_and_loses_none", full_disk);
    // `LOCKSTEP_TEST_SEEDS=100` runs more of them.
    let seeds = std::env::var("LOCKSTEP_TEST_SEEDS").ok().and_then(|text| text.parse().ok());
    for seed in 0..seeds.unwrap_or(2) {
        suite.test(format!("random::seed={seed}"), move |rig| random(rig, seed));
    }
}

fn sharing_pair(rig: &Rig, cluster: &TestCluster) -> Result<[(String, Vec<Pid>); 2]> {
    let [first, second] = Mpi::BOTH.map(|mpi| {
        let name = mpi.to_string();
        let id =
            cluster.submit(0, &name, &["-n", "2"], &[&mpi.compile(rig, "heartbeat.c", &[])?])?;
        cluster.pids(&name, 2).map(|pids| (id, pids))
    });
    Ok([first?, second?])
}

fn finish_pair(cluster: &TestCluster, pair: &[(String, Vec<Pid>); 2]) -> Result<()> {
    Mpi::BOTH.iter().try_for_each(|mpi| cluster.release(&mpi.to_string()))?;
    pair.iter().try_for_each(|(id, _)| cluster.finish(id).map(drop))
}

fn restarts(rig: &Rig) -> Result<()> {
    let mut cluster = TestCluster::start(rig, 2, &["--policy", "gang"])?;
    let pair = sharing_pair(rig, &cluster)?;
    let queued = cluster.submit(0, "queued", &["-N", "2"], &["echo", "ran"])?;
    for (host, signal) in [(HEAD, Signal::SIGKILL), (1, Signal::SIGKILL), (2, Signal::SIGTERM)] {
        cluster.end_daemon(host, signal)?;
        cluster.start_daemon(host)?;
        cluster.wait_until_all_up()?;
        wait_for_turn(rig, &pair[0].1, &pair[1].1)?;
        wait_for_turn(rig, &pair[1].1, &pair[0].1)?;
    }
    let waiter = rig.spawn(&cluster.command(HEAD, 0, &["wait", &pair[0].0]))?;
    cluster.report(&pair[0].0)?;

    // One job ends while no daemon runs.
    (0..=2).try_for_each(|host| cluster.end_daemon(host, Signal::SIGKILL).map(drop))?;
    cluster.release("mpich")?;
    rig.eventually(|| cluster.ledgers("mpich", 2, "ledger"))?;
    (0..=2).try_for_each(|host| cluster.start_daemon(host))?;
    cluster.wait_until_all_up()?;
    finish_pair(&cluster, &pair)?;
    // `lockstep wait` may fail only if it had not yet connected when the controller was killed.
    let waited = waiter.wait()?;
    ensure!(waited.code() == 0 || !waited.stderr.contains("trying again"), "{waited:?}");
    ensure!(cluster.finish(&queued)? == "ran\n");
    ensure!(cluster.report(&pair[0].0)?.ranks.iter().all(|rank| rank.partial), "a gap is hidden");
    cluster.shut_down()
}

/// The restart loses the first launch's ranks. The second launch is observed completely, but the
/// job must not be marked as exact.
fn lost_ranks(rig: &Rig) -> Result<()> {
    let program = Mpi::Mpich.compile(rig, "ring.c", &[])?;
    let mut cluster = TestCluster::start(rig, 1, &[])?;
    let launch = format!("mpirun.mpich -n 1 {program}");
    let script = format!("{launch}; touch between; {WAIT_FOR_TEST}; {launch}");
    let id = cluster.submit(0, "twice", &[], &["sh", "-ec", &script])?;
    rig.eventually(|| rig.read("between"))?;
    cluster.end_daemon(1, Signal::SIGKILL)?;
    cluster.start_daemon(1)?;
    rig.until(|| Ok(cluster.daemon(1)?.stderr().contains("joined")))?;
    cluster.release("twice")?;
    cluster.finish(&id)?;
    let report = cluster.report(&id)?;
    ensure!(report.ranks.len() == 1 && !report.exact, "{report:?}");
    cluster.shut_down()
}

/// The slices are so long that a rank seen frozen would stay frozen unless its lease expired.
fn leases(rig: &Rig) -> Result<()> {
    let cluster = TestCluster::start(rig, 2, &["--policy", "gang", "-t", "700"])?;
    let pair = sharing_pair(rig, &cluster)?;
    let on_second_host = [pair[0].1[1], pair[1].1[1]];
    let runs_freely = || {
        rig.eventually(|| {
            for _ in 0..8 {
                ensure!(
                    on_second_host.iter().all(|&pid| frozen_by(pid).is_none()),
                    "a rank is frozen"
                );
                sleep(Duration::from_millis(100));
            }
            Ok(())
        })
    };
    for host in [HEAD, 2] {
        wait_for_turn(rig, &pair[0].1, &pair[1].1)?;
        cluster.daemon(host)?.signal(Signal::SIGSTOP)?;
        runs_freely()?;
        cluster.daemon(host)?.signal(Signal::SIGCONT)?;
    }
    wait_for_turn(rig, &pair[0].1, &pair[1].1)?;
    cluster.set_link(2, false)?;
    runs_freely()?;
    cluster.set_link(2, true)?;
    finish_pair(&cluster, &pair)?;
    cluster.shut_down()
}

fn lost_node(rig: &Rig) -> Result<()> {
    let mut cluster = TestCluster::start(rig, 2, &["--node-timeout", "1s"])?;
    let script = format!("echo $LOCKSTEP_NODE $$ >>$JOB.runs; {WAIT_FOR_TEST}");
    cluster.run(&["drain", "n2"])?.succeeded()?;
    let doomed = cluster.submit(0, "doomed", &[], &["sh", "-c", &script])?;
    let again = cluster.submit(0, "again", &["--requeue"], &["sh", "-c", &script])?;
    let runs = |name: &str, count| {
        rig.eventually(|| {
            let text = rig.read(&format!("{name}.runs"))?;
            let runs = text
                .lines()
                .filter_map(|it| it.split_once(' '))
                .map(|(node, pid)| Ok((node.to_owned(), Pid::from_raw(pid.parse()?))));
            Some(runs.collect::<Result<Vec<_>>>()?).filter(|it| it.len() == count).context(text)
        })
    };
    let remains = [runs("doomed", 1)?[0].1, runs("again", 1)?[0].1];
    cluster.run(&["drain", "--undo", "n2"])?.succeeded()?;
    cluster.end_daemon(1, Signal::SIGKILL)?;
    cluster.run(&["wait", &doomed])?.exited(125)?.said(&["node n1 was lost"])?;
    let note = cluster.json(&["report", &doomed])?["jobs"][0]["note"].to_string();
    ensure!(note.contains("1 of its nodes reported nothing"), "{note}");
    ensure!(
        runs("again", 2)?[1].0 == "n2" && cluster.json(&["nodes"])?["nodes"][0]["state"] == "down"
    );

    cluster.start_daemon(1)?;
    rig.until(|| Ok(remains.iter().all(|&pid| kill(pid, None).is_err())))?;
    cluster.release("again")?;
    cluster.finish(&again)?;
    ensure!(cluster.job(&again)?["attempts"] == 2 && runs("doomed", 1).is_ok());

    let script = format!("echo $LOCKSTEP_NODE $PPID >$JOB.runs; {WAIT_FOR_TEST}");
    let orphan = cluster.submit(0, "orphan", &[], &["sh", "-c", &script])?;
    kill(runs("orphan", 1)?[0].1, Signal::SIGKILL)?;
    ensure!(reason(&cluster.wait_for(&orphan, "failed")?).contains("its keeper was killed"));
    cluster.shut_down()
}

fn set_disk_full(cluster: &TestCluster, host: usize, is_full: bool) -> Result<()> {
    let filler = cluster.state_dir(host).join("filler");
    match is_full {
        true => ensure!(fs::write(filler, vec![1; 8 << 20]).is_err(), "the disk did not fill"),
        false => fs::remove_file(filler)?,
    }
    Ok(())
}

fn full_disk(rig: &Rig) -> Result<()> {
    let mut cluster = TestCluster::start_with(
        rig,
        ClusterLayout { hosts: 1, disk_kib: Some(4096), ..ClusterLayout::default() },
    )?;
    let running = cluster.submit(0, "running", &[], &["sh", "-c", WAIT_FOR_TEST])?;
    cluster.wait_for(&running, "running")?;
    set_disk_full(&cluster, HEAD, true)?;
    cluster.run(&["submit", "touch", "refused"])?.failed()?.said(&["was not accepted"])?;
    cluster.release("running")?;
    rig.until(|| Ok(cluster.metrics()?.sum("lockstep_store_healthy") == 0.0))?;
    cluster.end_daemon(HEAD, Signal::SIGKILL)?;
    cluster.start_daemon(HEAD)?;
    cluster.wait_until_all_up()?;
    set_disk_full(&cluster, HEAD, false)?;
    cluster.finish(&running)?;

    set_disk_full(&cluster, 1, true)?;
    let patient = cluster.submit(0, "patient", &[], &["echo", "ran"])?;
    rig.until(|| Ok(reason(&cluster.job(&patient)?).contains("No space left")))?;
    set_disk_full(&cluster, 1, false)?;
    ensure!(cluster.finish(&patient)? == "ran\n" && rig.read("refused").is_err());
    cluster.shut_down()
}

/// Each fault begins at a random moment while jobs run, and none outlasts the node timeout.
fn random(rig: &Rig, seed: u64) -> Result<()> {
    let layout = ClusterLayout {
        hosts: 2,
        serve: &["--policy", "gang", "--share", "4"],
        disk_kib: Some(6144),
        ..ClusterLayout::default()
    };
    let mut cluster = TestCluster::start_with(rig, layout)?;
    let pair = sharing_pair(rig, &cluster)?;
    let (mut rng, mut submissions) = (fastrand::Rng::with_seed(seed), Vec::new());
    let mut submit = |cluster: &TestCluster, rng: &mut fastrand::Rng| -> Result<()> {
        let script = format!("echo {} >>runs; sleep 0.{:02}", submissions.len(), rng.u32(..20));
        let nodes = rng.u32(1..=2).to_string();
        submissions.push(rig.spawn(&cluster.command(
            rng.usize(..=2),
            0,
            &["submit", "-N", &nodes, "sh", "-c", &script],
        ))?);
        sleep(Duration::from_millis(rng.u64(..120)));
        Ok(())
    };
    for round in 0..12 {
        submit(&cluster, &mut rng)?;
        submit(&cluster, &mut rng)?;
        let (host, fault) = (rng.usize(..=2), round % 4);
        match fault {
            0 => {
                cluster.end_daemon(host, Signal::SIGKILL)?;
            }
            1 => cluster.daemon(host)?.signal(Signal::SIGSTOP)?,
            2 => cluster.set_link(host.max(1), false)?,
            _ => set_disk_full(&cluster, host, true)?,
        }
        submit(&cluster, &mut rng)?;
        match fault {
            0 => cluster.start_daemon(host).and_then(|()| cluster.wait_until_all_up())?,
            1 => cluster.daemon(host)?.signal(Signal::SIGCONT)?,
            2 => cluster.set_link(host.max(1), true)?,
            _ => set_disk_full(&cluster, host, false)?,
        }
    }
    let outputs: Vec<_> = submissions.into_iter().map(|it| it.wait()).collect::<Result<_>>()?;
    finish_pair(&cluster, &pair)?;
    rig.until(|| Ok(cluster.json(&["jobs"])?["jobs"][0].is_null()))?;

    let runs = rig.read("runs")?;
    for (number, output) in outputs.iter().enumerate() {
        let count = runs.lines().filter(|&line| line == number.to_string()).count();
        let allowed = match output.code() {
            0 => 1..=1,
            _ if output.stderr.contains("before you submit it again") => 0..=1,
            _ => 0..=0,
        };
        ensure!(allowed.contains(&count), "submission {number} ran {count} times: {output:?}");
    }
    let all = cluster.json(&["jobs", "--all"])?;
    let jobs = all["jobs"].as_array().context("no jobs")?;
    ensure!(
        jobs.len() == runs.lines().count() + 2
            && jobs.iter().all(|job| job["state"] == "completed"),
        "{all}"
    );
    cluster.shut_down()
}
