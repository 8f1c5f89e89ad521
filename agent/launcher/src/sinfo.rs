//! Asks Slurm about its network, and about what the nodes of a partition are doing.

use std::collections::BTreeSet;
use std::io;

use lockstep_text::units::slurm_seconds;

use crate::squeue::{answer_of, slurm_command};

/// The text of `scontrol show topology`. `None` if Slurm has no topology plugin.
pub fn topology() -> io::Result<Option<String>> {
    let mut scontrol = slurm_command("scontrol");
    scontrol.args(["show", "topology"]);
    Ok(Some(answer_of(scontrol)?).filter(|text| text.contains('=')))
}

/// The host lists of the reservations that begin before this Unix time.
pub fn reserved_before(time: u64) -> io::Result<Vec<String>> {
    let mut scontrol = slurm_command("scontrol");
    scontrol.args(["show", "reservation", "--oneliner"]).env("SLURM_TIME_FORMAT", "%s");
    let nodes = |line: &str| {
        let field = |name| line.split(' ').find_map(|it| it.strip_prefix(name));
        field("StartTime=")?.parse().ok().filter(|&start: &u64| start < time)?;
        field("Nodes=").filter(|it| !["", "(null)"].contains(it)).map(String::from)
    };
    Ok(answer_of(scontrol)?.lines().filter_map(nodes).collect())
}

/// The nodes of a cluster, as a job of one partition finds them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PartitionState {
    /// The partition's name.
    pub name: String,
    /// The nodes of all partitions.
    pub all_nodes: BTreeSet<String>,
    /// The partition's nodes.
    pub nodes: BTreeSet<String>,
    /// Those on which a job could start at once.
    pub idle: BTreeSet<String>,
    /// Whether the partition starts jobs.
    pub is_up: bool,
    /// The longest time limit that a job can have, in seconds, if there is one.
    pub time_limit: Option<u64>,
    /// The host lists of the running jobs that have several nodes.
    pub spread_jobs: Vec<String>,
    /// How many of the partition's jobs wait for nodes.
    pub queued: usize,
}

impl PartitionState {
    /// Asks `sinfo` and `squeue` about this partition, or else the default one.
    pub fn read(partition: Option<&str>) -> io::Result<Self> {
        let (mut sinfo, mut squeue) = (slurm_command("sinfo"), slurm_command("squeue"));
        sinfo.args(["--noheader", "--all", "--Node", "--format=%N|%P|%a|%l|%T"]);
        squeue.args(["--noheader", "--all", "--states=RUNNING,PENDING", "--format=%T|%P|%D|%N|%r"]);
        Self::parse(partition, &answer_of(sinfo)?, &answer_of(squeue)?).map_err(io::Error::other)
    }

    fn parse(wanted: Option<&str>, sinfo: &str, squeue: &str) -> Result<Self, String> {
        let (mut state, mut partitions) = (Self::default(), BTreeSet::new());
        for [node, partition, availability, limit, condition] in rows(sinfo) {
            let name = partition.trim_end_matches('*');
            partitions.insert(name);
            state.all_nodes.insert(node.into());
            if wanted.map_or(name != partition, |wanted| wanted == name) {
                state.name = name.into();
                state.is_up = availability == "up";
                state.time_limit = slurm_seconds(limit).map(|it| it as u64);
                state.nodes.insert(node.into());
                // A mark after the word means that the node is powered down, or does not respond.
                state.idle.extend((state.is_up && condition == "idle").then(|| node.into()));
            }
        }
        if state.nodes.is_empty() {
            let which = wanted.map_or("default partition".into(), |it| format!("partition {it:?}"));
            return Err(format!(
                "Slurm has no {which}; it has {}",
                Vec::from_iter(partitions).join(", ")
            ));
        }
        for [condition, partitions, size, nodes, reason] in rows(squeue) {
            if condition == "RUNNING" {
                state.spread_jobs.extend((size != "1").then(|| nodes.into()));
            } else if ["Resources", "Priority", "None"].contains(&reason) {
                state.queued += usize::from(partitions.split(',').any(|it| it == state.name));
            }
        }
        Ok(state)
    }
}

fn rows<const N: usize>(output: &str) -> impl Iterator<Item = [&str; N]> {
    output.lines().filter_map(|line| Vec::from_iter(line.trim().splitn(N, '|')).try_into().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SINFO: &str = "n1|cpu*|up|2:00:00|idle\nn2|cpu*|up|2:00:00|idle~\nn3|cpu*|up|2:00:00|mixed\nn4|cpu*|up|2:00:00|planned\n\
        n1|old|down|2:00:00|idle\ng1|gpu|up|2:00:00|idle\n";

    #[test]
    fn only_nodes_that_could_start_a_job_at_once_are_idle() {
        let squeue = "RUNNING|cpu|2|n[3,9]|None\nRUNNING|cpu|1|n3|None\nPENDING|gpu,cpu|4||Priority\n\
            PENDING|cpu|4||Dependency\nPENDING|gpu|1||Resources\n";
        let state = PartitionState::parse(None, SINFO, squeue).unwrap();
        assert_eq!((&*state.name, state.nodes.len(), state.all_nodes.len()), ("cpu", 4, 5));
        assert_eq!(state.time_limit, Some(7200));
        assert_eq!(
            (state.idle, state.spread_jobs, state.queued),
            (["n1".into()].into(), vec!["n[3,9]".into()], 1)
        );
        assert!(PartitionState::parse(Some("old"), SINFO, "").unwrap().idle.is_empty());
        let error = PartitionState::parse(Some("cpus"), SINFO, "").unwrap_err();
        assert_eq!(error, "Slurm has no partition \"cpus\"; it has cpu, gpu, old");
    }
}
