//! The two MPIs, and their launch options.

use std::fmt;

use clap::ValueEnum;

/// The time after which a hung job is ended. Both launchers read it from `MPIEXEC_TIMEOUT`.
const TIMEOUT_S: &str = "300";

/// Variables for every job.
pub const ENVIRONMENT: [(&str, &str); 4] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMP_NUM_THREADS", "1"),
    ("MPIEXEC_TIMEOUT", TIMEOUT_S),
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mpi {
    Openmpi,
    Mpich,
}

/// Where ranks run and how they communicate.
#[derive(Clone, Copy)]
pub enum RankLayout {
    /// Two ranks on the first two cores, over shared memory.
    Pair,
    /// Two ranks on the first two cores, over TCP on loopback.
    PairOverTcp,
    /// Any number of ranks, unbound.
    Crowd(usize),
}

impl Mpi {
    /// What Debian appends to `mpicc` and `mpirun`.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Openmpi => "openmpi",
            Self::Mpich => "mpich",
        }
    }

    pub fn packages(self) -> [&'static str; 2] {
        match self {
            Self::Openmpi => ["libopenmpi-dev", "openmpi-bin"],
            Self::Mpich => ["libmpich-dev", "mpich"],
        }
    }

    /// The start of a shell command that launches a program.
    pub fn launcher(self, layout: RankLayout) -> String {
        let flags = match (self, layout) {
            (Self::Openmpi, RankLayout::Pair | RankLayout::PairOverTcp) => {
                let transport = match layout {
                    RankLayout::PairOverTcp => "tcp,self --mca btl_tcp_if_include lo",
                    _ => "vader,self",
                };
                format!("-n 2 --map-by core --bind-to core --mca pml ob1 --mca btl {transport}")
            }
            (Self::Openmpi, RankLayout::Crowd(ranks)) => {
                format!("-n {ranks} --oversubscribe --bind-to none")
            }
            (Self::Mpich, RankLayout::Pair) => "-n 2 -bind-to core".into(),
            (Self::Mpich, RankLayout::PairOverTcp) => "-n 2 -bind-to core -genv UCX_TLS tcp,self \
                 -genv UCX_NET_DEVICES lo -genv MPIR_CVAR_NOLOCAL 1"
                .into(),
            (Self::Mpich, RankLayout::Crowd(ranks)) => format!("-n {ranks}"),
        };
        format!("mpirun.{} {flags}", self.suffix())
    }
}

impl fmt::Display for Mpi {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Openmpi => "Open MPI",
            Self::Mpich => "MPICH",
        })
    }
}
