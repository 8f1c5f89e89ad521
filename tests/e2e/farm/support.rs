//! Starting a farm, and checking its output directory.

use std::fs;

use anyhow::{Context, Result, ensure};
use lockstep_tests::{Cmd, Products, Rig, need};
use serde_json::Value;

/// Writes the commands file, and returns a farm of it. The output directory is `out`.
pub fn farm(rig: &Rig, flags: &[&str], program: &str, tasks: &str) -> Result<Cmd> {
    fs::write(rig.path("tasks"), tasks)?;
    Ok(Products::built()?.lockstep("farm").args(flags).args([program, "tasks", "out"]))
}

/// A farm on two cores whose program is a shell script, which gets each task's arguments.
pub fn script_farm(rig: &Rig, flags: &[&str], script: &str, tasks: &str) -> Result<Cmd> {
    fs::write(rig.path("task.sh"), script)?;
    farm(rig, &[&["--cores", "2"], flags].concat(), "sh task.sh", tasks)
}

pub fn summary(rig: &Rig) -> Result<Value> {
    Ok(serde_json::from_str(&rig.read("out/summary.json")?)?)
}

/// Checks a field of every task in the summary, given as JSON.
pub fn ensure_tasks(rig: &Rig, field: &str, expected: &str) -> Result<()> {
    let summary = summary(rig)?;
    let tasks = summary["tasks"].as_array().context("no tasks")?;
    let found: Value = tasks.iter().map(|task| task[field].clone()).collect();
    ensure!(found == serde_json::from_str::<Value>(expected)?, "{field} is {found}");
    Ok(())
}

/// Checks the words of a file, in any order.
pub fn ensure_words(rig: &Rig, file: &str, expected: &str) -> Result<()> {
    let text = rig.read(file)?;
    let mut words: Vec<&str> = text.split_whitespace().collect();
    words.sort_unstable();
    ensure!(words.join(" ") == expected, "{file} has {words:?}");
    Ok(())
}

pub fn need_two_cpus() -> Result<()> {
    need(std::thread::available_parallelism()?.get() >= 2, "two CPUs")
}
