//! A Slurm job on two nodes gets one report, which agrees with the job's own clocks.

use anyhow::{Context, Result, bail, ensure};
use lockstep_tests::cluster::{HEAD, USERS};
use lockstep_tests::{
    Cmd, Ledger, Mpi, Output, ReportFile, ReportedJob, Rig, Suite, TestJob, TestSite, cmd, need,
};
use serde_json::Value;

const OWNER: u32 = USERS[1];
const STRANGER: u32 = USERS[0];
const TOLERANCE: f64 = 0.03;

pub fn register(suite: &mut Suite) {
    suite.test("every_launcher_gives_one_report", every_launcher_gives_one_report);
    suite.test("steps_and_arrays_have_their_ids", steps_and_arrays_have_their_ids);
    suite.test("components_and_requeues_are_one_job", components_and_requeues_are_one_job);
    suite.test("parts_are_judged_only_when_merged", parts_are_judged_only_when_merged);
    suite.test("a_container_is_one_world", a_container_is_one_world);
    suite
        .test("a_job_that_times_out_is_shown_and_mailed", a_job_that_times_out_is_shown_and_mailed);
    suite.test("a_hang_is_reported_unasked", a_hang_is_reported_unasked);
    suite.test("a_deadlock_is_ended_on_request", a_deadlock_is_ended_on_request);
    suite.test("daemons_can_be_killed", daemons_can_be_killed);
    suite.test("users_see_only_their_own", users_see_only_their_own);
    suite.test("run_needs_no_daemon", run_needs_no_daemon);
    suite.test("run_uses_the_sites_agents", run_uses_the_sites_agents);
}

/// These need idle cores, so they are a topic of their own.
pub fn register_history(suite: &mut Suite) {
    suite.test("has_each_users_waste", history_has_each_users_waste);
}

fn by_srun(rig: &Rig) -> Result<TestJob<'_>> {
    Ok(rig.job(Mpi::Mpich, "lopsided.c")?.launched_by(cmd!["srun", "--mpi=pmi2"]))
}

fn by_every_launcher(rig: &Rig) -> Result<[TestJob<'_>; 4]> {
    let openmpi = rig.job(Mpi::OpenMpi, "lopsided.c")?;
    Ok([
        by_srun(rig)?.named("pmi2"),
        openmpi.named("pmix").launched_by(cmd!["srun", "--mpi=pmix"]),
        openmpi.named("orte").launched_by(Mpi::OpenMpi.tool("mpirun")?.args(["--bind-to", "none"])),
        by_srun(rig)?.named("hydra").launched_by(Mpi::Mpich.tool("mpirun")?),
    ])
}

fn submit(site: &TestSite, uid: u32, flags: &[&str], script: impl ToString) -> Result<String> {
    // The hosts share their files, so each has a state directory with a name of its own.
    let script = format!("export LOCKSTEP_STATE_DIR=state1; {}", script.to_string());
    let sbatch = cmd!["sbatch", "--parsable", "-N2", "-t10"].args(flags).arg("--wrap").arg(script);
    Ok(site.run(HEAD, uid, &sbatch)?.succeeded()?.stdout.trim().into())
}

fn complete(site: &TestSite, script: impl ToString) -> Result<String> {
    let id = submit(site, OWNER, &[], script)?;
    site.slurm.wait_for(&id, "COMPLETED").map(|()| id)
}

fn ask(site: &TestSite, uid: u32, words: &[&str]) -> Result<Output> {
    site.run(HEAD, uid, &cmd!["lockstep"].args(words))
}

fn read_report(rig: &Rig, file: &str) -> Result<ReportedJob> {
    ReportFile::read(rig, file)?.into_jobs().map(|[job]| job)
}

fn report(rig: &Rig, site: &TestSite, id: &str) -> Result<ReportedJob> {
    ask(site, OWNER, &["report", id, "--report", "report.json"])?.succeeded()?;
    read_report(rig, "report.json")
}

