//! Jobs on several hosts: launching, sharing, adopting and reporting.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use lockstep_tests::cluster::{ClusterLayout, HEAD, USERS};
use lockstep_tests::host::{self, frozen_by};
use lockstep_tests::{Mpi, Products, ReportedJob, Rig, Suite, TestCluster, cmd};
use nix::unistd::Pid;

pub fn register(suite: &mut Suite) {
    suite.test("two_users_share_four_hosts", two_users_share_four_hosts);
    for mpi in [Mpi::OpenMpi, Mpi::Mpich, Mpi::OpenMpi5, Mpi::Mpich5] {
        suite.test(format!("launches::{mpi}"), move |rig| launches(rig, mpi));
    }
    suite.test("a_scripts_own_mpirun_finds_the_nodes", own_mpirun);
    suite.test("turns_agree_though_clocks_differ", turns_agree);
    suite.test("adaptive_shares_across_nodes", adaptive);
    for mpi in Mpi::BOTH {
        suite.test(format!("adopts::{mpi}"), move |rig| adopts(rig, mpi));
    }
    suite.test("portable_one_node", |rig| one_node(rig, &Products::built()?));
    suite.test("an_ordinary_user_runs_one", |rig| one_node(rig, &Products::unprivileged(rig)?));
}

/// Waits until all of one job's ranks are frozen, and none of another's.
pub fn wait_for_turn(rig: &Rig, running: &[Pid], frozen: &[Pid]) -> Result<()> {
    rig.eventually(|| {
        let states = [running, frozen]
            .map(|pids| pids.iter().map(|&pid| frozen_by(pid).is_some()).collect::<Vec<_>>());
        ensure!(!states[0].contains(&true) && !states[1].contains(&false), "frozen: {states:?}");
        Ok(())
    })
}

fn two_users_share_four_hosts(rig: &Rig) -> Result<()> {
    let cluster = TestCluster::start(rig, 4, &["--policy", "gang"])?;
    let mut jobs = Vec::new();
    for (user, mpi) in USERS.into_iter().zip(Mpi::BOTH) {
        let (name, program) = (mpi.to_string(), mpi.compile(rig, "heartbeat.c", &[])?);
        let id = cluster.submit(user, &name, &["-n", "4"], &[&program])?;
        jobs.push((id, cluster.pids(&name, 4)?, name));
    }
    wait_for_turn(rig, &jobs[0].1, &jobs[1].1)?;
    wait_for_turn(rig, &jobs[1].1, &jobs[0].1)?;
    rig.eventually(|| {
        let metrics = cluster.metrics()?;
        ensure!(
            metrics.sum("lockstep_node_up") == 4.0
                && metrics.sum("lockstep_cluster_busy_cores") == 4.0
        );
        ensure!(metrics.named("lockstep_cluster_job_efficiency_ratio").count() == 6);
        ensure!(metrics.sum("lockstep_queue_wait_seconds_count") == 2.0);
        ensure!(metrics.sum("lockstep_switch_skew_seconds_count") > 0.0);
        Ok(())
    })?;
    if host::need_program("promtool").is_ok() {
        std::fs::write(rig.path("scrape"), cluster.metrics_page()?)?;
        rig.run(&cmd!["sh", "-c", "promtool check metrics < scrape"])?.succeeded()?;
    }
    let live = cluster.report(&jobs[0].0)?;
    ensure!(live.ranks.len() == 4 && live.exit_code == ReportedJob::NO_EXIT, "{live:?}");

    for (id, _, name) in &jobs {
        cluster.release(name)?;
        cluster.finish(id)?;
        let report = cluster.report(id)?;
        report.ensure_honest(&cluster.ledgers(name, 4, "ledger")?)?;
        let hosts: BTreeSet<&str> = report.ranks.iter().map(|rank| &*rank.host).collect();
        ensure!(hosts == ["n1", "n2", "n3", "n4"].into(), "{hosts:?}");
        ensure!(report.ranks.iter().all(|rank| rank.frozen_s > 0.0));
    }
    cluster.shut_down()
}

