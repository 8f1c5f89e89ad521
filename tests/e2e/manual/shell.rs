//! Pastes a page's blocks into one shell, in order, as a reader would.
//!
//! The shell has its own network, `/run`, `/etc` and `/var/lib`, so default ports and directories
//! are private to the test. Commands that would act on the whole machine are limited to the test's
//! own processes.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lockstep_tests::cluster::HEAD;
use lockstep_tests::{Cmd, Mpi, Products, Rig, Slurm, TestCluster, cmd, host, need};
use nix::sys::stat::Mode;

use super::page::{ManualPage, PageNeeds, ShellBlock};

/// The names that the manual gives to the reader's MPI programs.
const PROGRAMS: [&str; 4] = ["app", "atmosphere", "heat", "ocean"];

/// Sets up the host for a page that needs no cluster, with the name and address that the manual
/// gives the head node.
const OWN_HOST: &str = "hostname head; ip link set lo up; ip address add 10.0.0.1 dev lo
    printf '127.0.0.1 localhost\\n10.0.0.1 head\\n' > hosts; mount --bind hosts /etc/hosts";

/// Gives the shell private system directories. The overlay on `/etc` hides the mount of
/// `/etc/hosts`, so that file is written again.
const OWN_DIRECTORIES: &str = r#"names=$(cat /etc/hosts); mount -t tmpfs -o mode=755 run /run
    for place in /etc /var/lib; do
        mkdir -p /run/upper$place /run/work$place
        mount -t overlay -o lowerdir=$place,upperdir=/run/upper$place,workdir=/run/work$place own $place
    done
    echo "$names" > /etc/hosts
    for place in /etc/lockstep /var/lib/lockstep; do
        if [ -d $place ]; then mount -t tmpfs -o mode=755 own $place; fi
    done"#;

/// The shell's start-up script. It sets `UCX_TLS` because, over TCP, MPICH before 4.2 hangs when
/// one rank reaches `MPI_Finalize` late.
const PROFILE: &str = r#"top=$PWD
    trap 'touch "$top/ended"; kill $(jobs -p) 2>/dev/null || true; wait' EXIT
    set -e -o pipefail
    unset XDG_CACHE_HOME XDG_CONFIG_HOME
    export HOME=$top/home PATH=$top/tools:$PATH USER=root UCX_TLS=posix,self no_proxy='*'
    cd"#;

pub fn run(rig: &Rig, page: &ManualPage) -> Result<()> {
    host::need_root()?;
    for program in ["bash", "curl", "ip", "unshare"] {
        host::need_program(program)?;
    }
    need(cores()? >= 2, "two cores")?;
    write_tools(rig)?;
    write_samples(rig)?;
    let bash = cmd!["bash"].after(&format!("{OWN_DIRECTORIES}; exec < keyboard"));
    let shell = cmd!["unshare", "--mount"].running(&bash);
    match page.blocks.iter().find_map(|block| block.needs) {
        None => {
            let host = cmd!["unshare", "--net", "--uts", "--mount"];
            paste(rig, page, &host.running(&shell.after(OWN_HOST)))?;
            rig.ensure_nothing_left()
        }
        Some(PageNeeds::Cluster) => {
            let cluster = TestCluster::start(rig, 2, &[])?;
            paste(rig, page, &cluster.on(HEAD, &shell))?;
            cluster.shut_down()
        }
        Some(PageNeeds::Slurm) => {
            let slurm = Slurm::start(rig, 2, &[])?;
            paste(rig, page, &slurm.inside(&shell))?;
            slurm.wait_until_idle()
        }
    }
}

