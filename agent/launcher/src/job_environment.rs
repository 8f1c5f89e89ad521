//! The variables and host files that make any `mpirun` in a Lockstep job use the job's nodes, and
//! reach them through Lockstep's rsh agent. Pure.

use std::ffi::{OsStr, OsString};
use std::path::Path;

const OPEN_MPI_HOSTS: &str = "hosts.openmpi";
const HYDRA_HOSTS: &str = "hosts.hydra";

/// The variables that name a launcher's default host file, each with the file for that launcher.
const HOST_FILES: [(&str, &str); 4] = [
    ("OMPI_MCA_orte_default_hostfile", OPEN_MPI_HOSTS),
    ("PRTE_MCA_prte_default_hostfile", OPEN_MPI_HOSTS),
    ("HYDRA_HOST_FILE", HYDRA_HOSTS),
    ("I_MPI_HYDRA_HOST_FILE", HYDRA_HOSTS),
];

/// The variables that name a launcher's rsh agent, each with a suffix for the agent's path.
///
/// Open MPI sends the first node's path to its daemons, which exit unless they find that program or
/// an alternative, though they never run either.
const RSH_AGENTS: [(&str, &str); 4] = [
    ("OMPI_MCA_plm_rsh_agent", ":/bin/false"),
    ("PRTE_MCA_plm_ssh_agent", ":/bin/false"),
    ("HYDRA_LAUNCHER_EXEC", ""),
    ("I_MPI_HYDRA_BOOTSTRAP_EXEC", ""),
];

/// Makes launchers start every daemon directly, through the rsh agent and by the node's full name.
/// A tree of daemons would fail, since only a job's first node can reach the others.
const SETTINGS: [(&str, &str); 7] = [
    ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
    ("OMPI_MCA_orte_keep_fqdn_hostnames", "1"),
    ("PRTE_MCA_plm_ssh_no_tree_spawn", "1"),
    ("PRTE_MCA_prte_keep_fqdn_hostnames", "1"),
    ("HYDRA_LAUNCHER", "ssh"),
    ("I_MPI_HYDRA_BOOTSTRAP", "ssh"),
    ("I_MPI_HYDRA_BRANCH_COUNT", "0"),
];

/// The variables that name Open MPI's temporary directory. Each job gets its own: launchers race to
/// make a shared one, and leave their files behind when they are killed.
pub const SCRATCH: [&str; 2] = ["OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"];

/// The variables to set for a job. `host_files_in` is the directory that holds the [`host_files`],
/// and is `None` for a job of one node.
pub fn variables(
    rsh_agent: &Path,
    scratch: &Path,
    host_files_in: Option<&Path>,
) -> Vec<(&'static str, OsString)> {
    let mut all = SETTINGS.map(|(name, value)| (name, value.into())).to_vec();
    all.extend(SCRATCH.map(|name| (name, scratch.into())));
    for (name, suffix) in RSH_AGENTS {
        let mut value = OsString::from(rsh_agent);
        value.push(suffix);
        all.push((name, value));
    }
    if let Some(directory) = host_files_in {
        all.extend(HOST_FILES.map(|(name, file)| (name, directory.join(file).into())));
    }
    all
}

/// The name and text of each launcher's host file, for these hosts and their numbers of slots.
pub fn host_files(hosts: &[(&str, usize)]) -> [(&'static str, String); 2] {
    let hydra = hosts.iter().map(|(name, slots)| format!("{name}:{slots}\n")).collect();
    [(OPEN_MPI_HOSTS, open_mpi_host_file(hosts)), (HYDRA_HOSTS, hydra)]
}

/// Lines of `HOST slots=N`.
pub fn open_mpi_host_file(hosts: &[(&str, usize)]) -> String {
    hosts.iter().map(|(name, slots)| format!("{name} slots={slots}\n")).collect()
}

/// Whether this variable names a launcher's default host file. Without these variables, a launcher
/// in a job stays on its own node.
pub fn names_host_file(name: &OsStr) -> bool {
    host_file_variables().iter().any(|known| name == *known)
}

pub(crate) fn host_file_variables() -> [&'static str; 4] {
    HOST_FILES.map(|(name, _)| name)
}
