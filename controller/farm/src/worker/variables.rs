//! The environment that a worker gives its tasks.

use std::env;
use std::ffi::{OsStr, OsString};

use lockstep_agent::keeper::{LAUNCHER_VARIABLES, is_device_variable, is_srun_setting};

/// The starts of the variables by which a launcher claims a process. A task that had them would
/// take itself for one of that launcher's ranks.
const CLAIMS: [&str; 20] = [
    "HYDI_",
    "MPI_LOCAL",
    "OMPI_APP_",
    "OMPI_ARGV",
    "OMPI_COMM",
    "OMPI_FILE_LOCATION",
    "OMPI_FIRST_RANKS",
    "OMPI_MCA_ess",
    "OMPI_MCA_hwloc_base_binding",
    "OMPI_MCA_initial_wdir",
    "OMPI_MCA_orte_",
    "OMPI_MCA_pmix",
    "OMPI_MCA_rmaps_",
    "OMPI_MCA_shmem_RUNTIME",
    "OMPI_NUM_APP",
    "OMPI_UNIVERSE_SIZE",
    "OMPI_WORLD_",
    "PMIX_",
    "PMI_",
    "PRTE_LAUNCHED",
];

fn is_launchers_variable(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    !name.starts_with("PMIX_MCA_") && CLAIMS.iter().any(|start| name.starts_with(start))
}

/// The variables that set the thread counts of OpenMP and the common BLAS libraries.
const THREAD_COUNTS: [&str; 4] =
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"];

/// Sets the coordinator's environment variables in this process, since `ssh` does not pass them on,
/// and returns their names. Variables that describe a node keep their local values.
///
/// # Safety
/// No other thread may have started.
pub unsafe fn adopt(variables: &[(OsString, OsString)]) -> Vec<OsString> {
    let is_valid = |name: &OsStr| !name.is_empty() && !name.as_encoded_bytes().contains(&b'=');
    let adopted = (variables.iter()).filter(|(name, value)| {
        is_valid(name) && !describes_node(name) && !is_unwanted(name, value)
    });
    // SAFETY: by this function's contract.
    unsafe {
        for (name, value) in adopted.clone() {
            env::set_var(name, value);
        }
        for (name, _) in env::vars_os().filter(|(name, value)| is_unwanted(name, value)) {
            env::remove_var(name);
        }
    }
    adopted.map(|(name, _)| name.clone()).collect()
}

fn describes_node(name: &OsStr) -> bool {
    let text = name.to_string_lossy();
    is_device_variable(name)
        || ["LOCKSTEP_", "SLURM", "SSH_"].iter().any(|start| text.starts_with(start))
        || ["_agent", "_EXEC", "_tmpdir_base"].iter().any(|end| text.ends_with(end))
        || ["HOSTNAME", "TMPDIR", "DISPLAY"].contains(&&*text)
}

/// Whether a variable would mislead an `mpirun` or a farm inside a task, which must stay on the
/// task's node and must not join an outer launcher's world.
fn is_unwanted(name: &OsStr, value: &OsStr) -> bool {
    LAUNCHER_VARIABLES.iter().any(|(variable, _)| name == *variable)
        || name == "LOCKSTEP_NODEFILE"
        || is_launchers_variable(name)
        || is_srun_setting(name, value)
}

/// Overrides for the inherited thread counts that exceed `cores`. Batch scripts set them for the
/// whole allocation, and threads that spin on a shared core run very slowly.
pub fn thread_limits(cores: usize) -> impl Iterator<Item = (&'static str, String)> {
    let is_too_many = move |name: &&str| env::var(name).is_ok_and(|it| threads(&it) > cores);
    THREAD_COUNTS.into_iter().filter(is_too_many).map(move |name| (name, cores.to_string()))
}

/// The total threads of a value of `OMP_NUM_THREADS`, which lists a count for each nesting level.
fn threads(counts: &str) -> usize {
    counts.split(',').filter_map(|count| count.trim().parse().ok()).fold(1, usize::saturating_mul)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_levels_multiply() {
        assert_eq!(["8", " 4, 2", "many", ""].map(threads), [8, 8, 1, 1]);
    }
}
