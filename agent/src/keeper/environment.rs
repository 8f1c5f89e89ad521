//! What a job finds around it: variables, and files that name its nodes. Pure.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Write;

use lockstep_abi::shim::SOCKET_VARIABLE;
use lockstep_model::{Allocation, Share};

use super::Duty;

/// `lockstep` stands in for ssh when it is called by this name.
pub const STAND_IN_NAME: &str = "lockstep-rsh";
/// Names the file with the job's [`Allocation`], as JSON.
pub const ALLOCATION_VARIABLE: &str = "LOCKSTEP_ALLOCATION";
pub(super) const STAND_IN_VARIABLE: &str = "LOCKSTEP_RSH";

const NODES: &str = "nodes";
const OPEN_MPI_HOSTS: &str = "hosts.openmpi";
const HYDRA_HOSTS: &str = "hosts.hydra";
const ALLOCATION: &str = "allocation.json";

/// By these, every launcher in a job on several nodes starts its ranks on all of them. Each is
/// given with the file that it names. Remove them to launch on one node.
pub const LAUNCHER_VARIABLES: [(&str, &str); 4] = [
    ("OMPI_MCA_orte_default_hostfile", OPEN_MPI_HOSTS),
    ("PRTE_MCA_prte_default_hostfile", OPEN_MPI_HOSTS),
    ("HYDRA_HOST_FILE", HYDRA_HOSTS),
    ("I_MPI_HYDRA_HOST_FILE", HYDRA_HOSTS),
];

/// Each with what follows the stand-in's path. Open MPI's daemons are told the first node's path,
/// and give up unless they find it or an alternative, though they never run either.
const SSH_VARIABLES: [(&str, &str); 5] = [
    (STAND_IN_VARIABLE, ""),
    ("OMPI_MCA_plm_rsh_agent", ":/bin/false"),
    ("PRTE_MCA_plm_ssh_agent", ":/bin/false"),
    ("HYDRA_LAUNCHER_EXEC", ""),
    ("I_MPI_HYDRA_BOOTSTRAP_EXEC", ""),
];

/// Only a job's first node knows the others, so no daemon may start another.
const SETTINGS: [(&str, &str); 7] = [
    ("OMPI_MCA_plm_rsh_no_tree_spawn", "1"),
    ("OMPI_MCA_orte_keep_fqdn_hostnames", "1"),
    ("PRTE_MCA_plm_ssh_no_tree_spawn", "1"),
    ("PRTE_MCA_prte_keep_fqdn_hostnames", "1"),
    ("HYDRA_LAUNCHER", "ssh"),
    ("I_MPI_HYDRA_BOOTSTRAP", "ssh"),
    ("I_MPI_HYDRA_BRANCH_COUNT", "0"),
];

/// Launchers race to make a shared directory, and leave theirs behind when they are killed.
const SCRATCH_VARIABLES: [&str; 3] =
    ["LOCKSTEP_TMPDIR", "OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"];

/// By these, a launcher would find the allocation that the job was submitted from, and leave ours.
const FOREIGN: [&str; 8] = [
    "LOCKSTEP_JOB",
    "PBS_ENVIRONMENT",
    "PBS_NODEFILE",
    "SLURM_JOBID",
    "SLURM_JOB_ID",
    "SLURM_JOB_NODELIST",
    "SLURM_NODELIST",
    "SLURM_STEP_ID",
];

/// Keeps MPICH's kin from binding ranks over our own pinning. MVAPICH 3 renamed its variables.
pub const NO_BINDING: [(&str, &str); 3] =
    [("I_MPI_PIN", "0"), ("MV2_ENABLE_AFFINITY", "0"), ("MVP_ENABLE_AFFINITY", "0")];

/// Whether a variable names a node's own GPUs or network ports, and so is wrong on any other.
pub fn is_device_variable(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.starts_with("SLINGSHOT_")
        || name.ends_with("_VISIBLE_DEVICES")
        || ["GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"].contains(&&*name)
}

/// Whether Slurm has set this for launchers that call `srun`, as it does from 23.11. Hydra would
/// hand the option to ssh too. See `_set_ext_launcher_hydra` in Slurm's `env.c`.
pub fn is_srun_setting(name: &OsStr, value: &OsStr) -> bool {
    match name.to_str() {
        Some("HYDRA_LAUNCHER_EXTRA_ARGS" | "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS") => {
            value.to_string_lossy().contains("--external-launcher")
        }
        Some("HYDRA_BOOTSTRAP" | "I_MPI_HYDRA_BOOTSTRAP") => value == "slurm",
        _ => false,
    }
}

