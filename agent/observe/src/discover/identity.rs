//! A process's rank, world and job, from the variables and cgroups that its launcher gave it.
//!
//! The user controls the environment, and it can hold secrets. Only a fixed list of variables is
//! kept, and they label a process but never authorise anything.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use lockstep_sys::os;
use lockstep_sys::process::{UniquePid, Variables};
use procfs::process::Process;

use crate::discover::batch::{self, BatchId};

/// The variable that marks a launched job's processes. It names the launching `lockstep` command
/// and the job.
pub const JOB_VARIABLE: &str = "LOCKSTEP_JOB";
/// A process with this variable set to `0` or `off` is not observed.
pub(crate) const OPT_OUT_VARIABLE: &str = "LOCKSTEP_OBSERVE";

/// Each launcher's variables for rank and size. MPI's own launchers come before batch systems,
/// whose variables describe the launcher's daemon when both are there.
const LAUNCHERS: [(&str, &str); 7] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMI_ID", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ("PALS_RANKID", "PMI_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];
const OTHERS: [&str; 7] = [
    JOB_VARIABLE,
    OPT_OUT_VARIABLE,
    "PMIX_NAMESPACE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PBS_JOBID",
    "FLUX_JOB_ID",
];

const MAX_VALUE_BYTES: usize = 128;

