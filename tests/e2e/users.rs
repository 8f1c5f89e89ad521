//! What root's daemons must not do for a user, or let one user do to another.
//! `docs/security.md` lists these guards.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use lockstep_tests::cluster::{HEAD, USERS};
use lockstep_tests::host::{frozen_by, need_program, need_root};
use lockstep_tests::{
    Cmd, Mpi, Products, Rig, Suite, Terminal, TestCluster, TestProcess, cmd, need,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::queue::{WAIT_FOR_TEST, frame, reason};

const OWNER: u32 = USERS[0];
const OTHER: u32 = USERS[1];

pub fn register(suite: &mut Suite) {
    suite.test("a_job_inherits_nothing_from_its_agent", inheritance);
    suite.test("a_nodes_devices_are_its_own", node_variables);
    suite.test("any_temporary_tree_goes_but_no_mount_in_it", temporary_trees);
    suite.test("a_jobs_detail_is_for_its_owner", detail);
    suite.test("a_users_text_and_paths_do_nothing_to_root", text_and_paths);
    suite.test("one_user_cannot_use_up_a_daemon", floods);
    suite.test("planted_state_is_not_trusted", planted_state);
    suite.test("a_controller_needs_no_root", ordinary_controller);
    suite.test("no_key_no_port", no_key);
}

/// Replaces the first host's agent by one that `wrap` starts.
fn restart_agent<'rig>(
    rig: &'rig Rig,
    cluster: &mut TestCluster,
    wrap: impl FnOnce(Cmd) -> Cmd,
) -> Result<TestProcess<'rig>> {
    cluster.end_daemon(1, Signal::SIGTERM)?.succeeded()?;
    let agent = wrap(cluster.agent_command(1)?.args(["--key", "key"]));
    rig.spawn(&cluster.on(1, &agent))
}

fn stop(rig: &Rig, cluster: TestCluster, agent: TestProcess) -> Result<()> {
    rig.until(|| Ok(fs::read_dir(cluster.state_dir(1).join("jobs"))?.count() == 0))?;
    agent.signal(Signal::SIGTERM)?;
    agent.wait()?.succeeded()?;
    cluster.shut_down()
}

/// Gives the calling thread a new session keyring, with one key in it.
fn hold_a_key() -> bool {
    let (kind, name) = (c"user".as_ptr(), c"lockstep-test".as_ptr());
    // SAFETY: the strings end in zeros, and the key's one byte is the first of its name.
    unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0_usize) >= 0
            && libc::syscall(
                libc::SYS_add_key,
                kind,
                name,
                name,
                1_usize,
                libc::KEY_SPEC_SESSION_KEYRING,
            ) >= 0
    }
}

