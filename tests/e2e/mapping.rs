//! `lockstep map` against the launchers whose mappings it must match or drive.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result, ensure};
use lockstep_tests::cluster::{ClusterLayout, HEAD, USERS};
use lockstep_tests::host::need_program;
use lockstep_tests::{Cmd, Mpi, Products, Rig, Slurm, Suite, TestCluster, cmd, need};
use serde::Deserialize;

/// Prints a rank's number and its CPUs. It needs no MPI library, so it starts at once.
const SHOW_BINDING: &str = "echo ${PMI_RANK:-$OMPI_COMM_WORLD_RANK} $(hwloc-bind --get --taskset)";

pub fn register(suite: &mut Suite) {
    suite.test("old_flags_and_map_by_agree", old_flags_and_map_by_agree);
    suite.test("hosts_come_from_the_surrounding_job", hosts_come_from_the_surrounding_job);
    suite.test("agrees_with_mpirun_on_random_host_files", agrees_with_mpirun);
    suite.test("srun_obeys_its_file", srun_obeys_its_file);
    for mpi in [Mpi::OpenMpi, Mpi::Mpich, Mpi::OpenMpi5, Mpi::Mpich5] {
        suite.test(format!("submit_maps_and_binds::{mpi}"), move |rig| {
            submit_maps_and_binds(rig, mpi)
        });
    }
    suite.test("a_second_run_sends_less_between_hosts", a_second_run_sends_less);
    for (prefix, mpi, format) in [
        ("portable_", Mpi::OpenMpi, "openmpi4"),
        ("portable_", Mpi::Mpich, "hydra"),
        ("", Mpi::OpenMpi5, "openmpi5"),
        ("", Mpi::Mpich5, "hydra5"),
    ] {
        suite.test(format!("{prefix}ranks_are_bound_as_printed::{mpi}"), move |rig| {
            ranks_are_bound_as_printed(rig, mpi, format)
        });
    }
}

#[derive(Debug, PartialEq, Deserialize)]
struct PrintedRank {
    rank: usize,
    host: String,
    cores: Option<Vec<u32>>,
}

fn map(options: &str) -> Result<Cmd> {
    Ok(Products::built()?.lockstep("map").args(options.split_whitespace()))
}

fn ranks(rig: &Rig, map: Cmd) -> Result<Vec<PrintedRank>> {
    #[derive(Deserialize)]
    struct PrintedMapping {
        ranks: Vec<PrintedRank>,
    }
    let output = rig.run(&map.arg("--json"))?.succeeded()?;
    let PrintedMapping { ranks } = serde_json::from_str(&output.stdout)?;
    ensure!(ranks.iter().map(|rank| rank.rank).eq(0..ranks.len()));
    Ok(ranks)
}

fn hosts(rig: &Rig, map: Cmd) -> Result<Vec<String>> {
    Ok(ranks(rig, map)?.into_iter().map(|rank| rank.host).collect())
}

fn old_flags_and_map_by_agree(rig: &Rig) -> Result<()> {
    fs::write(rig.path("hosts"), "\u{feff}t[1-2] slots=8 boards=2 sockets=2 cores=2\r\n")?;
    let mut seen = Vec::new();
    for (old, new) in [
        ("-np 9", "-n 9 --map-by slot --bind-to none"),
        ("-np 3 -bynode -nooversubscribe", "-n 3 --map-by node"),
        ("-np 5 -bysocket -bind-to-core", "-n 5 --map-by socket --bind-to core"),
        ("-np 5 -byboard -bind-to-board", "-n 5 --map-by board --bind-to board"),
        ("-pernode", "--map-by ppr:1:node"),
        ("-npernode 2", "--map-by ppr:2:node"),
        ("-npernode 2 -bynode", "-n 4 --map-by node"),
        ("-npersocket 2", "--map-by ppr:2:socket --bind-to socket"),
        ("-nperboard 3 -bind-to-socket", "--map-by ppr:3:board --bind-to socket"),
        ("-np 7 -loadbalance", "-n 7 --map-by balance"),
        ("-np 2 -cpus-per-rank 2", "-n 2 --map-by slot:PE=2"),
        ("-np 17 -oversubscribe", "-n 17 --map-by slot:OVERSUBSCRIBE"),
        ("-np 1 -host t2 a -x : -np 2 -host t1 b", "-n 1 -H t2 a : -n=2 -H t1 b"),
    ] {
        let by_old = ranks(rig, map(&format!("-hostfile hosts {old}"))?)?;
        ensure!(by_old == ranks(rig, map(&format!("--hostfile hosts {new}"))?)?, "{old}");
        ensure!(!seen.contains(&by_old), "{old} changes nothing");
        seen.push(by_old);
    }
    rig.run(&map("-f hosts -bynode --map-by socket")?)?.failed()?.said(&["two mappings"])?;
    Ok(())
}