fn launches(rig: &Rig, mpi: Mpi) -> Result<()> {
    let program = mpi.compile(rig, "ring.c", &[])?;
    let cluster = TestCluster::start(rig, 2, &[])?;
    let submit =
        cluster.command(HEAD, 0, &["submit", "-n", "2", &program, "pause"]).env("JOB", "ring");
    let submit = mpi
        .libraries()
        .iter()
        .fold(submit, |submit, it| submit.env("LD_LIBRARY_PATH", it.display()));
    let id = rig.run(&submit)?.succeeded()?.stdout.trim().to_owned();
    for (host, pid) in (1..).zip(cluster.pids("ring", 2)?) {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        ensure!(
            status.contains(&format!("Cpus_allowed_list:\t{}\n", cluster.cpu_of(host)?)),
            "{status}"
        );
    }
    cluster.release("ring")?;
    cluster.finish(&id)?;
    let report = cluster.report(&id)?;
    report.ensure_honest(&cluster.ledgers("ring", 2, "ledger")?)?;
    ensure!(report.ranks.iter().map(|rank| &rank.host).eq(["n1", "n2"]));
    cluster.shut_down()
}

fn own_mpirun(rig: &Rig) -> Result<()> {
    let [open_mpi, mpich] = Mpi::BOTH.map(|mpi| mpi.compile(rig, "ring.c", &[]));
    let script = format!(
        "mpirun.openmpi --bind-to none {} && mpirun.mpich {} && $LOCKSTEP_RSH n2 cat <$LOCKSTEP_NODEFILE",
        open_mpi?, mpich?
    );
    let cluster = TestCluster::start(rig, 2, &[])?;
    let id = cluster.submit(USERS[0], "script", &["-N", "2"], &["sh", "-c", &script])?;
    let output = cluster.finish(&id)?;
    ensure!(output.ends_with("n1 slots=1\nn2 slots=1\n"), "{output}");
    let ranks = cluster.report(&id)?.ranks;
    let places: Vec<_> = ranks.iter().map(|rank| (rank.world, rank.rank, &*rank.host)).collect();
    ensure!(places == [(0, 0, "n1"), (0, 1, "n2"), (1, 0, "n1"), (1, 1, "n2")], "{places:?}");
    cluster.shut_down()
}

/// The hosts' clocks differ by half a round of turns and by far more than a lease, so turns agree
/// only if the agents correct for the offset.
fn turns_agree(rig: &Rig) -> Result<()> {
    lockstep_tests::need(std::path::Path::new("/proc/self/ns/time").exists(), "time namespaces")?;
    let program = Mpi::Mpich.compile(rig, "heartbeat.c", &[])?;
    let serve = &["--policy", "gang", "-t", "400"];
    let cluster = TestCluster::start_with(
        rig,
        ClusterLayout { hosts: 2, serve, clock_step_s: 10_002, ..ClusterLayout::default() },
    )?;
    let wide = cluster.submit(0, "wide", &["-n", "2"], &[&program])?;
    let narrow = cluster.submit(0, "narrow", &["-n", "1"], &[&program])?;
    let (wide_pids, narrow_pids) = (cluster.pids("wide", 2)?, cluster.pids("narrow", 1)?);
    for _ in 0..2 {
        wait_for_turn(rig, &narrow_pids, &wide_pids)?;
        wait_for_turn(rig, &wide_pids, &narrow_pids)?;
    }
    for (id, name) in [(&narrow, "narrow"), (&wide, "wide")] {
        cluster.release(name)?;
        cluster.finish(id)?;
    }
    let report = cluster.report(&wide)?;
    report.ensure_honest(&cluster.ledgers("wide", 2, "ledger")?)?;
    ensure!(
        report.ranks.iter().all(|rank| rank.wall_s < 1000.0 && rank.frozen_s > 0.0),
        "{report:?}"
    );
    cluster.shut_down()
}

