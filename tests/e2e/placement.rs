//! `lockstep topology`, `place` and `simulate`.

use std::fs;

use anyhow::{Result, ensure};
use lockstep_tests::cluster::{HEAD, USERS};
use lockstep_tests::{Cmd, Mpi, Products, Rig, Suite, TestCluster};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

pub fn register(suite: &mut Suite) {
    suite.test("a_topology_is_counted_and_drawn", a_topology_is_counted_and_drawn);
    suite.test("a_cycle_is_named", a_cycle_is_named);
    suite.test("a_choice_is_explained", a_choice_is_explained);
    suite.test("a_replay_is_scored_logged_and_plotted", a_replay_is_scored_logged_and_plotted);
    suite.test("no_output_replaces_an_input", no_output_replaces_an_input);
    suite.test("the_controller_follows_the_topology", the_controller_follows_the_topology);
    suite.test("a_second_run_needs_no_comment", a_second_run_needs_no_comment);
}

/// Four leaves of eight nodes under two spines, saved on Windows.
const NETWORK: &str = "\u{feff}SwitchName=s0 Nodes=n[0-7]\r\nSwitchName=s1 Nodes=n[8-15]\r\n\
    SwitchName=s2 Nodes=n[16-23]\r\nSwitchName=<b>&3 Nodes=n[24-31]\r\n\
    SwitchName=top1 Switches=s[0-2],<b>&3\r\nSwitchName=top2 Switches=s[0-2],<b>&3\r\n";

fn lockstep(rig: &Rig, subcommand: &str, arguments: &str) -> Result<Cmd> {
    fs::write(rig.path("net.conf"), NETWORK)?;
    Ok(Products::built()?.lockstep(subcommand).args(arguments.split_whitespace()))
}

fn json_of(rig: &Rig, command: &Cmd) -> Result<Value> {
    Ok(serde_json::from_str(&rig.run(&command.clone().arg("--json"))?.succeeded()?.stdout)?)
}

fn a_topology_is_counted_and_drawn(rig: &Rig) -> Result<()> {
    let command = lockstep(rig, "topology", "net.conf --svg net.svg")?;
    let counts = json_of(rig, &command)?;
    ensure!(counts["nodes"] == 32 && counts["leaf_switches"] == 4 && counts["levels"] == 2);
    let text = rig.run(&command)?.succeeded()?.stdout;
    ensure!(text.contains("  top[1-2]  32 nodes\n  ├─ s0      8 nodes  n[0-7]\n"), "{text}");
    let svg = rig.read("net.svg")?;
    ensure!(svg.matches("h8v8").count() == 32, "a square for each node");
    ensure!(svg.contains("&lt;b&gt;&amp;3") && !svg.contains("<b>"));
    Ok(())
}

fn a_cycle_is_named(rig: &Rig) -> Result<()> {
    fs::write(rig.path("loop.conf"), "SwitchName=a Switches=b\nSwitchName=b Switches=a\n")?;
    let output = rig.run(&lockstep(rig, "topology", "loop.conf")?)?;
    output.failed()?.said(&["loop.conf:1: the switches form a cycle: a -> b -> a"]).map(drop)
}

fn a_choice_is_explained(rig: &Rig) -> Result<()> {
    let cluster = "--topology net.conf --comm n[0-4,16-18] --busy n[8-9,24-27]";
    let place = |job: &str| lockstep(rig, "place", &format!("{cluster} {job}"));
    let choice = json_of(rig, &place("-N 8 --comment 1:2 --algorithm adaptive")?)?;
    ensure!(choice["hostlist"] == "n[10-15,28-29]" && choice["cost"] == 16.0, "{choice}");
    let text = rig.run(&place("-N 8 --algorithm adaptive")?)?.succeeded()?.stdout;
    ensure!(text.contains("greedy costs 41.00 and balanced 33.38") && text.contains("s1 to s2"));
    rig.run(&place("-N 19")?)?.exited(1)?.said(&["at most 18 nodes are free"])?;
    rig.run(&place("-N 33")?)?.exited(125)?.said(&["no job of over 32 nodes"])?;
    rig.run(&place("-N 2 --busy x1")?)?.exited(125)?.said(&["--busy: the topology has no x1"])?;
    rig.run(&place("-N 2 --comment 12")?)?.exited(2)?.said(&["is not 0 (compute) or 1"]).map(drop)
}