fn hosts_come_from_the_surrounding_job(rig: &Rig) -> Result<()> {
    fs::write(rig.path("nodes"), "b\na\nb\n")?;
    let outside = ["LOCKSTEP_NODEFILE", "SLURM_JOB_NODELIST", "PBS_NODEFILE"];
    let inside = |variables: &[&str]| {
        let cleared = cmd!["env"].args(outside.map(|name| format!("{name}=")));
        hosts(rig, cleared.args(variables).running(&map("")?))
    };
    ensure!(inside(&["PBS_NODEFILE=nodes"])? == ["b", "b", "a"]);
    let slurm = ["SLURM_JOB_NODELIST=cn[09-11]", "SLURM_TASKS_PER_NODE=1(x2),2"];
    ensure!(inside(&slurm)? == ["cn09", "cn10", "cn11", "cn11"]);
    Ok(())
}

/// Tries only cases for which `docs/mapping.md` lists no difference from Open MPI.
fn agrees_with_mpirun(rig: &Rig) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(6);
    for _ in 0..6 {
        let slots: Vec<u32> = (0..rng.u32(2..7)).map(|_| rng.u32(2..9)).collect();
        // Even a dry run of `mpirun` resolves names and puts its own address first, so use
        // addresses that no host has.
        let lines =
            slots.iter().zip(1..).map(|(slots, at)| format!("233.252.0.{at} slots={slots}\n"));
        fs::write(rig.path("hosts"), lines.collect::<String>())?;
        let (all, nodes) = (slots.iter().sum::<u32>(), slots.len() as u32);
        let first = rng.u32(1..all);
        for options in [
            "--map-by slot".into(),
            format!("--map-by slot -n {}", rng.u32(1..=all)),
            format!("--map-by socket -n {}", rng.u32(1..=all)),
            format!("--map-by node -n {}", rng.u32(1..=2 * nodes)),
            format!("--map-by node --oversubscribe -n {}", rng.u32(all + 1..2 * all)),
            format!("--map-by ppr:2:node -n {}", rng.u32(1..=2 * nodes)),
            format!("--map-by slot -n {first} true : -n {}", rng.u32(1..=all - first)),
        ] {
            let options = format!("--hostfile hosts --bind-to none {options} true");
            let (ours, theirs) = (hosts(rig, map(&options)?)?, displayed_map(rig, &options)?);
            ensure!(ours == theirs, "{options} on {slots:?}: {ours:?} and {theirs:?}");
        }
    }
    Ok(())
}

/// Each rank's host according to a dry run of `mpirun`.
fn displayed_map(rig: &Rig, options: &str) -> Result<Vec<String>> {
    let dry_run = ["--do-not-launch", "--do-not-resolve", "--display-map"];
    let mpirun = mpirun(rig, Mpi::OpenMpi)?.args(dry_run).args(options.split(' '));
    let (mut hosts, mut host) = (BTreeMap::new(), "");
    let output = rig.run(&mpirun)?;
    for line in output.stdout.lines() {
        let after = |label| line.split_once(label)?.1.split_whitespace().next();
        host = after("Data for node:").unwrap_or(host);
        if let Some(rank) = after("Process rank:") {
            hosts.insert(rank.parse::<u32>()?, host.to_owned());
        }
    }
    Ok(hosts.into_values().collect())
}

