//! `lockstep place --slurm` and `lockstep srun`, on a real Slurm.

use std::fs;

use anyhow::{Result, ensure};
use lockstep_tests::cluster::{HEAD, USERS};
use lockstep_tests::{Cmd, Mpi, Products, Rig, Slurm, Suite, TestSite, cmd};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    suite.test("a_job_gets_the_nodes_that_were_chosen", a_job_gets_the_nodes_that_were_chosen);
    suite.test("ranks_follow_an_earlier_runs_traffic", ranks_follow_an_earlier_runs_traffic);
    suite.test("the_collector_knows_pattern_and_traffic", the_collector_knows_pattern_and_traffic);
}

fn with_topology<'rig>(rig: &'rig Rig, nodes: usize, leaves: [&str; 2]) -> Result<Slurm<'rig>> {
    let [a, b] = leaves;
    fs::create_dir(rig.path("slurm"))?;
    let text =
        format!("SwitchName=a Nodes={a}\nSwitchName=b Nodes={b}\nSwitchName=top Switches=a,b\n");
    fs::write(rig.path("slurm/topology.conf"), text)?;
    Slurm::start(rig, nodes, &["TopologyPlugin=topology/tree".into()])
}

fn a_job_gets_the_nodes_that_were_chosen(rig: &Rig) -> Result<()> {
    let slurm = with_topology(rig, 7, ["n[1-3]", "n[4-7]"])?;
    let lockstep = Products::built()?.lockstep("place");
    let place = |words: &str| rig.run(&slurm.inside(&lockstep.clone().args(words.split(' '))));
    let submit = |options: &str| {
        let sbatch = cmd!["sbatch", "--parsable"].args(options.split_whitespace());
        let id = slurm.run(&sbatch.args(["--wrap", "sleep 600"]))?;
        slurm.wait_for(&id, "RUNNING")?;
        slurm.run(&cmd!["squeue", "--noheader", "--format=%N", "-j", id])
    };
    submit("-w n4")?;
    // Three nodes of each leaf are idle, and two of each keep the first step within the leaves.
    let chosen = place("--slurm -N 4")?.succeeded()?;
    ensure!(chosen.stdout == "--nodes=4 --nodelist=n1,n2,n5,n6\n", "{}", chosen.stdout);
    ensure!(submit(&chosen.stdout)? == "n[1-2,5-6]");
    chosen.said(&["in partition all", "will wait for exactly these nodes"])?;

    // Only n3 and n7 are idle now.
    let reserve = ["reservation=r", "start=now+2hours", "duration=60", "nodes=n7", "user=root"];
    slurm.run(&cmd!["scontrol", "create"].args(reserve))?;
    place("--slurm -N 2")?.exited(1)?.said(&["could delay the job on n7"])?;
    let short = place("--slurm -N 2 --time 1h -p all ./app input")?.succeeded()?;
    ensure!(short.stdout == "--partition=all --nodes=2 --nodelist=n3,n7\n", "{}", short.stdout);
    ensure!(place("--slurm -N 1")?.succeeded()?.stdout == "--nodes=1\n");
    slurm.run(&cmd!["scontrol", "delete", "reservation=r"])?;

    slurm.run(&cmd!["scontrol", "update", "NodeName=n3", "State=DRAIN", "Reason=test"])?;
    let crowded = place("--slurm -N 2")?.exited(1)?;
    ensure!(crowded.stdout == "--nodes=2\n", "{}", crowded.stdout);
    crowded.said(&["has 1 connected node wholly idle"])?;
    // The job must not run at another size, which it would with no options.
    let refused = place("--slurm -N 8")?.exited(125)?;
    ensure!(refused.stdout == "--nodes=8\n", "{}", refused.stdout);
    refused.said(&["has only 7 nodes"])?;
    place("--slurm -N 1 -p al")?.exited(125)?.said(&["no partition \"al\"; it has all"])?;
    slurm.run(&cmd!["scancel", "--user=root"])?;
    rig.until(|| Ok(slurm.run(&cmd!["squeue", "--noheader"])?.is_empty()))
}

