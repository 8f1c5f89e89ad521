//! The environment that a worker gives its tasks.

use std::env;
use std::ffi::{OsStr, OsString};

use lockstep_launcher::job_environment::names_host_file;
use lockstep_launcher::variables::{self, is_srun_setting, marks_rank};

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
    variables::describes_node(name)
        || ["LOCKSTEP_", "SSH_"].iter().any(|start| text.starts_with(start))
        || ["HOSTNAME", "TMPDIR", "DISPLAY"].contains(&&*text)
}

/// Whether a variable would mislead an `mpirun` or a farm inside a task, which must stay on the
/// task's node and must not join an outer launcher's world.
fn is_unwanted(name: &OsStr, value: &OsStr) -> bool {
    names_host_file(name)
        || name == "LOCKSTEP_NODEFILE"
        || marks_rank(name)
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
