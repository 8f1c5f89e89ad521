//! The programs on which Lockstep's overhead is measured.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::hpcc;
use super::mpi::{Mpi, RankLayout};
use super::outcome::Printed;
use super::rig::BenchRig;
use crate::host;
use crate::shell::quote;

const HPCC_EXAMPLE: &str = "/usr/share/doc/hpcc/examples/_hpccinf.txt";

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    PingPong,
    Polling,
    Lammps,
    Hpcc,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Length {
    Full,
    Short,
}

/// The timing of one run.
pub struct Timing {
    /// The time for a fixed amount of work.
    pub seconds: f64,
    /// For loops, the mean time of a block of calls over the median, which shows interruptions. See
    /// `programs/loop.c`.
    pub interrupted: Option<f64>,
}

impl Workload {
    pub const ALL: [Self; 4] = [Self::PingPong, Self::Polling, Self::Lammps, Self::Hpcc];

    pub fn name(self) -> &'static str {
        match self {
            Self::PingPong => "ping-pong",
            Self::Polling => "polling",
            Self::Lammps => "LAMMPS melt",
            Self::Hpcc => "HPCC",
        }
    }

    /// The functions that the workload calls most, without `MPI_`.
    pub fn functions(self) -> &'static [&'static str] {
        match self {
            Self::PingPong => &["Send", "Recv"],
            Self::Polling => &["Test"],
            Self::Lammps => &["Send", "Irecv", "Wait", "Sendrecv", "Allreduce"],
            Self::Hpcc => &[
                "Send",
                "Recv",
                "Isend",
                "Irecv",
                "Sendrecv",
                "Test",
                "Testany",
                "Iprobe",
                "Wait",
                "Waitall",
                "Allreduce",
                "Alltoall",
            ],
        }
    }

    /// The workload's executable for an MPI. Debian builds the applications only for Open MPI.
    pub fn executable(self, rig: &BenchRig, mpi: Mpi) -> Result<PathBuf> {
        let on_path = |name| host::which(name).with_context(|| format!("no {name} on PATH"));
        match (self, mpi) {
            (Self::PingPong | Self::Polling, _) => Ok(rig.path(&format!("loop.{}", mpi.suffix()))),
            (Self::Lammps, Mpi::Openmpi) => on_path("lmp"),
            (Self::Lammps, Mpi::Mpich) => on_path("lmp.mpich"),
            (Self::Hpcc, Mpi::Openmpi) => on_path("hpcc"),
            (Self::Hpcc, Mpi::Mpich) => hpcc::built().map_or_else(|| on_path("hpcc.mpich"), Ok),
        }
    }

    /// Writes the input for one run, and returns its shell command.
    pub fn prepare(self, rig: &BenchRig, mpi: Mpi, length: Length) -> Result<String> {
        let executable = quote(&self.executable(rig, mpi)?.to_string_lossy());
        let launch = format!("{} {executable}", mpi.launcher(RankLayout::Pair));
        let (seconds, steps, matrix) =
            if length == Length::Full { (2.0, 3000, 2000) } else { (0.3, 300, 400) };
        let timed = |line| format!("TIMEFORMAT=elapsed_s=%R; {{ time {line}; }} 2>&1");
        Ok(match self {
            Self::PingPong => format!("{launch} pingpong {seconds}"),
            Self::Polling => format!("{launch} poll {seconds}"),
            Self::Lammps => timed(format!("{launch} -in melt.in -log none -var steps {steps}")),
            Self::Hpcc => {
                fs::write(rig.path("hpccinf.txt"), hpcc_input(matrix)?)?;
                fs::write(rig.path("hpccoutf.txt"), "")?;
                timed(launch)
            }
        })
    }

    pub fn timing(self, rig: &BenchRig, printed: &Printed) -> Result<Timing> {
        if matches!(self, Self::PingPong | Self::Polling) {
            let interrupted = Some(printed.number("interrupted")?);
            return Ok(Timing { seconds: printed.number("block_s")?, interrupted });
        }
        if self == Self::Hpcc {
            let results = Printed(fs::read_to_string(rig.path("hpccoutf.txt"))?);
            ensure!(results.text("Success")? == "1", "HPCC failed its own checks");
        }
        Ok(Timing { seconds: printed.number("elapsed_s")?, interrupted: None })
    }
}

/// HPCC's input for two ranks and a matrix of this order.
pub fn hpcc_input(matrix: u32) -> Result<String> {
    let example =
        fs::read_to_string(HPCC_EXAMPLE).with_context(|| format!("cannot read {HPCC_EXAMPLE}"))?;
    Ok(example
        .replace("1000         Ns", &format!("{matrix} Ns"))
        .replace("2            Ps", "1 Ps"))
}
