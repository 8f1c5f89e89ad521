//! A job's command, its environment variables, and the files that list its nodes. Pure.

use std::collections::BTreeMap;
use std::ffi::OsString;

use lockstep_abi::shim::SOCKET_VARIABLE;
use lockstep_launcher::job_environment::{self, names_host_file};
use lockstep_launcher::variables::{is_srun_setting, names_allocation, names_devices};
use lockstep_model::{Allocation, Script, Share};
use lockstep_observe::JOB_VARIABLE;

use super::job_spec::JobSpec;

/// `lockstep` acts as the rsh agent when it is run by this name.
pub const RSH_AGENT_NAME: &str = "lockstep-rsh";
/// Names the file with the job's [`Allocation`], as JSON.
pub const ALLOCATION_VARIABLE: &str = "LOCKSTEP_ALLOCATION";
/// Names the job's own temporary directory.
pub const SCRATCH_VARIABLE: &str = "LOCKSTEP_TMPDIR";
/// The hidden command of `lockstep` that starts a job's ranks. It takes the file with the job's
/// [`RankLaunch`](lockstep_model::RankLaunch), then `--` and the job's command.
pub const LAUNCH_COMMAND: &str = "launch";
pub(super) const LAUNCH_FILE: &str = "launch.json";
pub(super) const RSH_AGENT_VARIABLE: &str = "LOCKSTEP_RSH";

const NODES: &str = "nodes";
const ALLOCATION: &str = "allocation.json";

/// The command that runs on the job's first node.
pub(super) fn command(JobSpec { request, directory, .. }: &JobSpec) -> Vec<OsString> {
    let Script { command, lockstep, launch, .. } = &request.script;
    let mut words = Vec::new();
    if launch.is_some() {
        let file = directory.join(LAUNCH_FILE);
        words = vec![lockstep.0.clone(), LAUNCH_COMMAND.into(), file.into(), "--".into()];
    }
    words.extend(command.iter().map(|word| word.0.clone()));
    words
}

pub(super) fn variables(spec: &JobSpec) -> BTreeMap<OsString, OsString> {
    let JobSpec { request, directory, scratch, .. } = spec;
    let submitted =
        request.script.environment.iter().map(|(name, value)| (name.0.clone(), value.0.clone()));
    let mut all: BTreeMap<OsString, OsString> = submitted.collect();
    // These describe where the job was submitted from. With them, a launcher would leave our nodes.
    all.retain(|name, value| {
        !(name == JOB_VARIABLE
            || names_allocation(name)
            || names_host_file(name)
            || names_devices(name)
            || is_srun_setting(name, value))
    });
    all.extend(spec.devices.iter().map(|(name, value)| (name.0.clone(), value.0.clone())));
    if let Some(library) = &spec.preload {
        // Our library comes first: it passes each call on to the next, which other PMPI tools do not.
        let mut preload = OsString::from(library);
        preload.extend(
            all.remove(&OsString::from("LD_PRELOAD")).into_iter().flat_map(|it| [":".into(), it]),
        );
        all.insert("LD_PRELOAD".into(), preload);
    }
    let mut set = |name: &str, value: OsString| {
        all.insert(name.into(), value);
    };
    set("LOCKSTEP_JOB_ID", request.job.to_string().into());
    set("LOCKSTEP_NODEFILE", directory.join(NODES).into());
    set(ALLOCATION_VARIABLE, directory.join(ALLOCATION).into());
    set(SOCKET_VARIABLE, spec.shim_socket.0.clone());
    if let Some(own) = request.allocation.shares.first() {
        set("LOCKSTEP_NODE", (&own.node).into());
    }
    let rsh_agent = directory.join(RSH_AGENT_NAME);
    set(RSH_AGENT_VARIABLE, rsh_agent.clone().into());
    set(SCRATCH_VARIABLE, scratch.into());
    let host_files_in = (request.allocation.shares.len() > 1).then_some(directory.as_path());
    for (name, value) in job_environment::variables(&rsh_agent, scratch, host_files_in) {
        set(name, value);
    }
    all
}

/// The name and text of each file that lists the job's nodes. `host` is this node's host name.
pub(super) fn files(allocation: &Allocation, host: &str) -> [(&'static str, String); 4] {
    let mut nodes: Vec<_> =
        allocation.shares.iter().map(|share| (&*share.node, slots(allocation, share))).collect();
    let node_file = job_environment::open_mpi_host_file(&nodes);
    // A launcher recognises its own node only by the host name.
    if let Some((name, _)) = nodes.first_mut() {
        *name = host;
    }
    let [open_mpi, hydra] = job_environment::host_files(&nodes);
    let json = serde_json::to_string(allocation).unwrap_or_default();
    [(NODES, node_file), open_mpi, hydra, (ALLOCATION, json)]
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