fn computing_s(ledger: &Ledger) -> Result<f64> {
    Ok(ledger.fact("wall_s")? - ledger.fact("mpi_s")?)
}

/// Checks that the report has both nodes' ranks in one world, and the ledgers' load balance.
fn ensure_whole(report: &ReportedJob, [first, second]: &[Ledger; 2]) -> Result<()> {
    let ranks: Vec<_> = report.ranks.iter().map(|it| (it.world, it.rank, &*it.host)).collect();
    ensure!(ranks == [(0, 0, "n1"), (0, 1, "n2")], "the ranks are {ranks:?}");
    let (first, second) = (computing_s(first)?, computing_s(second)?);
    let own = (first + second) / 2.0 / first.max(second);
    let reported = report.efficiency.as_ref().context("no efficiency")?.load_balance;
    ensure!((reported - own).abs() <= TOLERANCE, "the load balance is {own}, not {reported}");
    Ok(())
}

/// Waits until the collector shows both ranks of a running job with this much time.
fn wait_until_observed(rig: &Rig, site: &TestSite, id: &str, seconds: f64) -> Result<()> {
    rig.eventually(|| {
        let ranks = report(rig, site, id)?.ranks;
        ensure!(ranks.iter().filter(|rank| rank.wall_s > seconds).count() == 2);
        Ok(())
    })
}

fn every_launcher_gives_one_report(rig: &Rig) -> Result<()> {
    let site = TestSite::start(rig)?;
    for job in by_every_launcher(rig)? {
        let id = complete(&site, job.command())?;
        ensure_whole(&report(rig, &site, &id)?, &job.ledgers()?).context(job.command())?;
    }
    site.slurm.wait_until_idle()?;
    let files =
        std::fs::read_dir(rig.path(""))?.flatten().map(|it| it.file_name().display().to_string());
    let mut left: Vec<_> = files.filter(|name| name.starts_with("lockstep-")).collect();
    left.sort();
    ensure!(left == [1, 2, 3, 4].map(|id| format!("lockstep-{id}.html")), "{left:?}");
    ensure!(rig.read("errors")?.is_empty(), "{}", rig.read("errors")?);
    Ok(())
}

fn steps_and_arrays_have_their_ids(rig: &Rig) -> Result<()> {
    let (site, job) = (TestSite::start(rig)?, by_srun(rig)?);
    let steps = ["first", "second"].map(|name| job.named(name));
    let id = complete(&site, format!("{} && {}", steps[0].command(), steps[1].command()))?;
    for (number, step) in steps.iter().enumerate() {
        ensure_whole(&report(rig, &site, &format!("{id}.{number}"))?, &step.ledgers()?)?;
    }
    let worlds: Vec<_> = report(rig, &site, &id)?.ranks.iter().map(|rank| rank.world).collect();
    ensure!(worlds == [0, 0, 1, 1], "the worlds are {worlds:?}");

    let tasks = ["1", "2"].map(|task| job.named(task));
    let script = tasks[0].command().to_string().replace("JOB=1", "JOB=$SLURM_ARRAY_TASK_ID");
    let array = submit(&site, OWNER, &["--array=1-2"], script)?;
    for (task, job) in (1..).zip(&tasks) {
        let id = format!("{array}_{task}");
        site.slurm.wait_for(&id, "COMPLETED")?;
        ensure_whole(&report(rig, &site, &id)?, &job.ledgers()?)?;
    }
    let choices = format!("{array}_1, {array}_2");
    ask(&site, OWNER, &["report", &array])?.failed()?.said(&[&choices]).map(drop)
}

