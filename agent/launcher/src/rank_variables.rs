//! The variables in which launchers tell a process its rank.

/// The names of one launcher's variables.
#[derive(Debug, PartialEq, Eq)]
pub struct RankVariables {
    /// The rank in `MPI_COMM_WORLD`.
    pub rank: &'static str,
    /// The size of `MPI_COMM_WORLD`.
    pub size: &'static str,
    /// The rank among those on the same node. Known only for launchers that Lockstep runs.
    local_rank: Option<&'static str>,
    /// Whether a batch system sets them. It does so for every task of a step, so a process that
    /// has them may be a shell or a launcher's daemon, or a descendant of one.
    pub is_from_batch_system: bool,
}

const fn mpirun(
    rank: &'static str,
    size: &'static str,
    local_rank: Option<&'static str>,
) -> RankVariables {
    RankVariables { rank, size, local_rank, is_from_batch_system: false }
}

const fn batch_system(rank: &'static str, size: &'static str) -> RankVariables {
    RankVariables { rank, size, local_rank: None, is_from_batch_system: true }
}

/// In order of precedence. MPI's own launchers come first: when `mpirun` runs in a batch job, a rank
/// inherits the batch system's variables too, but those describe the launcher's daemon.
pub(crate) static RANK_VARIABLES: [RankVariables; 7] = [
    mpirun("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", Some("OMPI_COMM_WORLD_LOCAL_RANK")),
    mpirun("PMI_RANK", "PMI_SIZE", Some("MPI_LOCALRANKID")),
    mpirun("PMI_ID", "PMI_SIZE", Some("MPI_LOCALRANKID")),
    batch_system("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    mpirun("PALS_RANKID", "PMI_SIZE", None),
    batch_system("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    batch_system("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// What a launcher has told a process of its place in the world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankIdentity {
    /// The rank in `MPI_COMM_WORLD`.
    pub rank: u32,
    /// The size of `MPI_COMM_WORLD`, which some launchers leave out.
    pub world_size: Option<u32>,
    /// The rank among those on the same node.
    pub local_rank: Option<u32>,
    /// The variables that gave these numbers.
    pub source: &'static RankVariables,
}

impl RankIdentity {
    /// This process's identity, or `None` if no launcher started it.
    pub fn own() -> Option<Self> {
        Self::of(|name| std::env::var(name).ok())
    }

    /// The identity of the process whose variables `variable` looks up.
    pub fn of<S: AsRef<str>>(variable: impl Fn(&str) -> Option<S>) -> Option<Self> {
        Self::candidates(variable).next()
    }

    /// One identity for each launcher whose variables are set, in order of precedence.
    pub fn candidates<S: AsRef<str>>(
        variable: impl Fn(&str) -> Option<S>,
    ) -> impl Iterator<Item = Self> {
        RANK_VARIABLES.iter().filter_map(move |source| {
            let number = |name| variable(name)?.as_ref().parse().ok();
            Some(Self {
                rank: number(source.rank)?,
                world_size: number(source.size),
                local_rank: source.local_rank.and_then(number),
                source,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(variables: &str) -> Option<RankIdentity> {
        RankIdentity::of(|name| {
            variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        })
    }

    #[test]
    fn the_local_rank_comes_from_the_launcher_that_gave_the_rank() {
        let both = "PMI_RANK=3 MPI_LOCALRANKID=1 OMPI_COMM_WORLD_LOCAL_RANK=0";
        assert_eq!(identity(both).unwrap().local_rank, Some(1));
        assert_eq!(identity("SLURM_PROCID=3 MPI_LOCALRANKID=1").unwrap().local_rank, None);
    }
}
