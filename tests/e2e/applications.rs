//! The distribution's LAMMPS and HPCC pass their own checks while observed, with nothing preloaded.

use anyhow::{Context, Result, ensure};
use lockstep_tests::host::need_program;
use lockstep_tests::{Cmd, Mpi, ReportedJob, Rig, Route, Suite, cmd, need};

const HPCC_INPUT: &str = "/usr/share/doc/hpcc/examples/_hpccinf.txt";

pub fn register(suite: &mut Suite) {
    suite.test("lammps", lammps);
    suite.test("hpcc", hpcc);
}

/// Runs the program under eBPF, and fails if anything is preloaded into its ranks.
fn observe(rig: &Rig, program: &Cmd) -> Result<(String, ReportedJob)> {
    let job = rig.job_of(Mpi::OpenMpi, program.after("test -z \"$LD_PRELOAD\""))?;
    let (output, report) = rig.observe_with(Route::Ebpf, &[], &job.command())?;
    ensure!(report.ranks.len() == 2 && report.unobserved.is_empty());
    for rank in &report.ranks {
        ensure!(rank.finalized && !rank.partial && rank.mpi_s > 0.0);
        ensure!(rank.call("MPI_Allreduce")?.count > 0);
    }
    Ok((output.succeeded()?.stdout, report))
}

fn lammps(rig: &Rig) -> Result<()> {
    need_program("lmp")?;
    let lmp = cmd!["lmp", "-log", "none", "-in", rig.copy_source("melt.lammps")?];
    let (observed, report) = observe(rig, &lmp)?;
    ensure!(report.name == "lmp");
    ensure!(observed.contains("energy is conserved"));

    let alone = rig.run(&rig.job_of(Mpi::OpenMpi, lmp)?.command())?.succeeded()?.stdout;
    let energy =
        alone.lines().find(|line| line.starts_with("final energy")).context("no energy")?;
    ensure!(observed.contains(energy), "unobserved, it gave {energy}");
    Ok(())
}

/// Writes HPCC's input file for two ranks.
pub fn hpcc_input(rig: &Rig) -> Result<()> {
    need_program("hpcc")?;
    let example = std::fs::read_to_string(HPCC_INPUT);
    need(example.is_ok(), HPCC_INPUT)?;
    let one_by_two = example?.replace("2            Ps", "1            Ps");
    Ok(std::fs::write(rig.path("hpccinf.txt"), one_by_two)?)
}

fn hpcc(rig: &Rig) -> Result<()> {
    hpcc_input(rig)?;
    observe(rig, &cmd!["hpcc"])?;

    let results = rig.read("hpccoutf.txt")?;
    for line in ["Success=1", "CommWorldProcs=2", "MPIRandomAccess_Errors=0"] {
        ensure!(results.lines().any(|result| result == line), "HPCC's results lack {line}");
    }
    ensure!(results.contains("PASSED") && !results.contains("FAILED"));
    Ok(())
}