#[derive(Debug, Default)]
pub(crate) struct ProcessVariables(HashMap<&'static str, String>);

impl ProcessVariables {
    pub fn of(pid: u32) -> Self {
        Self::parse(Variables::after_exec(pid).as_bytes())
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let known = || LAUNCHERS.iter().flat_map(|&(rank, size)| [rank, size]).chain(OTHERS);
        let pairs = bytes.split(|&byte| byte == 0).filter_map(|entry| {
            let (name, value) = str::from_utf8(entry).ok()?.split_once('=')?;
            let name =
                known().find(|&known| known == name).filter(|_| value.len() <= MAX_VALUE_BYTES)?;
            Some((name, value.to_owned()))
        });
        Self(pairs.collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn opts_out(&self) -> bool {
        self.get(OPT_OUT_VARIABLE)
            .is_some_and(|value| value == "0" || value.eq_ignore_ascii_case("off"))
    }

    /// The variable that gives the rank, the rank, and the size of the world.
    pub fn rank(&self) -> Option<(&'static str, u32, Option<u32>)> {
        let number = |name| self.get(name)?.parse().ok();
        LAUNCHERS.iter().find_map(|&(rank, size)| Some((rank, number(rank)?, number(size))))
    }

    /// Whether an ancestor with these variables is only a wrapper, such as a script, that passed
    /// them on to `rank`. The size is compared too, since a launcher's daemon that `srun` started
    /// can have the same rank number in a smaller world.
    fn is_wrapper_of(&self, rank: &Self) -> bool {
        let variables = rank.rank().and_then(|(name, ..)| LAUNCHERS.iter().find(|it| it.0 == name));
        variables.is_some_and(|&(number, size)| {
            (self.get(number), self.get(size)) == (rank.get(number), rank.get(size))
        })
    }
}

/// Tells one `MPI_COMM_WORLD` from another on a node: its launcher, and its PMIx namespace.
pub(crate) type WorldKey = (UniquePid, Option<String>);

#[derive(Clone, Debug)]
pub(crate) struct ProcessIdentity {
    pub uid: u32,
    pub program: String,
    /// The rank in `MPI_COMM_WORLD`. `None` if no launcher gave the process one.
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    /// The nearest ancestor that is not a wrapper, or the process itself if it has no rank number.
    /// The ranks of one launcher are one job.
    pub launcher: UniquePid,
    /// The PMIx namespace. It tells apart worlds that share a launcher, as after `MPI_Comm_spawn`.
    pub namespace: Option<String>,
    /// What to call the job if we did not launch it.
    pub job_name: String,
    /// The cgroup file that reads 1 while Slurm has suspended the process.
    pub suspension_flag: Option<PathBuf>,
}

impl ProcessIdentity {
    /// `None` if the process has gone.
    pub fn of(ancestry: &[UniquePid], environment: &ProcessVariables) -> Option<Self> {
        let own = *ancestry.first()?;
        let process = Process::new(own.pid.cast_signed()).ok()?;
        process.stat().ok().filter(|stat| stat.starttime == own.started)?;
        let status = os::status(own.pid)?;
        let rank = environment.rank();
        let is_launcher =
            |it: &&UniquePid| !ProcessVariables::of(it.pid).is_wrapper_of(environment);
        let launcher = rank.and_then(|_| ancestry[1..].iter().find(is_launcher));
        let launcher = launcher.copied().unwrap_or(own);
        let path = process.exe().ok();
        let program =
            path.as_deref().and_then(|path| path.file_name()).map(|name| name.to_string_lossy());
        let cgroups = fs::read(format!("/proc/{}/cgroup", own.pid)).unwrap_or_default();
        let cgroups = String::from_utf8_lossy(&cgroups);
        Some(Self {
            uid: status.ruid,
            program: program
                .map_or(status.name, |name| name.trim_end_matches(" (deleted)").to_owned()),
            rank: rank.map(|(_, rank, _)| rank),
            world_size: rank.and_then(|(.., size)| size),
            launcher,
            namespace: environment.get("PMIX_NAMESPACE").map(str::to_owned),
            job_name: match BatchId::of(&cgroups, environment) {
                Some(BatchId { job, step: Some(step) }) => format!("{job}.{step}"),
                Some(BatchId { job, step: None }) => format!("{job}-{}", launcher.pid),
                None => format!("{}-{}", launcher.pid, launcher.started),
            },
            suspension_flag: batch::suspension_flag(&cgroups),
        })
    }

    /// The position of the process's world in `worlds`, to which the world is added if it is new.
    pub fn world_index(&self, worlds: &mut Vec<WorldKey>) -> u32 {
        let world = (self.launcher, self.namespace.clone());
        let index = worlds.iter().position(|known| *known == world).unwrap_or_else(|| {
            worlds.push(world);
            worlds.len() - 1
        });
        index as u32
    }

    /// Whether Slurm has suspended the process.
    pub fn is_suspended(&self) -> bool {
        let flag = self.suspension_flag.as_ref().and_then(|file| fs::read(file).ok());
        flag.is_some_and(|flag| flag.starts_with(b"1"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mpi_launcher_wins_over_the_batch_system() {
        let environment = ProcessVariables::parse(
            b"SLURM_PROCID=0\0PMI_RANK=1\0PMI_SIZE=2\0SLURM_JOB_ID=7\0SLURM_STEP_ID=3\0",
        );
        assert_eq!(environment.rank(), Some(("PMI_RANK", 1, Some(2))));
    }

    fn environment(variables: &str) -> ProcessVariables {
        ProcessVariables::parse(variables.replace(' ', "\0").as_bytes())
    }

    #[test]
    fn every_launcher_gives_its_rank_and_size() {
        for (variables, size) in [
            ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 PMIX_RANK=3", Some(8)),
            ("PMI_RANK=3 PMI_SIZE=8 MPI_LOCALRANKID=1", Some(8)),
            ("PMI_ID=3 PMI_PORT=n1:7000", None),
            ("PALS_RANKID=3 PALS_APID=a", None),
            ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8", Some(8)),
            ("PMIX_RANK=3 SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8", Some(8)),
            ("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=8 SLURM_PROCID=0", Some(8)),
        ] {
            let found = environment(variables).rank().map(|(_, rank, size)| (rank, size));
            assert_eq!(found, Some((3, size)), "{variables}");
        }
    }

    #[test]
    fn a_daemon_with_the_ranks_number_is_not_its_wrapper() {
        let ancestors = ["PMI_RANK=0 PMI_SIZE=8", "PMI_RANK=0 PMI_SIZE=2", ""].map(environment);
        let rank = environment("PMI_RANK=0 PMI_SIZE=8");
        assert_eq!(ancestors.map(|it| it.is_wrapper_of(&rank)), [true, false, false]);
    }

    #[test]
    fn secrets_and_odd_values_are_dropped() {
        let environment = ProcessVariables::parse(b"PMI_SHARED_SECRET=1\0PMI_RANK=x\0\xff=\0");
        assert_eq!(environment.get("PMI_SHARED_SECRET"), None);
        assert_eq!(environment.rank(), None);
    }
}