pub(super) fn variables(duty: &Duty) -> BTreeMap<OsString, OsString> {
    let Duty { grant, directory, scratch, .. } = duty;
    let submitted =
        grant.script.environment.iter().map(|(name, value)| (name.0.clone(), value.0.clone()));
    let mut all: BTreeMap<OsString, OsString> = submitted.collect();
    for name in FOREIGN.into_iter().chain(LAUNCHER_VARIABLES.map(|(name, _)| name)) {
        all.remove(&OsString::from(name));
    }
    all.retain(|name, value| !is_device_variable(name) && !is_srun_setting(name, value));
    all.extend(duty.devices.iter().map(|(name, value)| (name.0.clone(), value.0.clone())));
    if let Some(library) = &duty.preload {
        // Ours comes first, since it passes calls on and other tools do not.
        let mut preload = OsString::from(library);
        preload.extend(
            all.remove(&OsString::from("LD_PRELOAD")).into_iter().flat_map(|it| [":".into(), it]),
        );
        all.insert("LD_PRELOAD".into(), preload);
    }
    let mut set = |name: &str, value: OsString| _ = all.insert(name.into(), value);
    set("LOCKSTEP_JOB_ID", grant.job.to_string().into());
    set("LOCKSTEP_NODEFILE", directory.join(NODES).into());
    set(ALLOCATION_VARIABLE, directory.join(ALLOCATION).into());
    set(SOCKET_VARIABLE, duty.shim_socket.0.clone());
    grant.allocation.shares.iter().take(1).for_each(|own| set("LOCKSTEP_NODE", (&own.node).into()));
    for (name, alternative) in SSH_VARIABLES {
        set(name, directory.join(format!("{STAND_IN_NAME}{alternative}")).into());
    }
    SCRATCH_VARIABLES.into_iter().for_each(|name| set(name, scratch.into()));
    SETTINGS.into_iter().for_each(|(name, value)| set(name, value.into()));
    if grant.allocation.shares.len() > 1 {
        LAUNCHER_VARIABLES
            .into_iter()
            .for_each(|(name, file)| set(name, directory.join(file).into()));
    }
    all
}

/// Each file's name and text. Launchers know their own node only by its `host` name.
pub(super) fn files(allocation: &Allocation, host: &str) -> [(&'static str, String); 4] {
    let list = |first: Option<&str>, separator: &str| {
        let mut text = String::new();
        for (index, share) in allocation.shares.iter().enumerate() {
            let name = first.filter(|_| index == 0).unwrap_or(&share.node);
            let _ = writeln!(text, "{name}{separator}{}", slots(allocation, share));
        }
        text
    };
    [
        (NODES, list(None, " slots=")),
        (OPEN_MPI_HOSTS, list(Some(host), " slots=")),
        (HYDRA_HOSTS, list(Some(host), ":")),
        (ALLOCATION, serde_json::to_string(allocation).unwrap_or_default()),
    ]
}

fn slots(allocation: &Allocation, share: &Share) -> usize {
    if allocation.has_ranks { share.ranks as usize } else { share.cores.len() }
}

#[cfg(test)]
mod tests {
    use lockstep_model::Core;

    use super::*;

    #[test]
    fn launchers_get_a_slot_for_each_rank_or_else_for_each_core() {
        let cores = vec![Core { index: 0, socket: 0, numa: 0, cpus: vec![0] }; 4];
        let share = |node: &str| Share { node: node.into(), ranks: 2, cores: cores.clone() };
        let mut allocation =
            Allocation { shares: vec![share("a"), share("b")], cores_per_rank: 2, has_ranks: true };
        let [nodes, open_mpi, hydra, _] = files(&allocation, "a.site").map(|(_, text)| text);
        assert_eq!(nodes, "a slots=2\nb slots=2\n");
        assert_eq!(open_mpi, "a.site slots=2\nb slots=2\n");
        assert_eq!(hydra, "a.site:2\nb:2\n");
        allocation.has_ranks = false;
        assert_eq!(files(&allocation, "a")[0].1, "a slots=4\nb slots=4\n");
    }
}
