//! Input files in every common encoding, and input at the limits of `docs/limits.md`. Every command
//! here runs under limits on memory and CPU time, so a runaway parser is killed.

use std::fs;

use anyhow::{Context, Result, ensure};
use lockstep_tests::{Cmd, Products, Rig, Suite, cmd};

pub fn register(suite: &mut Suite) {
    suite.test("a_file_reads_the_same_however_it_was_saved", reads_the_same);
    suite.test(
        "a_file_that_is_not_text_is_refused_by_name",
        a_file_that_is_not_text_is_refused_by_name,
    );
    suite.test("expansion_is_bounded", expansion_is_bounded);
    suite.test("nesting_is_bounded", nesting_is_bounded);
    suite.test("numbers_are_bounded", numbers_are_bounded);
    suite.test("long_cells_are_shown", long_cells_are_shown);
    suite.test("a_log_out_of_order_is_pointed_out", a_log_out_of_order_is_pointed_out);
}

/// Limits of 1 GiB of address space and 20 s of CPU time.
const CAPS: &str = "ulimit -v 1048576; ulimit -t 20; ulimit -c 0";

const REPORT: &str = include_str!("../samples/report-1.json");
const TOPOLOGY: &str = "# réseau\nSwitchName=a Nodes=n[1-4]\n";
const YAML: &str =
    "# réseau\n- topology: t\n  tree:\n    switches:\n    - {switch: a, nodes: n1}\n";
const TASKS: &str = "# tâches\na 1 10 x\nb 1-2 30 y\n";
const LOG: &str =
    "# tâches\nJob_name Submit Runtime Nodes Comment Perc\na 0 9 4 1 50\nb 1 9 2 0 0\n";
const SIMULATE: &str = "simulate --algorithm default --topology net --workload in";