fn mpirun(rig: &Rig, mpi: Mpi) -> Result<Cmd> {
    Ok((mpi.tool("mpirun")?)
        .env("OMPI_ALLOW_RUN_AS_ROOT", 1)
        .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", 1)
        .env("HWLOC_COMPONENTS", "-gl")
        .env("TMPDIR", rig.path("").display()))
}

/// Saves a rank file, and returns the command that `lockstep map` gives for it.
fn rank_file(rig: &Rig, options: &str, format: &str) -> Result<Vec<String>> {
    let file = rig.run(&map(options)?.args(["--format", format]))?.succeeded()?;
    fs::write(rig.path("FILE"), &file.stdout)?;
    let usage = file.stderr.lines().find_map(|line| line.split_once("use it as: "));
    let words = usage.context("no usage is given")?.1.split(' ');
    Ok(words.take_while(|&word| word != "PROGRAM").map(str::to_owned).collect())
}

/// The expected CPUs of each logical core come from hwloc, so they are independent of Lockstep.
fn ranks_are_bound_as_printed(rig: &Rig, mpi: Mpi, format: &str) -> Result<()> {
    let everything = all_cpus(rig)?;
    // The distribution's Open MPI is version 5 from Debian 13 on.
    let is_five = printed(rig, mpirun(rig, mpi)?.arg("--version"))?.contains("(Open MPI) 5.");
    let format = if mpi == Mpi::OpenMpi && is_five { "openmpi5" } else { format };
    for options in [
        "-n 5 --map-by socket --bind-to core",
        "-n 3 --map-by numa --bind-to numa",
        "--map-by ppr:2:socket",
        "-n 3 --bind-to none",
    ] {
        let options = format!("--host localhost:2 --oversubscribe {options}");
        let mut expected = Vec::new();
        for PrintedRank { rank, cores, .. } in ranks(rig, map(&options)?)? {
            let cores = cores.map(|cores| cores.into_iter().map(|core| format!("core:{core}")));
            let cpus = cores.map(|cores| printed(rig, cmd!["hwloc-calc", "--taskset"].args(cores)));
            expected.push(format!("{rank} {}", cpus.unwrap_or(Ok(everything.clone()))?));
        }

        let launch = mpirun(rig, mpi)?.args(&rank_file(rig, &options, format)?[1..]);
        let shown = printed(rig, launch.args(["sh", "-c", SHOW_BINDING]))?;
        let found = sorted_lines(&shown);
        expected.sort_unstable();
        ensure!(found == expected, "{options}: {found:?}, and not {expected:?}");
    }
    Ok(())
}

fn printed(rig: &Rig, command: Cmd) -> Result<String> {
    Ok(rig.run(&command)?.succeeded()?.stdout.trim().to_owned())
}

/// The mask of this machine's CPUs. The test is skipped unless it may use them all.
fn all_cpus(rig: &Rig) -> Result<String> {
    need_program("hwloc-calc")?;
    let all = printed(rig, cmd!["hwloc-calc", "--disallowed", "--taskset", "all"])?;
    need(printed(rig, cmd!["hwloc-bind", "--get", "--taskset"])? == all, "all CPUs")?;
    Ok(all)
}