fn paste(rig: &Rig, page: &ManualPage, shell: &Cmd) -> Result<()> {
    nix::unistd::mkfifo(&rig.path("keyboard"), Mode::S_IRWXU)?;
    // Opened for reading too, so that this does not wait for the shell.
    let mut keyboard = File::options().read(true).write(true).open(rig.path("keyboard"))?;
    let shell = rig.spawn(shell)?;
    writeln!(keyboard, "{PROFILE}\nDIR={}", quote(&products()?)?)?;
    let outcome = page.runnable().try_for_each(|block| {
        enter(rig, &mut keyboard, block).with_context(|| {
            let output = rig.read(&format!("{}.log", block.line)).unwrap_or_default();
            format!("{}:{}\n{}printed:\n{output}", page.path, block.line, block.commands)
        })
    });
    // Exit the shell after a failure too, so that daemons get a signal and remove their cgroups.
    writeln!(keyboard, "exit")?;
    let ended = shell.wait();
    outcome.and(ended?.succeeded().map(drop))
}

fn enter(rig: &Rig, keyboard: &mut File, block: &ShellBlock) -> Result<()> {
    let line = block.line;
    fs::write(rig.path(format!("{line}.sh")), &block.commands)?;
    let name = format!(r#""$top/{line}""#);
    writeln!(keyboard, ". {name}.sh </dev/null >{name}.log 2>&1; touch {name}.done")?;
    let is_done = || rig.path(format!("{line}.done")).exists();
    rig.until(|| Ok(is_done() || rig.path("ended").exists()))?;
    ensure!(is_done(), "a command failed");
    let output = || rig.read(&format!("{line}.log"));
    match (&block.prints, &block.shown) {
        (Some(text), _) => rig
            .until(|| Ok(output()?.contains(text)))
            .context(format!("it did not print {text}"))?,
        (None, Some(shown)) => ensure!(is_shown(&output()?, shown), "the page shows:\n{shown}"),
        (None, None) => {}
    }
    Ok(())
}

/// Whether `output` matches what the page shows. A last line of `...` matches any further output.
fn is_shown(output: &str, shown: &str) -> bool {
    shown.strip_suffix("...\n").map_or(output == shown, |start| output.starts_with(start))
}

fn write_tools(rig: &Rig) -> Result<()> {
    let (products, test) = (quote(&products()?)?, std::process::id());
    let mpi = |tool| anyhow::Ok(format!(r#"exec {} "$@""#, Mpi::Mpich.tool(tool)?));
    let confine = format!(r#"if [ "$1" = thaw ]; then set -- "$@" --under {test}; fi"#);
    fs::create_dir(rig.path("tools"))?;
    for (name, script) in [
        ("lockstep", format!(r#"{confine}; exec {products}/lockstep "$@""#)),
        ("node-agent", format!(r#"exec {products}/node-agent --under {test} "$@""#)),
        ("mpicc", mpi("mpicc")?),
        ("mpirun", mpi("mpirun")?),
        ("sudo", r#"exec env "$@""#.into()),
    ] {
        let path = rig.path("tools").join(name);
        fs::write(&path, format!("#!/bin/sh\n{script}\n"))?;
        fs::set_permissions(path, Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Writes the files that the manual assumes its reader has.
fn write_samples(rig: &Rig) -> Result<()> {
    let (home, program) = (rig.path("home"), Mpi::Mpich.compile(rig, "stencil.c", &[])?);
    fs::create_dir(&home)?;
    for name in PROGRAMS {
        fs::copy(&program, home.join(name))?;
    }
    fs::rename(rig.path(rig.copy_source("stencil.c")?), home.join("app.c"))?;
    let job = |id: u32| format!("{id} {} 0 100 {}{}\n", 20 * id, 1 << (id % 5), " -1".repeat(13));
    Ok(fs::write(home.join("jobs.swf"), (1..=20).map(job).collect::<String>())?)
}

/// The directory with Lockstep's three files.
fn products() -> Result<String> {
    let library = Products::built()?.shim();
    Ok(Path::new(&library).parent().context("no directory")?.display().to_string())
}

fn quote(word: &str) -> Result<String> {
    Ok(shlex::try_quote(word)?.into_owned())
}

/// The number of physical cores available. A cluster gives each rank a whole core, with all its
/// hardware threads.
fn cores() -> Result<usize> {
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::this())?;
    let siblings = (0..1024).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).map(|cpu| {
        fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
    });
    Ok(siblings.collect::<Result<BTreeSet<_>, _>>()?.len())
}