fn components_and_requeues_are_one_job(rig: &Rig) -> Result<()> {
    let (site, job) = (TestSite::start(rig)?, by_srun(rig)?);
    let mixed = job.named("mixed").launched_by(cmd!["srun", "--mpi=pmi2", "--het-group=0,1"]);
    let sbatch = cmd!["sbatch", "--parsable", "--wrap", mixed.command(), "-wn1", ":", "-wn2"];
    let id = site.run(HEAD, OWNER, &sbatch)?.succeeded()?.stdout.trim().to_owned();
    site.slurm.wait_for(&id, "COMPLETED")?;
    for name in [&id, &format!("{id}+1")] {
        ensure_whole(&report(rig, &site, name)?, &mixed.ledgers()?).context(name.clone())?;
    }

    let job = job.arg("held");
    let id = submit(&site, OWNER, &[], job.command())?;
    wait_until_observed(rig, &site, &id, 1.0)?;
    site.slurm.run(&cmd!["scontrol", "requeue", id])?;
    site.slurm.wait_for(&id, "PENDING")?;
    job.release()?;
    site.slurm.run(&cmd!["scontrol", "update", format!("JobId={id}"), "StartTime=now+2"])?;
    site.slurm.wait_for(&id, "COMPLETED")?;
    ensure_whole(&report(rig, &site, &id)?, &job.ledgers()?)
}

fn parts_are_judged_only_when_merged(rig: &Rig) -> Result<()> {
    let (mut site, job) = (TestSite::start(rig)?, by_srun(rig)?);
    site.kill_daemon(HEAD)?;
    let id = complete(&site, job.command())?;
    for node in [1, 2] {
        let file = format!("n{node}.json");
        rig.eventually(|| {
            site.run(node, OWNER, &cmd!["lockstep", "report", id, "--report", file])?
                .succeeded()?;
            let part = read_report(rig, &file)?;
            ensure!(matches!(&part.ranks[..], [rank] if rank.finalized));
            ensure!(part.efficiency.is_none(), "a part is judged");
            Ok(())
        })?;
    }
    ask(&site, OWNER, &["report", "n1.json", "n2.json", "--report", "whole.json"])?.succeeded()?;
    ensure_whole(&read_report(rig, "whole.json")?, &job.ledgers()?)?;
    ask(&site, OWNER, &["report", "n1.json", "n1.json"])?.failed().map(drop)
}

fn a_container_is_one_world(rig: &Rig) -> Result<()> {
    let usual = || std::env::home_dir().unwrap_or_default().join(".cache/lockstep/apptainer");
    let prefix = std::env::var_os("LOCKSTEP_TEST_APPTAINER").map_or_else(usual, Into::into);
    need(prefix.exists(), "Apptainer")?;
    let site = TestSite::start(rig)?;
    // The image is empty, and takes the host's MPI.
    let script = r#"mkdir -p apptainer image/usr image/etc image/tmp image/proc image/sys image/dev
        for it in bin lib lib64; do ln -sfn usr/$it image/$it; done; mount --bind "$0" apptainer"#;
    for node in [1, 2] {
        site.run(node, 0, &cmd!["sh", "-ec", script, prefix.display()])?.succeeded()?;
    }
    let apptainer = cmd![rig.path("apptainer/bin/apptainer").display(), "--silent", "exec"];
    // Ranks in two user namespaces cannot open each other's files in `/proc`.
    let inside = (apptainer.env("UCX_POSIX_USE_PROC_LINK", "n").arg("--userns")).args([
        "--bind",
        &format!("/usr,/etc,{}", std::env::temp_dir().display()),
        "image",
    ]);
    for job in by_every_launcher(rig)?.map(|job| job.each_rank_under(inside.clone())) {
        let id = complete(&site, job.command())?;
        ensure_whole(&report(rig, &site, &id)?, &job.ledgers()?).context(job.command())?;
    }
    Ok(())
}