/// The masks of the first two cores.
fn core_masks(rig: &Rig) -> Result<[String; 2]> {
    all_cpus(rig)?;
    need(printed(rig, cmd!["hwloc-calc", "--number-of", "core", "all"])? != "1", "two cores")?;
    let mask = |core| printed(rig, cmd!["hwloc-calc", "--taskset", core]);
    Ok([mask("core:0")?, mask("core:1")?])
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

fn srun_obeys_its_file(rig: &Rig) -> Result<()> {
    let [first, second] = core_masks(rig)?;
    let slurm = Slurm::start(rig, 2, &[])?;
    let words = rank_file(rig, "--host n2:2,n1:2 -n 4 --map-by node --bind-to core", "srun")?;
    let show = "echo $SLURM_PROCID $SLURMD_NODENAME $(hwloc-bind --get --taskset)";
    let shown = slurm.run(&cmd!["env"].args(words).args(["--exclusive", "sh", "-c", show]))?;
    let expected = format!("0 n2 {first}\n1 n1 {first}\n2 n2 {second}\n3 n1 {second}");
    ensure!(sorted_lines(&shown) == sorted_lines(&expected), "{shown}");
    Ok(())
}

fn submit_maps_and_binds(rig: &Rig, mpi: Mpi) -> Result<()> {
    let [first, second] = core_masks(rig)?;
    let (launcher, user) =
        (mpi.tool("mpirun")?.to_string(), if mpi == Mpi::OpenMpi { USERS[0] } else { 0 });
    let cluster = TestCluster::start_with(
        rig,
        ClusterLayout { hosts: 2, all_cpus: true, ..ClusterLayout::default() },
    )?;
    let show =
        "echo ${PMI_RANK:-$OMPI_COMM_WORLD_RANK} $0 $(hostname) $(hwloc-bind --get --taskset)";
    let programs = ["sh", "-c", show, "A", ":", "-n", "3", "sh", "-c", show, "B"];
    let all = all_cpus(rig)?;
    let one_program = ["sh", "-c", show, "A"];
    for (mapping, programs, [other, first, second]) in [
        (["-np", "1", "-npernode", "2"], &programs[..], ["B", &first, &second]),
        (["-np", "1", "--bind-to", "none"], &programs, ["B", &all, &all]),
        (["-np", "4", "--bind-to", "none"], &one_program, ["A", &all, &all]),
    ] {
        let flags = [&["-bynode", "--mpirun", &launcher][..], &mapping].concat();
        let shown = cluster.finish(&cluster.submit(user, "two", &flags, programs)?)?;
        let expected = format!(
            "0 A n1 {first}\n1 {other} n2 {first}\n2 {other} n1 {second}\n3 {other} n2 {second}"
        );
        // A launcher may have warnings of its own.
        let ranks = sorted_lines(&shown).into_iter().filter(|line| line.contains(" 0x"));
        ensure!(ranks.eq(sorted_lines(&expected)), "{mapping:?}: {shown}");
    }
    cluster.shut_down()
}

fn a_second_run_sends_less(rig: &Rig) -> Result<()> {
    let program = Mpi::OpenMpi.compile(rig, "stencil.c", &[])?;
    let cluster = TestCluster::start(rig, 2, &[])?;
    let bytes_so_far = || -> Result<u64> {
        let counters =
            ["v1", "v2"].map(|port| format!("/sys/class/net/{port}/statistics/rx_bytes"));
        let output = rig.run(&cluster.on(HEAD, &cmd!["cat"].args(counters)))?.succeeded()?;
        Ok(output.stdout.lines().map(str::parse::<u64>).sum::<Result<_, _>>()?)
    };
    let run = |name, flags: &[&str]| -> Result<u64> {
        let before = bytes_so_far()?;
        let id = cluster.submit(
            USERS[0],
            name,
            &[&["--oversubscribe", "--ranks-per-node", "4"], flags].concat(),
            &[&program],
        )?;
        cluster.finish(&id)?;
        let bytes = bytes_so_far()? - before;
        cluster.report(&id).map(|_| bytes)
    };
    let by_slot = run("first", &["-n", "8"])?;
    fs::copy(rig.path("report.json"), rig.path("first.json"))?;
    fs::set_permissions(rig.path("first.json"), Permissions::from_mode(0o644))?;
    let by_traffic = run("second", &["--traffic", "first.json"])?;
    ensure!(by_traffic * 10 <= by_slot * 7, "{by_slot} bytes by slot, {by_traffic} by traffic");
    cluster.shut_down()
}
