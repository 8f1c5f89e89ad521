//! The queue: ordinary use, and what users must not be able to do.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use lockstep_tests::cluster::{ClusterLayout, HEAD, USERS};
use lockstep_tests::host::frozen_by;
use lockstep_tests::{Mpi, Rig, Suite, TestCluster, cmd};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

pub const WAIT_FOR_TEST: &str = "until [ -e $JOB.go ]; do sleep 0.05; done";

pub fn register(suite: &mut Suite) {
    suite.test("a_job_runs_as_it_was_submitted", runs_as_submitted);
    suite.test("order_backfill_and_reasons", order);
    suite.test("jobs_end_and_leave_nothing", endings);
    suite.test("suspend_resume_and_thaw", suspension);
    suite.test("users_are_kept_apart", users);
    suite.test("wrong_keys_and_malformed_requests_are_refused", strangers);
}

pub fn reason(job: &serde_json::Value) -> &str {
    job["reason"].as_str().unwrap_or_default()
}

fn pid_in(rig: &Rig, file: &str) -> Result<Pid> {
    rig.eventually(|| Ok(Pid::from_raw(rig.read(file)?.trim().parse()?)))
}

fn runs_as_submitted(rig: &Rig) -> Result<()> {
    let cluster = TestCluster::start(rig, 2, &[])?;
    let script = r#"id -u; id -G; pwd; umask; ulimit -n; printf '%s|' "$ODD" "$@" | od -An -c | tr -d ' \n'; echo
        taskset -pc 0-1023 $$ >/dev/null; grep Cpus_allowed_list /proc/$$/status; hostname; echo oops >&2; exit 7"#;
    // Submit on one host, through its agent, to run on the other.
    let words = ["submit", "-w", "n2", "-e", "%j.err", "--", "sh", "-c", script, "sh", "a b", ""];
    let submit = cluster
        .command(1, USERS[0], &words)
        .after(r"umask 027; ulimit -Sn 333; export ODD=$(printf 'x\377')");
    ensure!(rig.run(&submit)?.succeeded()?.stdout == "1\n");
    rig.run(&cluster.command(1, USERS[0], &["wait", "1"]))?.exited(7)?;
    let logs = rig.run(&cluster.command(1, USERS[0], &["logs", "1"]))?.succeeded()?;
    let (directory, cpu) = (rig.path("").canonicalize()?, cluster.cpu_of(2)?);
    let expected = format!(
        "1\n1 50 100\n{}\n0027\n333\nx377|ab||\nCpus_allowed_list:\t{cpu}\nn2\n",
        directory.display()
    );
    ensure!(logs.stdout == expected && logs.stderr == "oops\n", "{logs:?}");

    let id = cluster.submit(
        0,
        "follow",
        &[],
        &["sh", "-c", &format!("echo one; {WAIT_FOR_TEST}; echo two")],
    )?;
    let follower =
        rig.spawn(&cluster.command(HEAD, 0, &["logs", "-f", &id]).after("exec >followed"))?;
    rig.until(|| Ok(rig.read("followed")? == "one\n"))?;
    cluster.release("follow")?;
    follower.wait()?.succeeded()?;
    ensure!(rig.read("followed")? == "one\ntwo\n");

    for flags in [&["-W"][..], &["-W", "-n", "1"]] {
        cluster.run(&[&["submit"], flags, &["--", "./missing"]].concat())?.exited(127)?;
    }
    cluster
        .run(&["submit", "-W", "-o", "no/such/file", "--", "true"])?
        .exited(126)?
        .said(&["no/such/file"])?;
    cluster.run(&["wait", "99"])?.failed()?.said(&["there is no job 99"])?;
    cluster.shut_down()
}

