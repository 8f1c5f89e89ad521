//! The jobs that the sharing benchmark runs on the same cores.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::MixProgram::{Gromacs, Hpcc, Lammps, ShortLaunches, Step, Unobserved};
use crate::bench::mpi::{Mpi, RankLayout};
use crate::bench::outcome::Printed;
use crate::bench::rig::BenchRig;
use crate::bench::workload::{Workload, hpcc_input};
use crate::shell::quote;

/// The seconds of work of the busier rank. With MPI's start-up, a job takes about 3 s alone.
const WORK_S: f64 = 2.5;

/// How many launches a script of short launches makes.
const LAUNCHES: u32 = 10;

/// What `adaptive` must reach, as a ratio to the time in turn.
#[derive(Clone, Copy, PartialEq)]
pub enum MixTarget {
    /// A median of at most this.
    Median(f64),
    /// The same, and no slower than `yield`.
    AheadOfYield(f64),
    /// At most this in eight rounds of nine.
    NearlyAlways(f64),
}

pub struct Mix {
    pub name: &'static str,
    pub programs: &'static [MixProgram],
    /// The first and the second job's rank with most of the work, if they have one.
    pub heavy: Option<[u8; 2]>,
    /// A multiple of the usual amount of work.
    pub length: f64,
    pub target: MixTarget,
    /// The target for `gang`, if it has one.
    pub gang_limit: Option<f64>,
}

const OPPOSITE: Option<[u8; 2]> = Some([0, 1]);

const fn mix(name: &'static str, programs: &'static [MixProgram], heavy: Option<[u8; 2]>) -> Mix {
    Mix { name, programs, heavy, length: 1.0, target: MixTarget::Median(1.03), gang_limit: None }
}

pub const fn skewed(name: &'static str, programs: &'static [MixProgram]) -> Mix {
    Mix { target: MixTarget::AheadOfYield(0.66), ..mix(name, programs, OPPOSITE) }
}

pub const EVEN: MixProgram = Step("--step-us 50");

pub const MIXES: &[Mix] = &[
    skewed("skewed allreduce, 20 ms", &[Step("--step-us 20000"); 2]),
    skewed("skewed allreduce, 2 ms", &[Step("--step-us 2000"); 2]),
    skewed("skewed small exchanges", &[Step("--step-us 5000 --wait small"); 2]),
    skewed("skewed large exchanges", &[Step("--step-us 5000 --wait large"); 2]),
    skewed("skewed polling", &[Step("--step-us 5000 --wait poll"); 2]),
    Mix {
        target: MixTarget::Median(0.80),
        ..mix("changing heavy rank", &[Step("--step-us 5000 --wait small --swaps 3"); 2], OPPOSITE)
    },
    mix("hot function, long waits", &[Step("--step-us 10000 --hot 2000"); 2], OPPOSITE),
    mix("hybrid", &[Step("--step-us 10000 --threads 2"); 2], OPPOSITE),
    Mix { gang_limit: Some(1.05), ..mix("even, 50 µs", &[EVEN; 2], None) },
    mix("even polling", &[Step("--step-us 50 --wait poll"); 2], None),
    mix("heavy ranks on one core", &[Step("--step-us 20000"); 2], Some([0, 0])),
    mix("short launches", &[ShortLaunches; 3], None),
    mix("one job unobserved", &[EVEN, Unobserved], None),
    mix("HPCC", &[Hpcc; 2], None),
    mix("LAMMPS with GROMACS", &[Lammps, Gromacs], OPPOSITE),
    Mix {
        target: MixTarget::NearlyAlways(0.72),
        ..mix("imbalanced LAMMPS", &[Lammps; 2], OPPOSITE)
    },
];