fn a_replay_is_scored_logged_and_plotted(rig: &Rig) -> Result<()> {
    let log = "Job_name Submit Runtime Nodes Comment Perc\n\
               huge 0 9 99 1 50\nall 0 100 64 1 50\nleaf 40 10 16 1 50\nmore 0 9 2 1 50\n";
    fs::write(rig.path("log.jobs"), log)?;
    let replay = "--topology net.conf --workload log.jobs --divisor 2 --jobs 2 --pattern rd";
    let simulate = |more: &str| lockstep(rig, "simulate", &format!("{replay} {more}"));

    let one = json_of(rig, &simulate("--algorithm greedy --hop-log hops --switch-log switches")?)?;
    let figures = ["mean_cost", "wait_s", "skipped_too_large"].map(|field| &one[field]);
    ensure!(json!(figures) == json!([26.0, 60.0, 1]), "{one}");
    ensure!(
        rig.read("hops")?.lines().nth(1).is_some_and(|it| it.starts_with("leaf 2 1:2 28.000000 "))
    );
    ensure!(rig.read("switches")?.starts_with("all 1 1:2 4\n0 1 2 3\n8 8 8 8\n"));

    let all = rig.run(&simulate("--plot plot.svg")?)?.succeeded()?;
    for algorithm in ["default", "greedy", "balanced", "adaptive", "search"] {
        ensure!(all.stdout.contains(algorithm) && rig.read("plot.svg")?.contains(algorithm));
    }
    ensure!(all.stderr.is_empty(), "the progress bar is for terminals only");
    Ok(())
}

fn no_output_replaces_an_input(rig: &Rig) -> Result<()> {
    let output = rig.run(&lockstep(rig, "topology", "net.conf --svg ./net.conf")?)?;
    output.failed()?.said(&["it is one of the inputs"])?;
    ensure!(rig.read("net.conf")? == NETWORK);
    Ok(())
}

const SERVE: &[&str] =
    &["--topology", "site.conf", "--hop-log", "hops", "--switch-log", "switches"];

fn the_controller_follows_the_topology(rig: &Rig) -> Result<()> {
    let site = "SwitchName=a Nodes=n2\nSwitchName=b Nodes=n[1,3]\nSwitchName=top Switches=a,b\n\
                SwitchName=apart Nodes=n4\n";
    fs::write(rig.path("site.conf"), site)?;
    let cluster = TestCluster::start(rig, 4, SERVE)?;
    let submit = |nodes: &str| {
        let command = ["sh", "-c", "cut -d' ' -f1 $LOCKSTEP_NODEFILE | xargs"];
        cluster.submit(0, "job", &["-N", nodes, "--comment", "1:2"], &command)
    };
    let too_wide = submit("4")?;
    ensure!(cluster.finish(&submit("2")?)? == "n1 n3\n", "one leaf holds two nodes");
    ensure!(cluster.finish(&submit("3")?)? == "n1 n3 n2\n", "the ranks are in the costed order");
    let waiting = cluster.wait_for(&too_wide, "pending")?;
    ensure!(waiting.to_string().contains("on one network"), "{waiting}");
    cluster.run(&["cancel", &too_wide])?.succeeded()?;

    ensure!(rig.read("hops")?.starts_with("job 2 1:2 4.000000 4.000000 "));
    ensure!(rig.read("switches")?.ends_with("job 3 1:2 2\n1 0\n2 1\n2 1\n2 1\n"));
    cluster.run(&["submit", "--comment", "12", "--", "true"])?.failed()?.said(&["is not 0"])?;
    cluster.shut_down()
}

fn a_second_run_needs_no_comment(rig: &Rig) -> Result<()> {
    fs::write(rig.path("site.conf"), "SwitchName=a Nodes=n[1-2]\n")?;
    let program = Mpi::OpenMpi.compile(rig, "relay.c", &[])?;
    let mut cluster = TestCluster::start(rig, 2, SERVE)?;
    let run = |cluster: &TestCluster, user, flags: &[&str], program: &[&str]| {
        cluster.finish(&cluster.submit(user, "relay", flags, program)?)
    };
    run(&cluster, USERS[0], &["-n", "2"], &[&program])?;
    cluster.end_daemon(HEAD, Signal::SIGTERM)?.succeeded()?;
    cluster.start_daemon(HEAD)?;
    cluster.wait_until_all_up()?;
    // Without `-n`, the program runs once and exits immediately.
    let again = [program.as_str(), "nothing"];
    run(&cluster, USERS[0], &["-N", "2"], &again)?;
    run(&cluster, USERS[0], &["-N", "2", "--comment", "0:3"], &again)?;
    run(&cluster, USERS[1], &["-N", "2"], &again)?;

    let hops = rig.read("hops")?;
    let comments: Vec<_> = hops.lines().filter_map(|line| line.split(' ').nth(2)).collect();
    ensure!(comments == ["0:1", "1:4", "0:3", "0:1"], "{hops}");
    cluster.shut_down()
}