fn inheritance(rig: &Rig) -> Result<()> {
    need_program("chrt")?;
    let mut cluster = TestCluster::start(rig, 1, &[])?;
    let urgent = cmd!["nice", "-n", "-5", "chrt", "--fifo", 1];
    need(rig.run(&urgent.clone().arg("true"))?.code() == 0, "real-time priority")?;
    let start = || {
        need(hold_a_key(), "keyrings")?;
        let careless = "umask 0; trap '' HUP; exec 7<key; export AGENTS_OWN=1";
        restart_agent(rig, &mut cluster, |agent| urgent.running(&agent).after(careless))
    };
    let agent = std::thread::scope(|scope| scope.spawn(start).join());
    let agent = agent.map_err(|_| anyhow!("it panicked"))??;

    let script = r#"echo "variable $AGENTS_OWN"; echo descriptors $(ls /proc/self/fd)
        echo "nice $(nice) policy $(cut -d' ' -f41 /proc/self/stat)"
        echo $(grep -E '^(Uid|SigBlk|CapPrm)' /proc/self/status)
        sh -c 'kill -HUP $$; echo the signal is ignored' 2>/dev/null & wait
        echo "keys $(grep -c lockstep-test /proc/keys)"
        here=${LOCKSTEP_RSH%/*}; ls $here/.. 2>/dev/null
        find $here $here/record.json ! -type s ! -type l -writable"#;
    let output = cluster.finish(&cluster.submit(OWNER, "heir", &[], &["sh", "-c", script])?)?;
    let none = "0".repeat(16);
    // The fourth descriptor is the directory that `ls` reads.
    let expected = format!(
        "variable \ndescriptors 0 1 2 3\nnice 0 policy 0\n\
         Uid: 1 1 1 1 SigBlk: {none} CapPrm: {none}\nkeys 0\n"
    );
    ensure!(output == expected, "{output}");
    stop(rig, cluster, agent)
}

/// The submitter is in a Slurm job on another node, which has other devices.
fn node_variables(rig: &Rig) -> Result<()> {
    let mut cluster = TestCluster::start(rig, 1, &[])?;
    let agent = restart_agent(rig, &mut cluster, |agent| agent.env("SLINGSHOT_VNIS", "node"))?;
    let script = "echo $SLINGSHOT_VNIS,$CUDA_VISIBLE_DEVICES,$SLURM_JOB_ID,\
                  $HYDRA_LAUNCHER_EXTRA_ARGS,$MV2_ENABLE_AFFINITY,$OWN";
    let submit = (cluster.command(HEAD, OWNER, &["submit", "-n", "1", "--", "sh", "-c", script]))
        .env("SLINGSHOT_VNIS", "login")
        .env("CUDA_VISIBLE_DEVICES", 7)
        .env("SLURM_JOB_ID", 9)
        .env("HYDRA_LAUNCHER_EXTRA_ARGS", "--external-launcher")
        .env("OWN", "mine");
    let output = cluster.finish(rig.run(&submit)?.succeeded()?.stdout.trim())?;
    ensure!(output == "node,,,,0,mine\n", "{output}");
    stop(rig, cluster, agent)
}

fn temporary_trees(rig: &Rig) -> Result<()> {
    let mut cluster = TestCluster::start(rig, 1, &[])?;
    let surroundings = "mkdir tmp kept; touch kept/file; export TMPDIR=$PWD/tmp; ulimit -n 512";
    let agent = restart_agent(rig, &mut cluster, |agent| {
        agent.args(["--cgroup", "/lockstep-none"]).after(surroundings)
    })?;
    let deep =
        format!("ln -s $PWD/kept $LOCKSTEP_TMPDIR; mkdir -p $LOCKSTEP_TMPDIR{}", "/d".repeat(600));
    cluster.finish(&cluster.submit(OWNER, "deep", &[], &["sh", "-ec", &deep])?)?;
    ensure!(fs::read_dir(rig.path("tmp"))?.count() == 0, "the tree is left");
    ensure!(agent.stderr().contains("not using --cgroup"), "a fallback is silent");

    // The bind mount simulates a home directory that a user mounts with FUSE.
    let mount = "mkdir -p $LOCKSTEP_TMPDIR/a/home; mount --bind kept $LOCKSTEP_TMPDIR/a/home";
    cluster.finish(&cluster.submit(0, "mount", &[], &["sh", "-ec", mount])?)?;
    stop(rig, cluster, agent)?;
    rig.read("kept/file").map(drop)
}

fn detail(rig: &Rig) -> Result<()> {
    let program = Mpi::Mpich.compile(rig, "ring.c", &[])?;
    let mut cluster = TestCluster::start(rig, 1, &[])?;
    let id = cluster.submit(OWNER, "mine", &["-n", "1"], &[&program, "pause"])?;
    let rank = cluster.pids("mine", 1)?[0];
    cluster.wait_for(&id, "running")?;
    cluster.run(&["suspend", &id])?.succeeded()?;
    rig.eventually(|| frozen_by(rank).context("it runs"))?;
    let under = std::process::id().to_string();
    rig.run(&cluster.command(1, OTHER, &["thaw", "--under", &under]))?;
    ensure!(frozen_by(rank).is_some(), "another user thawed it");

    let check = |cluster: &TestCluster, host| {
        let run = |user, words: &[&str]| rig.run(&cluster.command(host, user, words));
        let sees = |user| {
            let shown = run(user, &["top", "--json"])?.succeeded()?.stdout;
            Ok::<_, anyhow::Error>(!serde_json::from_str::<Value>(&shown)?["jobs"][0].is_null())
        };
        rig.until(|| sees(OWNER))?;
        ensure!(!sees(OTHER)?, "another user sees its ranks");
        run(OTHER, &["why", &id])?.failed()?.said(&["permission denied", "you have no"])?;
        run(OTHER, &["report", &id])?.failed()?;
        run(OTHER, &["why", "--pid", &rank.to_string()])?.failed()?.said(&["not yours"]).map(drop)
    };
    check(&cluster, HEAD)?;
    // Without its controller, an agent answers by itself.
    cluster.end_daemon(HEAD, Signal::SIGTERM)?;
    check(&cluster, 1)?;
    cluster.start_daemon(HEAD)?;
    cluster.wait_until_all_up()?;
    cluster.run(&["resume", &id])?.succeeded()?;
    cluster.release("mine")?;
    cluster.finish(&id)?;
    cluster.shut_down()
}

fn text_and_paths(rig: &Rig) -> Result<()> {
    let cluster = TestCluster::start(rig, 1, &[])?;
    let name = "\x1b]0;x\x07\n'); DROP TABLE jobs; --";
    let failed = cluster.submit(OWNER, name, &["-o", &format!("no/{name}")], &["true"])?;
    ensure!(cluster.wait_for(&failed, "failed")?["name"] == name);
    let (listing, waited) = (cluster.run(&["jobs", "--all"])?, cluster.run(&["wait", &failed])?);
    ensure!(listing.stdout.lines().count() == 2 && waited.stderr.lines().count() == 1);
    for shown in [listing.stdout, waited.stderr, cluster.daemon(HEAD)?.stderr()] {
        ensure!(!shown.contains(['\x1b', '\x07']), "{shown:?}");
    }

    let id = cluster.submit(OWNER, "wiper", &[], &["printf", r"one \033[2Jtwo\n"])?;
    ensure!(cluster.finish(&id)? == "one \x1b[2Jtwo\n");
    let (mut terminal, logs) = Terminal::run(rig, &cluster.command(HEAD, 0, &["logs", &id]))?;
    terminal.wait_for(&["one two"])?;
    logs.wait()?.succeeded()?;

    let swap = "ln -sf key lockstep-$LOCKSTEP_JOB_ID.out";
    let id = cluster.submit(OWNER, "swap", &[], &["sh", "-c", swap])?;
    cluster.wait_for(&id, "completed")?;
    let refused = cluster.run(&["logs", &id])?.failed()?;
    ensure!(refused.stdout.is_empty());
    // Where `fs.protected_symlinks` is set, the kernel refuses first.
    refused.said(&["does not belong to the job's user", "permission denied"])?;
    let id = cluster.submit(OWNER, "named", &["-o", "key"], &["true"])?;
    cluster.wait_for(&id, "failed")?;
    cluster.run(&["logs", &id])?.failed()?.said(&["does not belong to the job's user"])?;
    cluster.shut_down()
}

fn send(socket: &Path, request: &Value) -> Result<UnixStream> {
    let mut stream = UnixStream::connect(socket)?;
    stream.write_all(&frame(&json!({"protocol": 2, "request": request}).to_string()))?;
    Ok(stream)
}

fn floods(rig: &Rig) -> Result<()> {
    let cluster = TestCluster::start(rig, 1, &["--max-queued", "4"])?;
    let running = cluster.submit(OWNER, "running", &[], &["sh", "-c", WAIT_FOR_TEST])?;
    cluster.wait_for(&running, "running")?;
    let submit = |user| cluster.submit(user, "large", &["-w", "x[1-9999]"], &["true"]);
    let large = submit(OWNER)?;
    submit(OWNER)?;
    rig.run(&cluster.command(HEAD, OWNER, &["submit", "true"]))?
        .failed()?
        .said(&["your part of the queue is full"])?;
    submit(OTHER)?;

    let (socket, mut reply) = (cluster.state_dir(HEAD).join("controller.sock"), Vec::new());
    let ids = vec![large.parse::<u64>()?; 1000];
    send(&socket, &json!({"Jobs": {"ids": ids, "limit": 1000}}))?.read_to_end(&mut reply)?;
    let reply: Value = serde_json::from_slice(reply.get(4..).context("no reply")?)?;
    ensure!(reply["Ok"]["Jobs"]["omitted"].as_u64() > Some(900), "a listing has no bound");

    let wait = json!({"Wait": running.parse::<u64>()?});
    let waits: Vec<_> = (0..512).map(|_| send(&socket, &wait)).collect::<Result<_>>()?;
    cluster.run(&["nodes"])?.failed()?.said(&["512 requests open already"])?;
    rig.run(&cluster.command(HEAD, OTHER, &["nodes"]))?.succeeded()?;
    drop(waits);
    rig.eventually(|| cluster.run(&["nodes"])?.succeeded())?;

    let connect = |_| TcpStream::connect("127.0.0.1:9465").map_err(Into::into);
    let _silent: Vec<_> =
        cluster.in_network(HEAD, || (0..100).map(connect).collect::<Result<_>>())?;
    ensure!(cluster.metrics()?.sum("lockstep_node_up") == 1.0);
    cluster.release("running")?;
    cluster.finish(&running)?;
    cluster.shut_down()
}

fn planted_state(rig: &Rig) -> Result<()> {
    let mut cluster = TestCluster::start(rig, 1, &[])?;
    fs::create_dir(rig.path("precious"))?;
    for shared in ["state1", "shared"] {
        fs::create_dir_all(rig.path(shared))?;
        fs::set_permissions(rig.path(shared), Permissions::from_mode(0o1777))?;
    }
    let record = json!({"version": 1, "job": 9, "cluster": 0, "keeper": 0, "description": {},
        "cgroups": {}, "scratch": rig.path("precious")});
    let plant = format!(
        "mkdir -p state1/jobs/job-9 pilot; echo '{record}' >state1/jobs/job-9/record.json; touch shared/state.db"
    );
    rig.run(&cluster.as_user(OTHER, &cmd!["sh", "-ec", plant]))?.succeeded()?;
    let complaint = format!("belongs to user {OTHER}");

    cluster.end_daemon(1, Signal::SIGTERM)?.succeeded()?;
    cluster.start_daemon(1)?;
    let id = cluster.submit(0, "refused", &[], &["true"])?;
    rig.until(|| Ok(reason(&cluster.job(&id)?).contains(&complaint)))?;
    ensure!(rig.path("precious").exists() && rig.path("state1/jobs/job-9").exists());
    ensure!(cluster.daemon(1)?.stderr().contains("another user can write in"));
    let listing = rig.run(&cluster.command(HEAD, OWNER, &["jobs"]))?.succeeded()?.stdout;
    ensure!(!listing.contains(&complaint), "{listing}");

    cluster.run(&["serve", "--state-dir", "shared"])?.failed()?.said(&[&complaint])?;
    cluster.run(&["pilot", "--dir", "pilot", "true"])?.failed()?.said(&[&complaint])?;
    cluster.run(&["cancel", &id])?.succeeded()?;
    fs::remove_dir_all(rig.path("state1/jobs"))?;
    cluster.shut_down()
}

/// The controller runs as an ordinary user and the agent as root, as in the packaged services.
fn ordinary_controller(rig: &Rig) -> Result<()> {
    need_root()?;
    let (service, root) = (Products::unprivileged(rig)?, Products::built()?);
    rig.run(&service.lockstep("keygen").arg("key"))?.succeeded()?;
    let flags = ["--key", "key", "--listen", "127.0.0.1:0", "--state-dir", "head"];
    let serve = || {
        let controller = rig.spawn(&service.lockstep("serve").args(flags))?;
        rig.until(|| Ok(controller.stderr().contains("taking requests")))?;
        Ok::<_, anyhow::Error>(controller)
    };
    let end = |daemon: TestProcess| {
        daemon.signal(Signal::SIGTERM).and_then(|()| daemon.wait()?.succeeded())
    };
    let controller = serve()?;
    let submit =
        cmd!["setpriv", "--reuid=7", "--regid=7", "--clear-groups", "bin/lockstep", "submit"]
            .args(["--state-dir", "head", "-W", "-o", "/dev/null", "sh", "-c", "exit $(id -u)"]);
    rig.run(&submit)?.failed()?.said(&["runs only user 65534's jobs"])?;

    let agent = (root.node_agent().args(["-a", rig.read("head/address")?.trim(), "--key", "key"]))
        .args(["--name", "n1", "--state-dir", "node", "--metrics", "127.0.0.1:0", "--under"]);
    let agent = rig.spawn(&agent.arg(std::process::id()))?;
    let nodes = || rig.run(&root.lockstep("nodes").args(["--state-dir", "head"]))?.succeeded();
    rig.until(|| Ok(nodes()?.stdout.contains("idle")))?;
    rig.run(&submit)?.exited(7)?;

    let remove = |at| rig.run(&root.lockstep("drain").args(["--remove", "n1", "--state-dir", at]));
    // The agent relays the request, and the controller refuses it for the same reason.
    remove("node")?.failed()?.said(&["stop its agent first"])?;
    remove("head")?.failed()?.said(&["stop its agent first"])?;
    rig.until(|| Ok(fs::read_dir(rig.path("node/jobs"))?.count() == 0))?;
    end(agent)?;
    rig.eventually(|| remove("head")?.succeeded())?;
    end(controller)?;
    let controller = serve()?;
    ensure!(!nodes()?.stdout.contains("n1"), "the node is back");
    end(controller)?;
    rig.ensure_nothing_left()
}

fn no_key(rig: &Rig) -> Result<()> {
    let serve = Products::built()?.lockstep("serve").args(["--state-dir", "state"]);
    rig.run(&serve.clone().args(["--listen", "127.0.0.1:0"]))?.failed()?.said(&["needs --key"])?;
    // Start with a world-readable database, as a copy restored from a backup could be.
    let controller = rig.spawn(&serve.after("umask 022; mkdir -p state; touch state/state.db"))?;
    rig.until(|| Ok(controller.stderr().contains("taking requests")))?;
    ensure!(fs::metadata(rig.path("state/state.db"))?.mode() & 0o777 == 0o600);

    let process = format!("/proc/{}", controller.pid());
    let targets =
        fs::read_dir(format!("{process}/fd"))?.flatten().flat_map(|it| it.path().read_link());
    let inode = |it: &Path| Some(it.to_str()?.strip_prefix("socket:[")?.replace(']', ""));
    let sockets: Vec<String> = targets.filter_map(|it| inode(&it)).collect();
    let unix = fs::read_to_string(format!("{process}/net/unix"))?;
    let is_unix =
        |inode: &String| unix.lines().any(|it| it.split_whitespace().nth(6) == Some(inode));
    ensure!(!sockets.is_empty() && sockets.iter().all(is_unix), "{sockets:?}");
    Ok(())
}