/// A job that sleeps on every node gives up its slices to one that works.
fn adaptive(rig: &Rig) -> Result<()> {
    let program = Mpi::Mpich.compile(rig, "ring.c", &[])?;
    let cluster = TestCluster::start(rig, 2, &[])?;
    let spin = "echo $$ > spin.$LOCKSTEP_NODE; until [ -e $JOB.go ]; do :; done";
    let script = format!("$LOCKSTEP_RSH n2 '{spin}' & {spin}; wait");
    let busy = cluster.submit(0, "busy", &["-N", "2"], &["sh", "-c", &script])?;
    let other = cluster.submit(
        0,
        "other",
        &["-N", "2"],
        &["sh", "-c", &script.replace("spin.", "other.")],
    )?;
    let pids = |name: &str| {
        let read = |node| Ok(Pid::from_raw(rig.read(&format!("{name}.{node}"))?.trim().parse()?));
        rig.eventually(|| ["n1", "n2"].map(read).into_iter().collect::<Result<Vec<_>>>())
    };
    let (busy_pids, other_pids) = (pids("spin")?, pids("other")?);
    wait_for_turn(rig, &busy_pids, &other_pids)?;
    wait_for_turn(rig, &other_pids, &busy_pids)?;
    cluster.release("other")?;
    cluster.finish(&other)?;

    let sleeper = cluster.submit(0, "sleeper", &["-n", "2"], &[&program, "pause"])?;
    let all = [cluster.pids("sleeper", 2)?, busy_pids].concat();
    let switches =
        || Ok::<_, anyhow::Error>(cluster.metrics()?.sum("lockstep_switch_skew_seconds_count"));
    rig.eventually(|| {
        let before = switches()?;
        std::thread::sleep(std::time::Duration::from_millis(2200));
        ensure!(
            switches()? == before && all.iter().all(|&pid| frozen_by(pid).is_none()),
            "they still take turns"
        );
        Ok(())
    })?;
    for (id, name) in [(&busy, "busy"), (&sleeper, "sleeper")] {
        cluster.release(name)?;
        cluster.finish(id)?;
    }
    cluster.shut_down()
}

fn adopts(rig: &Rig, mpi: Mpi) -> Result<()> {
    let program = mpi.compile(rig, "heartbeat.c", &[])?;
    let by_rule = mpi == Mpi::Mpich;
    let cluster = TestCluster::start(
        rig,
        2,
        if by_rule { &["--policy", "gang", "--adopt"] } else { &["--policy", "gang"] },
    )?;
    let ssh = rig.path("ssh");
    let remote = cluster.on(2, &cmd!["taskset", "-c", cluster.cpu_of(2)?, "sh", "-c"]);
    std::fs::write(
        &ssh,
        format!("#!/bin/sh\nwhile [ \"$1\" != n2 ]; do shift; done; shift\nexec {remote} \"$*\"\n"),
    )?;
    rig.run(&cmd!["chmod", "+x", ssh.display()])?.succeeded()?;
    let mpirun = match mpi {
        Mpi::Mpich => {
            cmd!["mpirun.mpich", "-launcher-exec", ssh.display(), "-hosts", "n1,n2", "-n", 2]
        }
        _ => cmd![
            "mpirun.openmpi",
            "--allow-run-as-root",
            "--bind-to",
            "none",
            "-H",
            "n1,n2",
            "--mca",
            "plm_rsh_agent",
            ssh.display()
        ],
    };
    let mpirun = mpirun
        .arg(&program)
        .env("JOB", "plain")
        .env("UCX_TLS", "posix,self")
        .env("TMPDIR", rig.path("").display());
    let plain =
        rig.spawn(&cluster.on(1, &cmd!["taskset", "-c", cluster.cpu_of(1)?].running(&mpirun)))?;
    let pids = cluster.pids("plain", 2)?;
    let cgroup =
        |pid| Ok::<_, anyhow::Error>(std::fs::read_to_string(format!("/proc/{pid}/cgroup"))?);
    let outside = cgroup(plain.pid())?;

    let id = rig.eventually(|| {
        let listing = cluster.json(&["jobs"])?;
        let [job] = &listing["jobs"].as_array().context("no jobs")?[..] else {
            anyhow::bail!("{listing}")
        };
        ensure!(job["nodes"].as_array().is_some_and(|nodes| nodes.len() == 2), "{job}");
        ensure!(job["state"] == if by_rule { "running" } else { "observed" }, "{job}");
        Ok(job["id"].to_string())
    })?;
    if !by_rule {
        ensure!(cgroup(pids[0])? == outside, "a job that is only observed was moved");
        rig.run(&cluster.command(HEAD, USERS[0], &["adopt", &id]))?
            .failed()?
            .said(&["permission denied"])?;
        cluster.run(&["suspend", &id])?.failed()?.said(&["only observed"])?;
        cluster.run(&["adopt", &id])?.succeeded()?;
    }
    let queued = cluster.submit(0, "queued", &["-n", "2"], &[&program])?;
    let queued_pids = cluster.pids("queued", 2)?;
    wait_for_turn(rig, &queued_pids, &pids)?;
    wait_for_turn(rig, &pids, &queued_pids)?;
    let inside = cgroup(pids[0])?;
    ensure!(
        inside.lines().zip(outside.lines()).all(|(now, before)| now.starts_with(before)),
        "{inside}"
    );

    ["plain", "queued"].iter().try_for_each(|name| cluster.release(name))?;
    plain.wait()?.succeeded()?;
    cluster.finish(&queued)?;
    cluster.wait_for(&id, "ended")?;
    let report = cluster.report(&id)?;
    report.ensure_honest(&cluster.ledgers("plain", 2, "ledger")?)?;
    ensure!(
        report.exit_code == ReportedJob::NO_EXIT
            && report.ranks.iter().map(|rank| &rank.host).eq(["n1", "n2"])
    );
    cluster.shut_down()
}