fn order(rig: &Rig) -> Result<()> {
    let cluster = TestCluster::start(rig, 2, &["--share", "1"])?;
    let submit = |name: &str, flags: &[&str]| {
        cluster.submit(
            0,
            name,
            flags,
            &["sh", "-c", &format!("echo $JOB >>order; {WAIT_FOR_TEST}")],
        )
    };
    let waits = |id: &str, why: &str| {
        rig.until(|| Ok(reason(&cluster.wait_for(id, "pending")?).contains(why)))
    };
    let first = submit("first", &["--time", "1h"])?;
    rig.eventually(|| rig.read("order"))?;
    let wide = submit("wide", &["-N", "2"])?;
    let long = submit("long", &["--time", "2h"])?;
    let huge = submit("huge", &["-N", "3"])?;
    waits(&wide, "waiting for cores")?;
    waits(&long, "behind jobs that come first")?;
    waits(&huge, "needs more than")?;
    let through_an_agent = cluster.command(1, 0, &["report", &huge, "--if-seen"]);
    rig.run(&through_an_agent)?.failed()?.said(&["has not run"])?;
    let listing = cluster.run(&["jobs"])?.succeeded()?.stdout;
    ensure!(listing.lines().count() == 5 && listing.contains("(waiting for cores)"), "{listing}");

    ["short", "urgent", "wide", "long"].iter().try_for_each(|name| cluster.release(name))?;
    cluster.finish(&submit("short", &["--time", "10m"])?)?;
    let urgent = submit("urgent", &["-N", "2", "--priority", "5"])?;
    cluster.run(&["drain", "n[1-2]", "--reason", "repairs"])?.succeeded()?;
    cluster.release("first")?;
    cluster.finish(&first)?;
    waits(&urgent, "down or drained")?;
    ensure!(cluster.run(&["nodes"])?.stdout.matches("repairs").count() == 2);
    cluster.run(&["drain", "--undo", "n1", "n2"])?.succeeded()?;
    cluster.finish(&long)?;
    ensure!(rig.read("order")? == "first\nshort\nurgent\nwide\nlong\n", "{:?}", rig.read("order"));
    cluster.run(&["cancel", &huge])?.succeeded()?;
    cluster.run(&["wait", &huge])?.exited(143)?;
    cluster.shut_down()
}

fn endings(rig: &Rig) -> Result<()> {
    let cluster = TestCluster::start(rig, 2, &[])?;
    let escape = "setsid sleep 600 </dev/null >/dev/null 2>&1 & echo $! >$JOB.$LOCKSTEP_NODE; echo $LOCKSTEP_TMPDIR";
    let script = format!("$LOCKSTEP_RSH n2 '{escape}'; {escape}");
    let output = cluster.finish(&cluster.submit(
        USERS[0],
        "daemons",
        &["-N", "2"],
        &["sh", "-c", &script],
    )?)?;
    for file in ["daemons.n1", "daemons.n2"] {
        ensure!(kill(pid_in(rig, file)?, None).is_err(), "a process outlived its job");
    }
    ensure!(
        output.lines().count() == 2
            && output.lines().all(|path| !std::path::Path::new(path).exists())
    );

    let polite = "trap 'echo tidied; exit 0' TERM; echo $$ >polite; sleep 600 & wait";
    let id = cluster.submit(0, "polite", &[], &["sh", "-c", polite])?;
    pid_in(rig, "polite")?;
    cluster.run(&["cancel", &id])?.succeeded()?;
    cluster.run(&["wait", &id])?.exited(143)?.said(&["cancelled"])?;
    ensure!(cluster.run(&["logs", &id])?.stdout == "tidied\n");
    cluster.run(&["cancel", &id])?.failed()?.said(&["has ended already"])?;

    cluster
        .run(&["submit", "-W", "--time", "1s", "--", "sleep", "600"])?
        .exited(143)?
        .said(&["time limit"])?;

    let program = Mpi::OpenMpi.compile(rig, "heartbeat.c", &[])?;
    let id = cluster.submit(0, "ranks", &["-n", "2"], &[&program])?;
    let pids = cluster.pids("ranks", 2)?;
    cluster.run(&["cancel", &id])?.succeeded()?;
    cluster.wait_for(&id, "cancelled")?;
    ensure!(
        pids.iter().all(|&pid| kill(pid, None).is_err()) && cluster.report(&id)?.ranks.len() == 2
    );
    cluster.shut_down()
}

