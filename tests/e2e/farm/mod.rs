//! `lockstep farm` with plain commands. MPI tasks are in `ranks`.

mod ranks;
mod support;
mod written;

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use lockstep_tests::{Products, Rig, Suite, cmd, host};
use nix::sys::signal::{Signal, killpg};
use serde_json::Value;

use self::support::{ensure_tasks, ensure_words, farm, need_two_cpus, script_farm, summary};

pub fn register(suite: &mut Suite) {
    suite.test("keeps_the_layout_as_an_ordinary_user", layout);
    suite.test("failures_are_kept_retried_and_resumed", failures);
    suite.test("a_changed_command_runs_again", changes);
    suite.test("a_timeout_ends_the_whole_task", timeout);
    suite.test("a_fatal_failure_leaves_nothing_running", fatal);
    suite.test("sigterm_stops_resumably", |rig| interrupted(rig, Signal::SIGTERM, 75));
    suite.test("ctrl_c_stops_resumably", |rig| interrupted(rig, Signal::SIGINT, 130));
    suite.test("random_kills_lose_nothing", random_kills);
    suite.test("tasks_arrive_and_a_second_farm_is_kept_out", arrivals);
    suite.test("bad_input_is_refused_before_anything_runs", bad_input);
    suite.test("a_million_lines_fit_in_300_mb", million);
    suite.test("the_tasks_of_a_lost_node_move", lost_node);
    suite.test("a_terminal_gets_a_bar_and_a_closed_pipe_is_harmless", output);
    ranks::register(suite);
    written::register(suite);
}

fn layout(rig: &Rig) -> Result<()> {
    need_two_cpus()?;
    let script = r#"echo "$@" $(nproc); cat out/running_jobs/$LOCKSTEP_TASK_ID >&2"#;
    fs::write(rig.path("task.sh"), script)?;
    fs::write(rig.path("tasks"), "wide 2 5 $((6*7)) # comment\r\n\r\nnarrow 1 9\r\n")?;
    let farm = Products::unprivileged(rig)?.lockstep("farm").args(["--fork-scheduler", "2"]);
    let farm = farm.args(["sh task.sh", "tasks", "out", "--threads-arg", "-T", "--logs", "log"]);
    ensure!(rig.run(&farm)?.succeeded()?.stdout.is_empty());

    let cpus = |id: &str, args: &str| -> Result<u32> {
        let marker = rig.read(&format!("out/per_job_logs/{id}_err.txt"))?;
        let log = fs::read_to_string(marker.trim())?;
        Ok(log.strip_prefix(args).with_context(|| log.clone())?.trim().parse()?)
    };
    ensure!(cpus("narrow", "-T 1")? < cpus("wide", "42 -T 2")?, "tasks are not pinned");
    ensure_words(rig, "out/checkpoint_commands.txt", "narrow wide")?;
    ensure!(fs::read_dir(rig.path("out/running_jobs"))?.count() == 0);
    ensure!(!rig.path("out/failed_commands.txt").exists());
    ensure!(rig.read("out/statistics.svg")?.contains("<title>wide: done"));
    ensure!(rig.read("log")?.contains("start wide on 2 cores"));
    let summary = summary(rig)?;
    let number = |pointer| summary.pointer(pointer).and_then(Value::as_f64).context(pointer);
    let held = 2.0 * number("/tasks/0/wall_s")? + number("/tasks/1/wall_s")?;
    ensure!((number("/load_balance")? - held / (2.0 * number("/wall_s")?)).abs() < 1e-3);
    rig.ensure_nothing_left()
}

fn failures(rig: &Rig) -> Result<()> {
    let script = "echo $1 >>ran; test -e fixed || case $1 in
        flaky) test -e tried || { touch tried; echo first try; exit 1; } ;;
        bad) exit 7 ;;
        crash) kill -KILL $$ ;; esac";
    let tasks = "good 1 1 good\nflaky 1 1 flaky\nbad 1 1 bad\ncrash 1 1 crash\n";
    let farm = script_farm(rig, &["--mode", "onecore"], script, tasks)?;
    rig.run(&farm.clone().args(["--retries", "1"]))?
        .exited(1)?
        .said(&["bad failed with code 7"])?;
    ensure_words(rig, "ran", "bad bad crash crash flaky flaky good")?;
    ensure_words(rig, "out/checkpoint_commands.txt", "flaky good")?;
    ensure!(rig.read("out/per_job_logs/flaky_out.txt")?.starts_with("first try"));

    fs::write(rig.path("fixed"), "")?;
    fs::remove_file(rig.path("ran"))?;
    rig.run(&farm.clone().arg("--skip-failed"))?.exited(1)?;
    ensure_words(rig, "out/failed_commands.txt", "bad crash")?;
    ensure_tasks(rig, "exit_code", "[0, 0, 7, 137]")?;
    rig.run(&farm)?.succeeded()?;
    ensure_words(rig, "ran", "bad crash")?;
    ensure!(!rig.path("out/failed_commands.txt").exists());
    ensure!(
        rig.path("out/statistics_1.svg").exists() && !rig.path("out/statistics_2.svg").exists()
    );
    Ok(())
}

