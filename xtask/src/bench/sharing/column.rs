//! The ways of sharing that are compared, each a column of the results.

use clap::ValueEnum;

use crate::bench::mpi::Mpi;
use crate::bench::sample::Measurements;

/// The columns in which nothing is frozen. A mix can take minutes under them.
pub const RIVALS: [SharingColumn; 2] = [SharingColumn::Kernel, SharingColumn::Yield];

/// How two jobs share the same cores in one column of the results.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum SharingColumn {
    /// One job after the other
    Serial,
    /// Both at once
    #[value(alias = "none")]
    Kernel,
    /// The same, with Open MPI's `mpi_yield_when_idle`
    Yield,
    /// Fixed slices
    Gang,
    /// Slices, or sharing with parking
    Adaptive,
}

impl SharingColumn {
    pub fn name(self) -> &'static str {
        match self {
            Self::Serial => "in turn",
            Self::Kernel => "kernel",
            Self::Yield => "yield",
            Self::Gang | Self::Adaptive => self.policy(),
        }
    }

    pub fn policy(self) -> &'static str {
        match self {
            Self::Serial => "serial",
            Self::Kernel | Self::Yield => "none",
            Self::Gang => "gang",
            Self::Adaptive => "adaptive",
        }
    }

    pub fn applies_to(self, mpi: Mpi) -> bool {
        self != Self::Yield || mpi == Mpi::Openmpi
    }
}

pub fn ratio_cell(ratio: &Measurements) -> String {
    ratio.spread(2).replace("inf", "cut")
}

pub fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "NO" }.into()
}