fn a_job_that_times_out_is_shown_and_mailed(rig: &Rig) -> Result<()> {
    let (site, job) = (TestSite::start(rig)?, by_srun(rig)?.arg("held"));
    let id = submit(
        &site,
        OWNER,
        &["--mail-type=END,FAIL", "--mail-user=ada", "-Jtide"],
        job.command(),
    )?;
    wait_until_observed(rig, &site, &id, 2.0)?;
    let top = ask(&site, OWNER, &["top"])?.succeeded()?.stdout;
    ensure!(top.matches("lopsided").count() == 1, "{top}");
    // A report asks all the job's nodes, but `why` those that have announced their parts.
    rig.until(|| Ok(ask(&site, OWNER, &["why", &id])?.stdout.contains("Watched 2 ranks")))?;

    site.slurm.run(&cmd!["scontrol", "update", format!("JobId={id}"), "EndTime=now+2"])?;
    site.slurm.wait_for(&id, "TIMEOUT")?;
    ensure_whole(&report(rig, &site, &id)?, &job.wait_until_paused()?)?;
    rig.eventually(|| {
        let mail = rig.read("mail")?;
        let expected = ["Name=tide", " ada\n", "timeout", "2 ranks", "n[1-2]"];
        ensure!(expected.iter().all(|text| mail.contains(text)), "{mail}");
        Ok(())
    })
}

const WRONG_TAG: &str = "rank 1 waits for tag 41 from rank 0, which sent tag 40.";

fn deadlocking(rig: &Rig) -> Result<TestJob<'_>> {
    let job = rig.job(Mpi::Mpich, "stuck.c")?.arg("wrong_tag").arg("hot");
    Ok(job.launched_by(cmd!["srun", "--mpi=pmi2"]))
}

fn a_hang_is_reported_unasked(rig: &Rig) -> Result<()> {
    let site = TestSite::start(rig)?;
    let id = submit(
        &site,
        OWNER,
        &["--mail-type=FAIL", "--mail-user=ada"],
        deadlocking(rig)?.command(),
    )?;
    rig.until(|| Ok(site.daemon(HEAD)?.stderr().contains(WRONG_TAG)))?;
    site.slurm.run(&cmd!["scontrol", "update", format!("JobId={id}"), "EndTime=now+2"])?;
    site.slurm.wait_for(&id, "TIMEOUT")?;
    let json = ask(&site, OWNER, &["report", &id, "--json"])?.succeeded()?.stdout;
    let job = serde_json::from_str::<Value>(&json)?["jobs"][0].take();
    ensure!(job["hang"]["verdict"] == "deadlock" && job["hang"]["summary"] == WRONG_TAG, "{job}");
    rig.until(|| Ok(rig.read("mail")?.contains(WRONG_TAG)))?;
    rig.eventually(|| {
        let json = ask(&site, OWNER, &["history", "--json"])?.succeeded()?.stdout;
        let row = serde_json::from_str::<Value>(&json)?["rows"][0].clone();
        let hours = |name: &str| row[name].as_f64().unwrap_or_default();
        let is_counted = 3600.0 * hours("hung_core_hours") > 2.0 * 3.0;
        ensure!(is_counted && hours("hung_core_hours") <= hours("wasted_core_hours"), "{row}");
        ensure!(row["main_cause"] == "Hang", "{row}");
        Ok(())
    })
}

fn a_deadlock_is_ended_on_request(rig: &Rig) -> Result<()> {
    let (mut site, job) = (TestSite::start(rig)?, deadlocking(rig)?);
    // By the site's agents, and then by observers of its own.
    for flags in [&[][..], &["--probe", "pmpi"]] {
        let run = cmd!["lockstep", "run", "--end-deadlock-after", "1s"].args(flags).arg("--");
        let id =
            submit(&site, OWNER, &[], format!("{}; test $? = 124", run.running(&job.command())))?;
        site.slurm.wait_for(&id, "COMPLETED")?;
        let output = site.slurm.output(&id);
        ensure!(output.matches(&format!("Deadlock: {WRONG_TAG}")).count() >= 2, "{output}");
    }

    site.kill_daemon(HEAD)?;
    site.start_daemon_with(HEAD, &["--end-deadlock-after", "1s"])?;
    // The array's second task has the array's number, and the first must outlive it.
    let script = format!("test $SLURM_ARRAY_TASK_ID = 1 || exec {}", job.command());
    let array = submit(&site, OWNER, &["--array=1-2", "--hold"], script)?;
    site.slurm.run(&cmd!["scontrol", "release", format!("{array}_2")])?;
    site.slurm.wait_for(&format!("{array}_2"), "CANCELLED")?;
    let output = site.slurm.output(&format!("{array}_2"));
    ensure!(output.contains("Lockstep cancels this job"), "{output}");
    site.slurm.wait_for(&format!("{array}_1"), "PENDING")
}

