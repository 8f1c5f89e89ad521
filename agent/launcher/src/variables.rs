//! The variables of launchers and batch systems that must not pass from one job, task or node to
//! another, and those that turn a launcher's CPU binding off.

use std::ffi::OsStr;

/// Stops MVAPICH's library from binding a rank again in `MPI_Init`. Version 3 renamed the variable.
pub(crate) const NO_MVAPICH_BINDING: [(&str, &str); 2] =
    [("MV2_ENABLE_AFFINITY", "0"), ("MVP_ENABLE_AFFINITY", "0")];

/// Stops Intel MPI and MVAPICH from overriding the pinning that Lockstep has done.
pub const NO_BINDING: [(&str, &str); 3] =
    [("I_MPI_PIN", "0"), NO_MVAPICH_BINDING[0], NO_MVAPICH_BINDING[1]];

/// Whether a launcher sets this variable in its ranks. A new MPI program that inherited it would
/// try to join that launcher's world.
pub fn marks_rank(name: &OsStr) -> bool {
    const PREFIXES: [&str; 18] = [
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
        "PRTE_LAUNCHED",
    ];
    starts_with_any(name, &PREFIXES) || is_pmi_connection(name)
}

/// Whether this variable would make an MPI launcher or `srun` act on a batch job's whole
/// allocation. Those that Slurm's commands need to reach their controller do not count.
pub fn marks_batch_job(name: &OsStr) -> bool {
    let reaches_slurm = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"];
    starts_with_any(name, &["SLURM_", "SRUN_"]) && !is_any(name, &reaches_slurm)
        || is_any(name, &PBS_ALLOCATION)
        || is_pmi_connection(name)
}

/// Whether a launcher looks at this variable to find a batch job's nodes. These are the few of
/// [`marks_batch_job`] that a submitted job must lose: it keeps the rest of its user's environment.
pub fn names_allocation(name: &OsStr) -> bool {
    let slurm =
        ["SLURM_JOBID", "SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_STEP_ID"];
    is_any(name, &slurm) || is_any(name, &PBS_ALLOCATION)
}

/// Whether Slurm set this variable to make Hydra call `srun`, as it does from 23.11. Hydra would
/// pass the `srun` option to ssh too. See `_set_ext_launcher_hydra` in Slurm's `env.c`.
pub fn is_srun_setting(name: &OsStr, value: &OsStr) -> bool {
    match name.to_str() {
        Some("HYDRA_LAUNCHER_EXTRA_ARGS" | "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS") => {
            value.to_string_lossy().contains("--external-launcher")
        }
        Some("HYDRA_BOOTSTRAP" | "I_MPI_HYDRA_BOOTSTRAP") => value == "slurm",
        _ => false,
    }
}

/// Whether this variable names a node's own GPUs or network ports.
pub fn names_devices(name: &OsStr) -> bool {
    starts_with_any(name, &["SLINGSHOT_"])
        || ends_with_any(name, &["_VISIBLE_DEVICES"])
        || is_any(name, &["GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"])
}

/// Whether this variable holds only for the node on which it was set: it names the node's devices,
/// its part in a Slurm job, or a launcher's rsh agent or temporary directory there.
pub fn describes_node(name: &OsStr) -> bool {
    names_devices(name)
        || starts_with_any(name, &["SLURM"])
        || ends_with_any(name, &["_agent", "_EXEC", "_tmpdir_base"])
}

const PBS_ALLOCATION: [&str; 2] = ["PBS_ENVIRONMENT", "PBS_NODEFILE"];

/// Whether this variable connects a rank to a PMI or PMIx server. `PMIX_MCA_*` are users' settings.
fn is_pmi_connection(name: &OsStr) -> bool {
    starts_with_any(name, &["PMI_", "PMIX_"]) && !starts_with_any(name, &["PMIX_MCA_"])
}

fn is_any(name: &OsStr, names: &[&str]) -> bool {
    names.iter().any(|known| name == *known)
}

fn starts_with_any(name: &OsStr, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn ends_with_any(name: &OsStr, suffixes: &[&str]) -> bool {
    suffixes.iter().any(|suffix| name.as_encoded_bytes().ends_with(suffix.as_bytes()))
}