#[derive(Clone, Copy)]
pub enum MixProgram {
    /// `programs/step.c`, with these arguments.
    Step(&'static str),
    /// A script that launches [`EVEN`] several times.
    ShortLaunches,
    /// [`EVEN`], with `LOCKSTEP_OBSERVE=off`.
    Unobserved,
    Hpcc,
    Gromacs,
    /// LAMMPS, with `programs/slab.in`.
    Lammps,
}

impl MixProgram {
    /// The number of ranks that Lockstep must see in the job.
    pub fn observed_ranks(self) -> usize {
        match self {
            Self::ShortLaunches => 2 * LAUNCHES as usize,
            Self::Unobserved => 0,
            _ => 2,
        }
    }

    /// The program's executable. Fails if it is not installed for this MPI.
    pub fn executable(self, rig: &BenchRig, mpi: Mpi) -> Result<PathBuf> {
        match self {
            Self::Gromacs => Workload::Gromacs.executable(rig, mpi),
            Self::Step(_) | Self::ShortLaunches | Self::Unobserved => {
                Ok(rig.path(&format!("step.{}", mpi.suffix())))
            }
            Self::Hpcc => Workload::Hpcc.executable(rig, mpi),
            Self::Lammps => Workload::Lammps.executable(rig, mpi),
        }
    }
}

pub struct MixJob {
    /// The job's position in its mix, which also names its directory and its result.
    pub index: usize,
    pub program: MixProgram,
    pub heavy: Option<u8>,
    /// A multiple of the usual amount of work. HPCC's is fixed.
    pub length: f64,
}

impl Mix {
    pub fn jobs(&self) -> Vec<MixJob> {
        let job = |(index, &program)| MixJob {
            index,
            program,
            heavy: self.heavy.map(|ranks| ranks[index]),
            length: self.length,
        };
        self.programs.iter().enumerate().map(job).collect()
    }
}

impl MixJob {
    /// Writes the job's input, and returns its shell command with `wrapper` before the launcher.
    pub fn prepare(&self, rig: &BenchRig, mpi: Mpi, wrapper: &str) -> Result<String> {
        let (index, directory) = (self.index, self.directory(rig));
        fs::create_dir_all(&directory)?;
        let length = self.length * rig.pick(1.0, 0.1);
        let step = |arguments: &str, length: f64| {
            let (rate, seconds, heavy) =
                (rig.rate, WORK_S * length, self.heavy.map_or(-1, i16::from));
            format!("--name {index} --rate {rate} --seconds {seconds} --heavy {heavy} {arguments}")
        };
        let arguments = match self.program {
            MixProgram::Step(arguments) => step(arguments, length),

            MixProgram::ShortLaunches => step("", length / 25.0),
            MixProgram::Unobserved => step("", length),
            MixProgram::Gromacs => {
                let line = Workload::Gromacs.prepare(rig, mpi, (3000.0 * length) as u32)?;
                let (_, arguments) = line.split_once(" -nobackup").unwrap_or_default();
                format!("-nobackup {} -s ../topol.tpr", arguments.replace("-noconfout", ""))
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
        let variable = match self.program {
            MixProgram::Unobserved => "LOCKSTEP_OBSERVE=off",
            _ => "",
        };
        let launch = format!(
            "{variable} {wrapper} {} {executable} {arguments}",
            mpi.launcher(RankLayout::Pair)
        );
        let launches = if matches!(self.program, MixProgram::ShortLaunches) { LAUNCHES } else { 1 };
        Ok(format!("cd {directory}{}", format!(" && {launch}").repeat(launches as usize)))
    }

    /// The result that the job computed.
    pub fn result(&self, rig: &BenchRig, printed: &Printed) -> Result<String> {
        let read = |file| fs::read_to_string(self.directory(rig).join(file));
        match self.program {
            MixProgram::Gromacs => Ok(read("confout.gro")?),
            MixProgram::Hpcc => {
                let results = Printed(read("hpccoutf.txt")?);
                ensure!(results.text("Success")? == "1", "HPCC failed its own checks");
                Ok(results.text("HPL_RnormI")?.into())
            }
            _ => Ok(printed.text(&format!("result_{}", self.index))?.into()),
        }
    }

    fn directory(&self, rig: &BenchRig) -> PathBuf {
        rig.path(&format!("job-{}", self.index))
    }
}