fn ranks_follow_an_earlier_runs_traffic(rig: &Rig) -> Result<()> {
    let slurm = with_topology(rig, 4, ["n[1-2]", "n[3-4]"])?;
    let (products, stencil) = (Products::built()?, Mpi::OpenMpi.compile(rig, "stencil.c", &[])?);
    let mpirun = Mpi::OpenMpi.tool("mpirun")?.args([
        "--allow-run-as-root",
        "--oversubscribe",
        "-n",
        "8",
        &stencil,
    ]);
    let first = products.lockstep("run").args(["--probe", "pmpi", "--report", "first.json", "--"]);
    rig.run(&first.running(&mpirun))?.succeeded()?;
    let nodes_by_rank = |options: &[&str], complaint: &str| {
        let srun = products.lockstep("srun").args(["--traffic", "first.json"]).args(options);
        let srun = srun.args(["sh", "-c", "echo $SLURM_PROCID $SLURMD_NODENAME"]);
        let output = rig
            .run(&slurm.inside(&cmd!["salloc", "-N4", "--ntasks-per-node=2"].running(&srun)))?
            .succeeded()?;
        let mut lines = Vec::from_iter(output.stdout.lines());
        lines.sort_unstable();
        let nodes = Vec::from_iter(lines.iter().map(|line| line[2..].to_owned()));
        output.said(&[complaint]).map(|_| nodes)
    };
    // Cell N is rank 5N mod 8. The cells form a ring of pairs, and two neighbours share each leaf.
    let mapped = nodes_by_rank(&[], "mapped by first.json")?;
    let crossing = |nodes: &[String], side: fn(&str) -> &str| {
        let at = |cell: usize| side(&nodes[cell % 8 * 5 % 8]);
        (0..8)
            .flat_map(|cell| [(cell, cell + 2), (cell, cell + 6), (cell, cell ^ 1)])
            .filter(|&(a, b)| at(a) != at(b))
            .count()
    };
    let leaf: fn(&str) -> &str = |node| if node < "n3" { "a" } else { "b" };
    ensure!((crossing(&mapped, |it| it), crossing(&mapped, leaf)) == (16, 8), "{mapped:?}");
    ensure!(nodes_by_rank(&["-un8", "--ntasks-per-node=2"], "mapped by first.json")? == mapped);
    ensure!(nodes_by_rank(&["--mpi=pmi2"], "would lose their shared memory")? != mapped);
    ensure!(nodes_by_rank(&["-N4"], "`-N4` lays them out already")? != mapped);
    ensure!(nodes_by_rank(&["-m", "block"], "`-m` lays them out already")? != mapped);
    ensure!(nodes_by_rank(&["-n4"], "the ranks are not mapped")?.len() == 4);
    Ok(())
}

fn the_collector_knows_pattern_and_traffic(rig: &Rig) -> Result<()> {
    let site = TestSite::start(rig)?;
    let program = Mpi::OpenMpi.compile(rig, "paced_pairs.c", &[])?;
    let run = |srun: Cmd| {
        let script =
            format!("export LOCKSTEP_STATE_DIR=state1; {}", srun.args(["--mpi=pmix", &program]));
        let sbatch = cmd![
            "sbatch",
            "--parsable",
            "-N2",
            "-n4",
            "--overcommit",
            "-o",
            "job-%j.out",
            "--wrap",
            script
        ];
        let id = site.run(HEAD, USERS[0], &sbatch)?.succeeded()?.stdout.trim().to_owned();
        site.slurm.wait_for(&id, "COMPLETED").map(|()| id)
    };
    let ask = |uid, words: Cmd| site.run(HEAD, uid, &cmd!["lockstep"].running(&words))?.succeeded();
    let advice = |id: &str| {
        let report: Value =
            serde_json::from_str(&ask(USERS[0], cmd!["report", id, "--json"])?.stdout)?;
        ensure!(report["jobs"][0]["ranks"].as_array().is_some_and(|it| it.len() == 4), "{report}");
        Ok(report["jobs"][0]["advice"].to_string())
    };
    let first = run(cmd!["srun"])?;
    ensure!(
        advice(&first)?.contains(&format!("lockstep srun --traffic {first}")),
        "{}",
        advice(&first)?
    );
    let second = run(cmd!["lockstep", "srun", "--traffic", first])?;
    ensure!(!advice(&second)?.contains("mapping"), "{}", site.slurm.output(&second));

    site.slurm.wait_until_idle()?;
    let place = cmd!["place", "--slurm", "-N2", program];
    rig.eventually(|| {
        ask(USERS[0], place.clone())?.said(&[&format!("those of job {second}")]).map(drop)
    })?;
    ask(USERS[1], place)?.said(&["knows no pattern of your paced_pairs", "(rhvd)"]).map(drop)
}