fn changes(rig: &Rig) -> Result<()> {
    let script = "echo $1 >>ran";
    rig.run(&script_farm(rig, &[], script, "a 1 1 a1\nb 1 1 b1\n")?)?.succeeded()?;
    let edited = script_farm(rig, &[], script, "c 1 1 c1\nb 1 1 b2\na 2 9 a1\n")?;
    rig.run(&edited)?.succeeded()?.said(&["1 task will run again"])?;
    rig.run(&edited)?.succeeded()?;
    ensure_words(rig, "ran", "a1 b1 b2 c1")?;
    ensure_words(rig, "out/checkpoint_commands.txt", "a b c")
}

fn timeout(rig: &Rig) -> Result<()> {
    let flags = ["--timeout", "0.5", "--grace", "200ms"];
    let script =
        "(trap '' TERM; sleep 600) & (setsid env -i sh -c \"trap '' TERM; sleep 600\" &); wait";
    rig.run(&script_farm(rig, &flags, script, "a 1 1\n")?)?.exited(1)?.said(&["timed out"])?;
    ensure_tasks(rig, "status", r#"["timeout"]"#)?;
    rig.ensure_nothing_left()
}

fn fatal(rig: &Rig) -> Result<()> {
    let tasks = "long 1 9 sleep 600\nbad 1 5 false\nlater 1 1 true\n";
    rig.run(&script_farm(rig, &["--jobs-failure-fatal"], "\"$@\"", tasks)?)?.exited(1)?;
    ensure_tasks(rig, "status", r#"["unfinished", "failed", "unfinished"]"#)?;
    rig.ensure_nothing_left()
}

/// The task exits with 0 on `SIGTERM`, which must not count as done.
fn interrupted(rig: &Rig, signal: Signal, code: i32) -> Result<()> {
    let script = "trap 'exit 0' TERM; echo $1 >>ran
        test $1 = quick -o -e go || while :; do sleep 0.1; done";
    let farm = script_farm(rig, &[], script, "q 1 9 quick\na 1 3 a\nb 1 2 b\nc 1 1 c\n")?;
    let running = rig.spawn(&farm)?;
    rig.eventually(|| ensure_words(rig, "ran", "a b quick"))?;
    killpg(running.pid(), signal)?;
    running.wait()?.exited(code)?;
    ensure_tasks(rig, "status", r#"["done", "unfinished", "unfinished", "unfinished"]"#)?;
    rig.ensure_nothing_left()?;
    fs::write(rig.path("go"), "")?;
    rig.run(&farm)?.succeeded()?;
    ensure_words(rig, "ran", "a a b b c quick")
}

fn random_kills(rig: &Rig) -> Result<()> {
    const TASKS: usize = 300;
    const KILLS: usize = 10;
    let tasks: String = (0..TASKS).map(|task| format!("t{task} 1 1 t{task}\n")).collect();
    let farm = script_farm(rig, &[], "echo $1 >>ran", &tasks)?;
    let read = |name| rig.read(name).unwrap_or_default();
    let runs = || {
        let mut runs = BTreeMap::<String, usize>::new();
        for id in read("ran").lines() {
            *runs.entry(id.into()).or_default() += 1;
        }
        runs
    };
    let (mut random, mut settled) = (fastrand::Rng::with_seed(7), BTreeMap::new());
    for kill in 0..KILLS {
        let running = rig.spawn(&farm)?;
        // Every third kill comes during start-up.
        let goal = if kill % 3 == 0 { 0 } else { TASKS.min(runs().len() + random.usize(1..25)) };
        rig.eventually(|| (runs().len() >= goal).then_some(()).context("too few have run"))?;
        std::thread::sleep(std::time::Duration::from_micros(random.u64(0..10_000)));
        running.signal(Signal::SIGKILL)?;
        running.wait()?;
        let (runs, checkpoint) = (runs(), read("out/checkpoint_commands.txt"));
        for id in checkpoint.lines() {
            settled.entry(id.to_owned()).or_insert(*runs.get(id).context("done, but never run")?);
        }
    }
    rig.run(&farm)?.succeeded()?;
    let runs = runs();
    ensure!(runs.len() == TASKS && read("out/checkpoint_commands.txt").lines().count() == TASKS);
    ensure!(settled.iter().all(|(id, count)| runs[id] == *count), "a finished task ran again");
    ensure!(
        runs.values().sum::<usize>() <= TASKS + 2 * KILLS,
        "more ran twice than were in flight"
    );
    rig.ensure_nothing_left()
}

fn arrivals(rig: &Rig) -> Result<()> {
    let script = "touch $1; until test -e b; do sleep 0.05; done";
    let farm = script_farm(rig, &[], script, "a 1 1 a\n")?;
    let running = rig.spawn(&farm)?;
    rig.eventually(|| rig.read("a"))?;
    rig.run(&farm)?.exited(125)?.said(&["another farm is running"])?;
    rig.run(&cmd!["sh", "-c", "echo b 1 1 b >>tasks"])?.succeeded()?;
    running.wait()?.succeeded()?;
    ensure_words(rig, "out/checkpoint_commands.txt", "a b")
}

fn bad_input(rig: &Rig) -> Result<()> {
    let tasks = "a 1 1 ran\nb two 1\na 1 1\nc/d 1 1\ne 1\nf 1 1.5\n";
    let mut output = rig.run(&farm(rig, &[], "touch", tasks)?)?.exited(125)?;
    for cause in ["2: RANKS", "3: the id \"a\"", "4: the id \"c/d\"", "5: COST", "6: COST"] {
        output = output.said(&[&format!("tasks:{cause}")])?;
    }
    rig.run(&farm(rig, &[], "./absent", "a 1 1\n")?)?.exited(125)?.said(&["not found"])?;
    ensure!(!rig.path("out").exists());
    let too_wide = farm(rig, &["--cores", "1"], "touch", "a 1 1 ran\nb 2-4 1 ran\n")?;
    rig.run(&too_wide)?.exited(125)?.said(&["tasks:2: the task needs 2 cores"])?;
    ensure!(!rig.path("ran").exists());
    Ok(())
}

fn million(rig: &Rig) -> Result<()> {
    let line = |n| format!("task{n} 1 {n} --input data/gene{n}.fasta\n");
    let tasks: String = (0..1_000_000).map(line).collect();
    let running = rig.spawn(&script_farm(rig, &[], "echo $2 >>ran; exec sleep 600", &tasks)?)?;
    rig.eventually(|| ensure_words(rig, "ran", "data/gene999998.fasta data/gene999999.fasta"))?;
    let status = fs::read_to_string(format!("/proc/{}/status", running.pid()))?;
    let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    let kilobytes: u64 = peak.context("no peak")?.parse()?;
    ensure!(kilobytes * 1024 < 300_000_000, "it took {kilobytes} kB");
    running.signal(Signal::SIGKILL)?;
    running.wait()?;
    rig.ensure_nothing_left()
}

/// Every node is this machine. A task on `n2` signals its parent, which passes the signal on to the
/// node's worker.
fn lost_node(rig: &Rig) -> Result<()> {
    let rsh = "#!/bin/sh\ntest $1 != down || exit 255\necho Welcome\nexport SSH_NODE=$1\nshift\neval \"$*\"";
    rig.run(&cmd!["sh", "-c", "printf %s \"$0\" >rsh; chmod +x rsh", rsh])?.succeeded()?;
    fs::write(rig.path("nodes"), "down slots=1\nn1 slots=1\nn2 slots=1\n")?;
    let script = "test $SSH_NODE = n1 || { kill $PPID; exec sleep 600; }";
    let farm = script_farm(rig, &[], script, "a 1 1\nb 1 1\nc 1 1\n")?;
    let farm = farm.env("LOCKSTEP_NODEFILE", "nodes").env("LOCKSTEP_RSH", "./rsh");
    rig.run(&farm)?.succeeded()?.said(&["cannot use down"])?.said(&["lost node n2"])?;
    ensure_tasks(rig, "hosts", r#"[["n1"], ["n1"], ["n1"]]"#)?;

    fs::write(rig.path("nodes"), "n2 slots=1\n")?;
    fs::write(rig.path("tasks"), "d 1 1\n")?;
    rig.run(&farm)?.exited(75)?;
    rig.ensure_nothing_left()
}

fn output(rig: &Rig) -> Result<()> {
    let script = "test $1 = a || until grep -qs 'about .* left' screen; do sleep 0.05; done";
    let farm = script_farm(rig, &[], script, "a 1 1 a\nb 1 1 b\n")?.env("TERM", "xterm");
    let terminal = host::need_program("script")?;
    rig.run(&cmd![terminal.display(), "-qefc", farm, "screen"])?.succeeded()?;
    ensure!(rig.read("screen")?.contains("██████████░░░░░░░░░░ 1/2 done · 1 running · about"));

    let json = rig.run(&farm.clone().arg("--json"))?.succeeded()?.stdout;
    ensure!(serde_json::from_str::<Value>(&json)? == summary(rig)?);
    fs::write(rig.path("tasks"), "c 1 1 a\n")?;
    let unread = farm.after("mkfifo pipe; exec 3<>pipe >pipe 2>&1 3<&-");
    rig.run(&unread)?.succeeded()?;
    ensure_tasks(rig, "status", r#"["done"]"#)
}
