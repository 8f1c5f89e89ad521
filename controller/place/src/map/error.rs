//! Why a job cannot be mapped.

use super::MapPolicy;
use super::limits::{MAX_CORES_IN_ALL, MAX_MAPPED_RANKS};

/// Why a job cannot be mapped. A `program` field holds the program's name, or else its position in
/// the job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum MapError {
    #[error(
        "{program} wants {wanted} ranks, but there are free slots for {room}; \
         --oversubscribe allows more"
    )]
    NoSlots { program: String, wanted: u32, room: u64 },
    #[error("{program} wants {wanted} ranks, but max_slots leaves room for {room}")]
    HardLimit { program: String, wanted: u32, room: u64 },
    #[error("each of the job's {programs} programs needs its own -n, and {program} has none")]
    NoCount { program: String, programs: usize },
    #[error("mapping by {policy} gives no number of ranks: add -n")]
    PolicyNeedsCount { policy: MapPolicy },
    #[error(
        "{per_node} ranks per node are more than the {average} slots that a node has on average"
    )]
    AboveAverage { per_node: u32, average: u64 },
    #[error(
        "{program} wants {wanted} ranks, but {policy} gives {most} on {nodes} nodes \
         with {slots} slots"
    )]
    BeyondPattern {
        program: String,
        wanted: u32,
        policy: MapPolicy,
        most: u64,
        nodes: usize,
        slots: u64,
    },
    #[error("no host is left for {program}")]
    NoHosts { program: String },
    #[error("the hosts of {program} have no slots")]
    NoRanks { program: String },
    #[error("{program} asks for the host {host}, which is not among the job's")]
    UnknownHost { program: String, host: String },
    #[error("the starting host, {host}, is not in the topology")]
    NotInTopology { host: String },
    #[error(
        "rank {rank} would have to share a core, since {host} is taken to have {cores} \
         in {sockets} socket(s); describe the host, bind more loosely, or add --oversubscribe"
    )]
    NoCore { rank: usize, host: String, cores: usize, sockets: usize },
    #[error("a rank needs {wanted} cores, but one {level} of {host} has {cores}")]
    NarrowDomain { wanted: u32, level: super::Level, host: String, cores: usize },
    #[error("a job may have at most {MAX_MAPPED_RANKS} ranks")]
    TooManyRanks,
    #[error("the traffic was measured on {measured} ranks, but the job has {mapped}")]
    OtherSize { measured: u32, mapped: usize },
    #[error("mapping by traffic moves ranks among all hosts, so no program may have its own list")]
    TrafficWithOwnHosts,
    #[error(
        "srun binds the same way on every host, but {first} and {second} differ; \
         use --bind-to none"
    )]
    UnevenBinding { first: String, second: String },
    #[error("the hosts have {cores} cores, and binding or ppr takes at most {MAX_CORES_IN_ALL}")]
    TooManyCores { cores: usize },
}