fn suspension(rig: &Rig) -> Result<()> {
    let program = Mpi::Mpich.compile(rig, "heartbeat.c", &[])?;
    let mut cluster = TestCluster::start(rig, 2, &[])?;
    let id = cluster.submit(0, "job", &["-n", "2"], &[&program])?;
    let pids = cluster.pids("job", 2)?;
    let all_are =
        |frozen: bool| rig.until(|| Ok(pids.iter().all(|&pid| frozen_by(pid).is_some() == frozen)));
    cluster.wait_for(&id, "running")?;
    cluster.run(&["suspend", &id])?.succeeded()?.said(&["time out"])?;
    all_are(true)?;
    cluster.run(&["resume", &id])?.succeeded()?;
    all_are(false)?;

    // Kill each agent together with its guardian, so that only `lockstep thaw` can thaw the job.
    cluster.run(&["suspend", &id])?.succeeded()?;
    all_are(true)?;
    cluster.end_daemon(HEAD, Signal::SIGKILL)?;
    for host in [1, 2] {
        let agent = cluster.daemon(host)?.pid();
        let children = std::fs::read_to_string(format!("/proc/{agent}/task/{agent}/children"))?;
        let is_guardian = |pid: &&str| {
            std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"freeze-guardian\n")
        };
        let guardian = children.split_whitespace().find(is_guardian).context("no guardian")?;
        kill(agent, Signal::SIGSTOP)?;
        rig.eventually(|| frozen_by(agent).context("it still runs"))?;
        kill(Pid::from_raw(guardian.parse()?), Signal::SIGKILL)?;
        cluster.end_daemon(host, Signal::SIGKILL)?;
    }
    all_are(true)?;
    let thawed = cluster.json(&["thaw", "--under", &std::process::id().to_string()])?;
    ensure!(thawed["thawed"].as_array().is_some_and(|all| all.len() == 2), "{thawed}");
    all_are(false)?;

    // The suspension is stored on disk, and takes effect again when the daemons restart.
    (0..=2).try_for_each(|host| cluster.start_daemon(host))?;
    all_are(true)?;
    cluster.run(&["resume", &id])?.succeeded()?;
    cluster.release("job")?;
    cluster.finish(&id).map(drop)
}

