//! `cargo xtask demo`: runs a badly balanced MPI program alone, and then two copies that share
//! cores.

use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};

use crate::build::build;
use crate::shell::{RunCommand, display, step};
use crate::{apt, host, root};

/// Open MPI 4 and 5 refuse root, and more ranks than cores, unless told otherwise.
pub const OPEN_MPI_SETTINGS: [(&str, &str); 4] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
];

/// Installs an MPI if there is none, builds Lockstep, and shows it at work.
pub fn run() -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let launcher = compile_program(scratch.path()).or_else(|_| {
        apt::install(&["gcc", "libopenmpi-dev", "openmpi-bin"])
            .context("the demo needs an MPI, with mpicc and mpirun on PATH")?;
        compile_program(scratch.path())
    })?;
    step("Building Lockstep");
    let program = build(&["--release"])?.products()?.join("lockstep");
    let as_root = root::is_available("to use eBPF and the cgroup freezer");

    let show = |title: &str, arguments: &[&str]| {
        eprintln!();
        step(title);
        eprintln!("$ {}", display(Command::new("lockstep").args(arguments)));
        let mut lockstep = Command::new(&program);
        lockstep.args(arguments).current_dir(&scratch).envs(OPEN_MPI_SETTINGS);
        if as_root { root::elevate(lockstep) } else { lockstep }.run()
    };
    let ranks =
        thread::available_parallelism().map_or(2, |cpus| cpus.get().clamp(2, 4)).to_string();
    show(
        "One job, in which rank 0 has three times the work of any other",
        &["run", "--", &launcher, "-n", &ranks, "./heat"],
    )?;
    // Open MPI launchers that start together race to make the same temporary directory.
    let job = |directory: &str| {
        fs::create_dir(scratch.path().join(directory))
            .map(|()| format!("TMPDIR=$PWD/{directory} {launcher} -n {ranks} ./heat"))
    };
    show(
        "Two of them, taking turns on the same cores",
        &["corun", "--policy", "gang", &job("a")?, &job("b")?],
    )
}

/// Builds `heat` with the first MPI that can, and returns the name of that MPI's launcher.
pub fn compile_program(directory: &Path) -> Result<String> {
    fs::write(directory.join("heat.c"), include_str!("heat.c"))?;
    let mut outcome = Err(anyhow!("found no mpicc and mpirun"));
    // Try the suffixed names first: Debian's plain `mpicc` and `mpirun` are links, and may lead to
    // different MPIs.
    for suffix in [".openmpi", ".mpich", ""] {
        let launcher = format!("mpirun{suffix}");
        if outcome.is_err() && host::which(&launcher).is_some() {
            let mut mpicc = Command::new(format!("mpicc{suffix}"));
            mpicc.args(["-O2", "-o", "heat", "heat.c"]).current_dir(directory);
            outcome = mpicc.read().map(|_| launcher);
        }
    }
    outcome
}