fn daemons_can_be_killed(rig: &Rig) -> Result<()> {
    let (mut site, job) = (TestSite::start(rig)?, by_srun(rig)?.arg("held"));
    let id = submit(&site, OWNER, &[], job.command())?;
    wait_until_observed(rig, &site, &id, 4.0)?;
    site.kill_daemon(2)?;
    site.start_daemon(2)?;
    site.wait_until_joined()?;
    wait_until_observed(rig, &site, &id, job.wait_until_paused()?[1].fact("wall_s")? + 2.0)?;

    // The job ends while there is no collector, and a node restarts its agent before there is one.
    site.kill_daemon(HEAD)?;
    job.release()?;
    site.slurm.wait_for(&id, "COMPLETED")?;
    rig.until(|| {
        let mut parts = std::fs::read_dir(rig.path("state1/lockstep-spool"))?.flatten();
        Ok(parts.any(|it| {
            std::fs::read_to_string(it.path()).is_ok_and(|it| it.contains(r#""ended":true"#))
        }))
    })?;
    site.kill_daemon(1)?;
    site.start_daemon(1)?;
    site.start_daemon(HEAD)?;
    let ledgers = job.ledgers()?;
    rig.eventually(|| {
        let report = report(rig, &site, &id)?;
        ensure!(!report.exact, "a job with a gap passes for exact");
        ensure!(report.ranks.iter().all(|rank| rank.finalized));
        ensure_whole(&report, &ledgers)
    })
}

fn users_see_only_their_own(rig: &Rig) -> Result<()> {
    let (site, job) = (TestSite::start(rig)?, by_srun(rig)?);
    site.start_login_agent()?;
    let id = complete(&site, job.command())?;
    let from_login = |uid| ask(&site, uid, &["report", &id, "--state-dir", "login"]);
    rig.eventually(|| from_login(OWNER)?.succeeded())?;
    from_login(STRANGER)?.failed()?.said(&["no MPI job 1 of yours"])?;
    ask(&site, OWNER, &["submit", "-n", "1", "--", "true"])?.failed()?.said(&["collector"])?;

    // Root on a compute node can pose as anyone, so the node key opens only that node's jobs.
    site.run(1, 0, &cmd!["lockstep", "history"])?.failed()?.said(&["may only report"])?;
    let elsewhere = submit(&site, OWNER, &["-N1", "-wn2"], job.named("elsewhere").command())?;
    site.slurm.wait_for(&elsewhere, "COMPLETED")?;
    site.run(2, 0, &cmd!["lockstep", "report", elsewhere])?.succeeded()?;
    site.run(1, 0, &cmd!["lockstep", "report", elsewhere])?.failed()?.said(&["may only report"])?;

    let scrape = |uid| {
        let curl = cmd![
            "curl",
            "-sSf",
            "--noproxy",
            "*",
            "http://127.0.0.1:9464/metrics",
            "http://127.0.0.1:9464/jobs"
        ];
        anyhow::Ok(site.run(1, uid, &curl)?.succeeded()?.stdout)
    };
    let (system_account, ordinary_user) = (STRANGER, OWNER - 1);
    for uid in [0, system_account, OWNER] {
        let page = scrape(uid)?;
        ensure!(page.contains(r#"program="lopsided""#), "user {uid} sees {page}");
        ensure!(!page.contains("lockstep_job_efficiency_ratio{"), "a part is judged: {page}");
    }
    let page = scrape(ordinary_user)?;
    ensure!(
        page.contains("lockstep_agent_info")
            && !page.contains("lopsided")
            && !page.contains("job_id"),
        "{page}"
    );
    Ok(())
}

fn history_has_each_users_waste(rig: &Rig) -> Result<()> {
    let (site, job) = (TestSite::start(rig)?, by_srun(rig)?);
    let alone = cmd!["srun", "--mpi=pmi2", "-N1", "-n1"];
    // Each job has its owner, its name and its ranks. One with a single rank leaves a node unused.
    let day = [
        (OWNER, "long", 2),
        (STRANGER, "long-alone", 1),
        (OWNER, "alone", 1),
        (STRANGER, "short", 2),
        (OWNER, "again", 2),
    ];
    for (uid, name, ranks) in day {
        let job = job.named(name).arg(if name.starts_with("long") { "long" } else { "short" });
        let job = if ranks == 1 { job.launched_by(alone.clone()) } else { job };
        site.slurm.wait_for(&submit(&site, uid, &[], job.command())?, "COMPLETED")?;
    }
    let rows = |uid| {
        let json = ask(&site, uid, &["history", "--by", "user", "--json"])?.succeeded()?.stdout;
        anyhow::Ok(serde_json::from_value::<Vec<Value>>(
            serde_json::from_str::<Value>(&json)?["rows"].take(),
        )?)
    };
    rig.until(|| Ok(rows(0)?.iter().filter_map(|row| row["jobs"].as_u64()).sum::<u64>() == 5))?;
    for uid in [OWNER, STRANGER] {
        let [row] = &rows(uid)?[..] else { bail!("user {uid} sees {:?}", rows(uid)?) };
        let (mut own_s, mut starved_s) = (0.0, 0.0);
        for (_, name, ranks) in day.into_iter().filter(|job| job.0 == uid) {
            for rank in 0..ranks {
                let ledger: Ledger = rig.read(&format!("{name}.{rank}.ledger"))?.parse()?;
                let useful_s = ledger.fact("work_cpu_s")?;
                own_s += 2.0 / f64::from(ranks) * ledger.fact("wall_s")? - useful_s;
                // On a busy machine, samples must say how much of the waiting for a CPU fell in MPI.
                starved_s += computing_s(&ledger)? - useful_s;
            }
        }
        let reported_s = 3600.0 * row["wasted_core_hours"].as_f64().context("no waste")?;
        let is_near = (reported_s - own_s).abs() <= TOLERANCE * own_s + starved_s;
        ensure!(is_near, "user {uid} wasted {own_s} s, not {reported_s}");
    }
    ask(&site, 0, &["history", "--report", "waste.html"])?.succeeded()?;
    ensure!(
        ["nobody", "daemon", "lopsided"]
            .iter()
            .all(|text| rig.read("waste.html").is_ok_and(|it| it.contains(text)))
    );
    Ok(())
}

fn under_run(job: &TestJob) -> Cmd {
    cmd!["lockstep", "run", "--report", "run.json", "--"].running(&job.command())
}

fn run_needs_no_daemon(rig: &Rig) -> Result<()> {
    let site = TestSite::without_lockstep(rig)?;
    for job in by_every_launcher(rig)? {
        complete(&site, under_run(&job))?;
        ensure_whole(&read_report(rig, "run.json")?, &job.ledgers()?).context(job.command())?;
    }
    Ok(())
}

fn run_uses_the_sites_agents(rig: &Rig) -> Result<()> {
    let (site, job) = (TestSite::start(rig)?, by_srun(rig)?);
    let id = complete(&site, under_run(&job))?;
    let own = read_report(rig, "run.json")?;
    ensure!(own.probe.as_deref() == Some("ebpf"), "it preloaded its library");
    ensure_whole(&own, &job.ledgers()?)?;
    ensure_whole(&report(rig, &site, &id)?, &job.ledgers()?)?;

    // A user's own choice of route keeps the ranks in the site's figures, once.
    let preloading = cmd!["lockstep", "run", "--probe", "pmpi", "--"].running(&job.command());
    let ranks = report(rig, &site, &complete(&site, preloading)?)?.ranks;
    ensure!(ranks.iter().map(|rank| &rank.host).eq(["n1", "n2"]), "{ranks:?}");
    Ok(())
}