/// A sample of each format, a command that reads it from `in`, and part of what that prints.
const FORMATS: [(&str, &str, &str); 7] = [
    (TOPOLOGY, "topology --json in", r#""nodes": "n[1-4]""#),
    (YAML, "topology --json in", r#""nodes": "n1""#),
    ("# hôtes\na slots=2\nb slots=1\n", "map --format hydra -f in", "a:2\nb:1\n"),
    (TASKS, "farm --check --cores 2 true in out", "2 tasks, and no bad line"),
    (LOG, "simulate --json --algorithm default --topology net --workload in", r#""wait_s": 8.0"#),
    ("# réglé\n{\"default\": \"x\",\n \"x\": {}}\n", "config --json in", r#""value":"x""#),
    (REPORT, "report --json in", r#""name":"ring""#),
];

fn lockstep(rig: &Rig, line: &str) -> Result<Cmd> {
    fs::write(rig.path("net"), TOPOLOGY)?;
    fs::write(rig.path("tasks"), TASKS)?;
    let (subcommand, arguments) = line.split_once(' ').context("there are no arguments")?;
    Ok(Products::built()?.lockstep(subcommand).args(arguments.split(' ')).after(CAPS))
}

fn printed(rig: &Rig, command: &Cmd) -> Result<String> {
    Ok(rig.run(command)?.succeeded()?.stdout)
}

/// Checks that, with `text` in the file `in`, the command exits with an error that mentions
/// `cause`.
fn refused(rig: &Rig, text: impl AsRef<[u8]>, line: &str, cause: &str) -> Result<()> {
    fs::write(rig.path("in"), text)?;
    rig.run(&lockstep(rig, line)?)?.exited(125)?.said(&[cause]).map(drop)
}

fn reads_the_same(rig: &Rig) -> Result<()> {
    for (text, line, figure) in FORMATS {
        fs::write(rig.path("in"), text)?;
        let clean = printed(rig, &lockstep(rig, line)?)?;
        ensure!(clean.contains(figure), "{clean}");
        for name in ["-", "/dev/stdin"] {
            let command = lockstep(rig, &line.replacen(" in", &format!(" {name}"), 1))?;
            let piped = cmd!["sh", "-c", "cat in | \"$@\"", "sh"].running(&command);
            ensure!(printed(rig, &piped)?.contains(figure));
        }
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let ways: [Vec<u8>; 5] = [
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.clone().into(),
            text.replace('\n', "\r").into(),
            text.trim_end().into(),
            // Latin-1.
            text.chars().map(|c| c as u8).collect(),
        ];
        for (way, bytes) in ways.iter().enumerate() {
            fs::write(rig.path("in"), bytes)?;
            ensure!(printed(rig, &lockstep(rig, line)?)? == clean, "way {way} differs");
        }
    }
    Ok(())
}

fn a_file_that_is_not_text_is_refused_by_name(rig: &Rig) -> Result<()> {
    fs::File::create(rig.path("huge"))?.set_len(2 << 30)?;
    fs::write(rig.path("packed"), b"\x1f\x8b\x08\0\0\0\0\0\0\x03")?;
    let nodes = "farm --rsh false --nodefile in true tasks out";
    for line in FORMATS[1..].iter().map(|(_, line, _)| *line).chain([nodes]) {
        for (name, cause) in [
            ("/dev/zero", "not a text file"),
            ("packed", "unpack it"),
            ("huge", "larger than the limit of"),
            ("absent", "no such file"),
        ] {
            let command = lockstep(rig, &line.replacen(" in", &format!(" {name}"), 1))?;
            rig.run(&command)?.exited(125)?.said(&[name])?.said(&[cause])?;
        }
    }
    refused(rig, "", "map -f /usr", "/usr: is a directory")?;
    let endless = cmd!["sh", "-c", "yes | \"$@\"", "sh"].running(&lockstep(rig, "map -f -")?);
    rig.run(&endless)?.exited(125)?.said(&["larger than the limit of 64 MiB"]).map(drop)
}

fn expansion_is_bounded(rig: &Rig) -> Result<()> {
    let brackets = format!("n{}", "[1]".repeat(10_000_000));
    for (list, cause) in [
        ("n[1-999999999]", "in:1: the range \"1-999999999\" has more than 65536 numbers"),
        ("n[1-9999][1-9999][1-9999]", "in:1: the list has more than 1048576 names"),
        ("n[1-[2-3]]", "do not pair up"),
        (brackets.as_str(), "use up to 255"),
    ] {
        refused(rig, format!("SwitchName=a Nodes={list}"), "topology in", cause)?;
    }
    refused(rig, "n[1-999999999]", "map -f in", "in:1: the range")?;
    let long = |leaf| format!("SwitchName=s{leaf} Nodes=n[10000-65536]{}\n", "[1]".repeat(240));
    let text: String = (0..60).map(long).collect();
    refused(rig, text, "topology in", "in:10: the file's names expand to more than 128 MiB")?;

    fs::write(rig.path("filler"), "#".repeat(16 << 20))?;
    let bomb = "Include filler\n".repeat(4000);
    refused(rig, bomb, "topology in", "in:4: includes form a loop, or go past 64 MiB")?;
    let aliases: String = (1..60).map(|n| format!("- &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    refused(rig, format!("- &a0 [x]\n{aliases}"), "topology in", "aliases expand to more than")
}

fn nesting_is_bounded(rig: &Rig) -> Result<()> {
    refused(rig, "Include in\nInclude in", "topology in", "in:1: includes form a loop")?;
    refused(rig, "- ".repeat(100_000), "topology in", "in:1: nested more than 32 deep")?;
    let deep = format!("{{\"schema\": 1, \"x\": {}{}}}", "[".repeat(100_000), "]".repeat(100_000));
    refused(rig, &deep, "config in", "in:1: recursion limit exceeded")?;
    refused(rig, &deep, "report in", "recursion limit exceeded at line 1")
}

fn numbers_are_bounded(rig: &Rig) -> Result<()> {
    refused(rig, "a slots=4000000000", "map -f in", "in:1: slots: expected a count from 0 to")?;
    refused(rig, "n[1-999] slots=16000000", "map -f in", "at most 16777216 ranks")?;
    refused(rig, "a", "map -f in --oversubscribe -n 4000000000", "at most 16777216 ranks")?;
    refused(rig, "", "map -w a --tasks-per-node 1(x16000000)", "more than 1048576 counts")?;
    refused(rig, "a cores=4000000", "map -f in", "in:1: a host has from 1 to 16384 cores")?;
    let kinds: String = (0..999).map(|n| format!("h{n} sockets=1 cores={}\n", 16384 - n)).collect();
    refused(rig, kinds, "map -f in", "in:65: the file's kinds of host have more than")?;
    let wide = "map -f in -n 65536 --map-by socket --bind-to core";
    refused(rig, "n[1-65536] sockets=16384 cores=1", wide, "takes at most 16777216")?;
    refused(rig, "", "place --topology net -N 4000000000", "no job of over 4 nodes")?;
    refused(rig, "a 0 1e99 1 1 50", SIMULATE, "in:1: Runtime is \"1e99\"")?;

    let farm = "farm --rsh false --nodefile in true tasks out";
    refused(rig, "a slots=4000000000", farm, "in:1: expected slots=N, from 1 to 65536")?;
    // The last line is bad too, so that no worker starts even if the limit fails.
    let nodes: String = (0..70_000).map(|n| format!("n{n}\n")).collect();
    refused(rig, nodes + "-", farm, "in:65537: the file names more than 65536 nodes")?;

    let mut report: serde_json::Value = serde_json::from_str(REPORT)?;
    report["jobs"][0]["world_size"] = 16_000_000.into();
    let by_traffic = "map -H a,b --oversubscribe --traffic in";
    refused(rig, report.to_string(), by_traffic, "it names 16000000 ranks")?;
    report["jobs"][0]["ranks"][0]["rank"] = u32::MAX.into();
    report["jobs"][0]["world_size"] = u32::MAX.into();
    fs::write(rig.path("in"), report.to_string())?;
    printed(rig, &lockstep(rig, "report in --report page.html")?)?;
    ensure!(rig.read("page.html")?.len() < 1_000_000);
    Ok(())
}

fn long_cells_are_shown(rig: &Rig) -> Result<()> {
    fs::write(rig.path("in"), "SwitchName=a Nodes=r[1-20000]n1")?;
    let text = printed(rig, &lockstep(rig, "place --topology in -N 20000")?)?;
    ensure!(text.matches("r19999n1,r20000n1").count() == 2);
    let name = "x".repeat(70_000);
    let options = format!(r#"{{"options": {{"{name}": {{"pre_bootstrap_2": ["marked"]}}}}}}"#);
    fs::write(rig.path("in"), format!(r#"{{"default": "a", "a": {{"bootstrap": {options}}}}}"#))?;
    fs::write(
        rig.path("agent"),
        format!(r#"{{"config": {{"default": "{name}", "{name}": {{}}}}}}"#),
    )?;
    ensure!(printed(rig, &lockstep(rig, "config in agent")?)?.contains("marked"));
    Ok(())
}

fn a_log_out_of_order_is_pointed_out(rig: &Rig) -> Result<()> {
    for (log, is_said) in
        [("a 0 9 1 1 50\nb 0 9 1 1 50", false), ("a 5 9 1 1 50\nb 0 9 1 1 50", true)]
    {
        fs::write(rig.path("in"), log)?;
        let text = printed(rig, &lockstep(rig, SIMULATE)?)?;
        ensure!(text.contains("lists 1 job after a later one") == is_said, "{text}");
    }
    Ok(())
}