/// A one-node cluster on the loopback address, which needs no particular privileges or kernel.
fn one_node(rig: &Rig, products: &Products) -> Result<()> {
    let program = Mpi::Mpich.compile(rig, "heartbeat.c", &[])?;
    let lockstep = |words: &[&str]| {
        products.lockstep(words[0]).args(&words[1..]).env("LOCKSTEP_STATE_DIR", "state")
    };
    let run = |words: &[&str]| rig.run(&lockstep(words))?.succeeded();
    run(&["keygen", "key"])?;
    rig.run(&lockstep(&["keygen", "key"]))?.failed()?.said(&["exists"])?;
    let mut serve = rig.spawn(&lockstep(&[
        "serve",
        "--key",
        "key",
        "--listen",
        "127.0.0.1:0",
        "--policy",
        "gang",
    ]))?;
    let address = serve.logged_address("listening for agents on ")?;
    let flags = [
        "-a",
        &address,
        "--key",
        "key",
        "--state-dir",
        "state",
        "--metrics",
        "127.0.0.1:0",
        "--under",
    ];
    let agent = rig.spawn(&products.node_agent().args(flags).arg(std::process::id()))?;
    let cores = rig.eventually(|| {
        let nodes: serde_json::Value = serde_json::from_str(&run(&["nodes", "--json"])?.stdout)?;
        nodes["nodes"][0]["cores"].as_u64().context("no node has joined")
    })?;

    let mut jobs = Vec::new();
    for name in ["first", "second"] {
        let submit = lockstep(&[
            "submit",
            "-n",
            "1",
            "-c",
            &cores.to_string(),
            "--mem",
            "200M",
            "--",
            &program,
        ]);
        let id = rig.run(&submit.env("JOB", name))?.succeeded()?.stdout.trim().to_owned();
        let ready = rig.eventually(|| {
            rig.read(&format!("{name}.0.ready"))?.parse::<lockstep_tests::Ledger>()
        })?;
        jobs.push((id, name, [Pid::from_raw(ready.fact("pid")? as i32)]));
    }
    wait_for_turn(rig, &jobs[0].2, &jobs[1].2)?;
    wait_for_turn(rig, &jobs[1].2, &jobs[0].2)?;
    for (id, name, _) in &jobs {
        std::fs::write(rig.path(format!("{name}.go")), "")?;
        run(&["wait", id])?;
        run(&["report", id, "--report", "report.json"])?;
        let [report] = rig.report()?;
        report.ensure_honest(&[rig.read(&format!("{name}.0.ledger"))?.parse()?])?;
    }
    let hog = "x=$(head -c 60000000 /dev/zero | tr '\\0' x); sleep 600; :";
    rig.run(&lockstep(&["submit", "--wait", "--mem", "20M", "--", "sh", "-c", hog]))?
        .failed()?
        .said(&["out of memory"])?;

    rig.until(|| Ok(std::fs::read_dir(rig.path("state/jobs"))?.count() == 0))?;
    for daemon in [agent, serve] {
        daemon.signal(nix::sys::signal::Signal::SIGTERM)?;
        daemon.wait()?.succeeded()?;
    }
    rig.ensure_nothing_left()
}
