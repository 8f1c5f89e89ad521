//! The pairs of jobs that the sharing benchmark runs on the same cores.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::bench::mpi::{Mpi, RankLayout};
use crate::bench::outcome::Printed;
use crate::bench::rig::BenchRig;
use crate::bench::workload::{Workload, hpcc_input};
use crate::shell::quote;

/// The seconds of work of the busier rank. With MPI's start-up, a job takes about 3 s alone.
const WORK_S: f64 = 2.5;

pub struct Mix {
    pub name: &'static str,
    pub program: MixProgram,
    /// Each job's rank with most of the work, if it has one.
    pub heavy: Option<[u8; 2]>,
    /// The target for `adaptive`: the highest acceptable ratio to the serial time.
    pub limit: f64,
    /// The target for `gang`, if it has one.
    pub gang_limit: Option<f64>,
}

const OPPOSITE: Option<[u8; 2]> = Some([0, 1]);

const fn mix(name: &'static str, program: MixProgram, heavy: Option<[u8; 2]>, limit: f64) -> Mix {
    Mix { name, program, heavy, limit, gang_limit: None }
}

pub const EVEN: MixProgram = MixProgram::Step("--step-us 50");

pub const MIXES: &[Mix] = &[
    mix("skewed allreduce, 20 ms", MixProgram::Step("--step-us 20000"), OPPOSITE, 0.70),
    mix("skewed allreduce, 2 ms", MixProgram::Step("--step-us 2000"), OPPOSITE, 0.70),
    mix("skewed small exchanges", MixProgram::Step("--step-us 5000 --wait small"), OPPOSITE, 0.80),
    mix("skewed large exchanges", MixProgram::Step("--step-us 5000 --wait large"), OPPOSITE, 0.80),
    mix(
        "changing heavy rank",
        MixProgram::Step("--step-us 5000 --wait small --swaps 3"),
        OPPOSITE,
        0.80,
    ),
    Mix { gang_limit: Some(1.05), ..mix("even, 50 µs", EVEN, None, 1.05) },
    mix("heavy ranks on one core", MixProgram::Step("--step-us 20000"), Some([0, 0]), 1.05),
    mix("HPCC", MixProgram::Hpcc, None, 1.05),
    mix("imbalanced LAMMPS", MixProgram::Lammps, OPPOSITE, 1.0),
];

#[derive(Clone, Copy)]
pub enum MixProgram {
    /// `programs/step.c`, with these arguments.
    Step(&'static str),
    Hpcc,
    /// LAMMPS, with `programs/slab.in`.
    Lammps,
}

impl MixProgram {
    /// The program's executable. Fails if it is not installed for this MPI.
    pub fn executable(self, rig: &BenchRig, mpi: Mpi) -> Result<PathBuf> {
        match self {
            Self::Step(_) => Ok(rig.path(&format!("step.{}", mpi.suffix()))),
            Self::Hpcc => Workload::Hpcc.executable(rig, mpi),
            Self::Lammps => Workload::Lammps.executable(rig, mpi),
        }
    }
}

pub struct MixJob {
    /// The job's position in its pair, which also names its directory and its result.
    pub index: usize,
    pub program: MixProgram,
    pub heavy: Option<u8>,
    /// A multiple of the usual amount of work. HPCC's is fixed.
    pub length: f64,
}

impl Mix {
    pub fn jobs(&self) -> [MixJob; 2] {
        [0, 1].map(|index| {
            let heavy = self.heavy.map(|ranks| ranks[index]);
            MixJob { index, program: self.program, heavy, length: 1.0 }
        })
    }
}

impl MixJob {
    /// Writes the job's input, and returns its shell command with `wrapper` before the launcher.
    pub fn prepare(&self, rig: &BenchRig, mpi: Mpi, wrapper: &str) -> Result<String> {
        let (index, directory) = (self.index, self.directory(rig));
        fs::create_dir_all(&directory)?;
        let length = self.length * rig.pick(1.0, 0.1);
        let arguments = match self.program {
            MixProgram::Step(arguments) => {
                let (rate, seconds) = (rig.rate, WORK_S * length);
                let heavy = self.heavy.map_or(-1, i16::from);
                format!(
                    "--name {index} --rate {rate} --seconds {seconds} --heavy {heavy} {arguments}"
                )
            }
            MixProgram::Hpcc => {
                fs::write(directory.join("hpccinf.txt"), hpcc_input(rig.pick(1000, 400))?)?;
                fs::write(directory.join("hpccoutf.txt"), "")?;
                String::new()
            }
            MixProgram::Lammps => format!(
                "-in ../slab.in -log none -var name {index} -var steps {:.0} -var heavy {}",
                850.0 * length,
                self.heavy.unwrap_or(0)
            ),
        };
        let executable = quote(&self.program.executable(rig, mpi)?.to_string_lossy());
        let directory = quote(&directory.to_string_lossy());
        // Open MPI's launchers race to make a shared directory, so each gets its own.
        Ok(format!(
            "cd {directory} && OMPI_MCA_orte_tmpdir_base={directory} {wrapper} {} {executable} \
             {arguments}",
            mpi.launcher(RankLayout::Pair)
        ))
    }

    /// The result that the job computed.
    pub fn result(&self, rig: &BenchRig, printed: &Printed) -> Result<String> {
        if !matches!(self.program, MixProgram::Hpcc) {
            return Ok(printed.text(&format!("result_{}", self.index))?.into());
        }
        let results = Printed(fs::read_to_string(self.directory(rig).join("hpccoutf.txt"))?);
        ensure!(results.text("Success")? == "1", "HPCC failed its own checks");
        Ok(results.text("HPL_RnormI")?.into())
    }

    fn directory(&self, rig: &BenchRig) -> PathBuf {
        rig.path(&format!("job-{}", self.index))
    }
}