pub fn frame(json: &str) -> Vec<u8> {
    [&(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
}

fn users(rig: &Rig) -> Result<()> {
    let cluster = TestCluster::start(rig, 2, &[])?;
    let [owner, other] = USERS;
    let script =
        format!("$LOCKSTEP_RSH n2 true 2>&1; echo $LOCKSTEP_RSH >rsh; {WAIT_FOR_TEST} # secret");
    let id = cluster.submit(owner, "mine", &["-w", "n1"], &["sh", "-c", &script])?;
    let rsh_agent = rig.eventually(|| {
        rig.read("rsh").and_then(|it| Ok(it.strip_suffix('\n').context("not yet")?.to_owned()))
    })?;
    for host in [HEAD, 1] {
        for verb in ["cancel", "suspend", "resume", "adopt", "logs", "report", "wait"] {
            rig.run(&cluster.command(host, other, &[verb, &id]))?
                .failed()?
                .said(&["permission denied"])?;
        }
        let listing =
            rig.run(&cluster.command(host, other, &["jobs", "--json"]))?.succeeded()?.stdout;
        ensure!(listing.contains("mine") && !listing.contains("secret"), "{listing}");
    }
    for words in [&["drain", "n1"][..], &["submit", "--priority", "1", "true"]] {
        rig.run(&cluster.command(HEAD, other, words))?.failed()?.said(&["permission denied"])?;
    }
    for file in [&format!("lockstep-{id}.out"), "state0/state.db", "key"] {
        rig.run(&cluster.on(HEAD, &cluster.as_user(other, &cmd!["cat", file])))?
            .failed()?
            .said(&["permission denied"])?;
    }
    // Not even the job's owner may use its rsh agent from outside the job.
    for user in USERS {
        let intrusion = cmd![rsh_agent, "n1", "touch intruded"].env("LOCKSTEP_RSH", &rsh_agent);
        rig.run(&cluster.on(1, &cluster.as_user(user, &intrusion)))?
            .exited(255)?
            .said(&["only processes of job"])?;
    }
    // A user's output path must not be opened as root.
    std::fs::write(rig.path("roots"), "untouched")?;
    rig.run(&cluster.command(HEAD, other, &["submit", "-W", "-o", "roots", "true"]))?
        .exited(126)?;
    ensure!(rig.read("roots")? == "untouched" && rig.read("intruded").is_err());

    cluster.release("mine")?;
    ensure!(cluster.finish(&id)?.contains("\"n2\" is not a node of job"));
    cluster.shut_down()
}

fn strangers(rig: &Rig) -> Result<()> {
    let cluster =
        TestCluster::start_with(rig, ClusterLayout { hosts: 1, ..ClusterLayout::default() })?;
    cluster.run(&["keygen", "other-key"])?.succeeded()?;
    let agent = |flags: &[&str]| rig.spawn(&cluster.on(1, &cluster.agent_command(1)?.args(flags)));
    let wrong = agent(&["--key", "other-key", "--state-dir", "wrong", "--name", "stranger"])?;
    let twin = agent(&["--key", "key", "--state-dir", "twin"])?;

    let controller = cluster.state_dir(HEAD).join("controller.sock");
    let mut stalled: Vec<Box<dyn Read>> = Vec::new();
    for socket in [&controller, &cluster.state_dir(1).join("agent.sock")] {
        let cases = [
            (frame("{"), "malformed"),
            (frame(&"[".repeat(100_000)), "malformed"),
            (frame(r#"{"protocol":99,"request":"Nodes"}"#), "upgrade the older side"),
            (vec![0xff; 4], "longer than"),
        ];
        for (bytes, complaint) in cases {
            let (mut stream, mut response) = (UnixStream::connect(socket)?, Vec::new());
            stream.write_all(&bytes)?;
            stream.read_to_end(&mut response)?;
            ensure!(String::from_utf8_lossy(&response).contains(complaint), "{response:?}");
        }
        let mut stream = UnixStream::connect(socket)?;
        stream.write_all(&[0, 0, 1])?;
        stalled.push(Box::new(stream));
    }
    for bytes in [&b""[..], b"\x16\x03\x01\x40\x00", b"GET / HTTP/1.1\r\n\r\n"] {
        let mut stream = cluster.in_network(1, || Ok(TcpStream::connect("10.77.0.254:7464")?))?;
        stream.write_all(bytes)?;
        stalled.push(Box::new(stream));
    }
    cluster.run(&["submit", "--wait", "true"])?.succeeded()?;
    // The daemons must close each stalled connection, or these reads would never return.
    for stream in &mut stalled {
        let _ = stream.read_to_end(&mut Vec::new());
    }

    for (agent, complaint) in [(wrong, "different keys"), (twin, "another agent has joined as n1")]
    {
        rig.until(|| Ok(agent.stderr().contains(complaint)))?;
        agent.signal(Signal::SIGTERM)?;
        agent.wait()?.succeeded()?;
    }
    ensure!(cluster.json(&["nodes"])?["nodes"].as_array().is_some_and(|nodes| nodes.len() == 1));
    cluster.run(&["serve"])?.failed()?.said(&["another controller"])?;
    cluster.shut_down()
}
