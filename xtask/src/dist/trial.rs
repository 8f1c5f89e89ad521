//! Tests each way of installing Lockstep, outside the checkout and on a real job.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::demo::{OPEN_MPI_SETTINGS, compile_program};
use crate::shell::{RunCommand, cargo, step};
use crate::{host, root};

pub fn run(tarball: &Path, deb: Option<&Path>, debug: bool) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let place =
        |name| fs::create_dir(scratch.path().join(name)).map(|()| scratch.path().join(name));
    let launcher = compile_program(scratch.path())?;
    let routes: &[&str] = match root::is_available("to try eBPF") {
        true => &["pmpi", "ebpf"],
        false => &["pmpi"],
    };
    let try_out = |what: &str, prefix: &Path| {
        routes.iter().try_for_each(|route| {
            step(format!("Running a job from {what}, by {route}"));
            observe(&prefix.join("bin/lockstep"), route, &launcher, scratch.path())
        })
    };

    let prefix = place("tarball")?;
    Command::new("tar")
        .arg("-xf")
        .arg(tarball)
        .arg("--strip-components=1")
        .current_dir(&prefix)
        .run()?;
    try_out("the tarball", &prefix)?;
    let examples = prefix.join("share/lockstep/examples");
    Command::new(prefix.join("bin/lockstep")).arg("config").arg(examples).read()?;
    if let Some(deb) = deb {
        let root = place("deb")?;
        Command::new("dpkg-deb").arg("--extract").arg(deb).arg(&root).run()?;
        try_out("the Debian package", &root.join("usr"))?;
    }

    step("Installing the last commit with cargo");
    let (prefix, url) = (place("cargo")?, format!("file://{}", host::repository().display()));
    let mut install = cargo();
    install.args(["install", "--quiet", "--git", &url, "lockstep", "--root"]).arg(&prefix);
    install.args(debug.then_some("--debug")).current_dir(&scratch).run()?;
    try_out("cargo install", &prefix)
}

fn observe(lockstep: &Path, route: &str, launcher: &str, directory: &Path) -> Result<()> {
    let mut run = Command::new(lockstep);
    run.args(["run", "--json", "--probe", route, "--", launcher, "-n", "2", "./heat"]);
    run.current_dir(directory).envs(OPEN_MPI_SETTINGS).env("XDG_CACHE_HOME", directory);
    let output = if route == "ebpf" { root::elevate(run) } else { run }.read()?;
    let report: Value = serde_json::from_str(output.lines().last().unwrap_or_default())?;
    let job = &report["jobs"][0];
    let has_calls =
        |rank: usize| job["ranks"][rank]["calls"]["MPI_Allreduce"]["count"].as_u64() > Some(0);
    ensure!(job["probe"] == route && has_calls(0) && has_calls(1), "the ranks went unseen: {job}");
    Ok(())
}
