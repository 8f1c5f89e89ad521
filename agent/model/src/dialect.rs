//! The kinds of MPI launcher, and the rank files that they read.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Which options and files a launcher understands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    /// `mpirun` of Open MPI up to version 4.
    OpenMpi4,
    /// `mpirun` of Open MPI from version 5.
    OpenMpi5,
    /// `mpiexec` of MPICH, Intel MPI and MVAPICH.
    Hydra,
    /// `mpiexec` of MPICH 5, whose `-rankmap` lets a host's ranks share memory even when their
    /// numbers are not consecutive.
    Hydra5,
    /// Slurm's `srun`.
    Srun,
}

impl Dialect {
    /// Whether the launcher is some version of Hydra.
    pub fn is_hydra(self) -> bool {
        matches!(self, Self::Hydra | Self::Hydra5)
    }
}

impl FromStr for Dialect {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "openmpi" | "openmpi4" => Ok(Self::OpenMpi4),
            "openmpi5" => Ok(Self::OpenMpi5),
            "hydra" | "mpich" => Ok(Self::Hydra),
            "hydra5" | "mpich5" => Ok(Self::Hydra5),
            "srun" | "slurm" => Ok(Self::Srun),
            _ => Err("expected openmpi4, openmpi5, hydra, hydra5 or srun"),
        }
    }
}

/// A file that tells a launcher where each rank runs. `lockstep_place` writes the text, and
/// `lockstep_launcher` makes the options that go with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankFile {
    /// The file's contents.
    pub text: String,
    /// The syntax of the text.
    pub format: RankFileFormat,
}

/// The syntax of a [`RankFile`], with the part of the mapping that the syntax cannot express.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RankFileFormat {
    /// Lines of `rank R=HOST slot=CORES`, for Open MPI 4.
    OpenMpi4Slots,
    /// The same lines for Open MPI 5, which must also be given the hosts.
    OpenMpi5Slots {
        /// `HOST:RANKS` for each host, joined by commas.
        hosts: String,
    },
    /// One host name for each rank, for Open MPI's sequential mapper. The ranks are not bound.
    OpenMpiSequential,
    /// The same lines for a single program under Open MPI 5.
    OpenMpi5Sequential {
        /// `HOST:RANKS` for each host, joined by commas.
        hosts: String,
    },
    /// Hydra's lines of `HOST:COUNT`.
    HydraMachines {
        /// Whether the lines bind ranks to CPUs.
        is_bound: bool,
        /// The order of the ranks in PMI's `(vector,...)` notation, if the lines cannot give it.
        rank_map: Option<String>,
    },
    /// One host name for each rank, for Slurm's arbitrary distribution.
    SlurmHosts {
        /// A hexadecimal CPU mask for each local rank, joined by commas, if ranks are bound.
        cpu_masks: Option<String>,
    },
}
