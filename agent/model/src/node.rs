//! What only the agents of a cluster say and hear. `docs/protocol.md` gives the order of it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Answer, Bucket, Core, Description, Efficiency, Hardware, JobEnd, JobId, JobTotals, Logs, Phase,
    Query, RankTotals, Request, Response, Script, Time, ToAgent, ToController, User,
};

/// The versions of the protocol that this build speaks.
pub const PROTOCOLS: RangeInclusive<u32> = 2..=2;

/// The controller's port, where an address names none.
const DEFAULT_PORT: u16 = 7464;

/// The most cores of one node, and so the highest number of one.
const MAX_CORES: usize = 8192;

/// A controller's address, with the usual port if it has none.
pub fn with_port(address: &str) -> String {
    match address.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, DEFAULT_PORT).to_string(),
        Err(_) if address.contains(':') && !address.ends_with(']') => address.into(),
        Err(_) => format!("{address}:{DEFAULT_PORT}"),
    }
}

/// The newest version that both sides speak.
pub fn agree(theirs: &RangeInclusive<u32>) -> Result<u32, String> {
    let newest = *theirs.end().min(PROTOCOLS.end());
    (theirs.contains(&newest) && PROTOCOLS.contains(&newest)).then_some(newest).ok_or_else(|| {
        format!(
            "protocol versions {theirs:?} and {PROTOCOLS:?} do not meet; upgrade the older side"
        )
    })
}

/// An agent's first message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The versions that it speaks.
    pub protocols: RangeInclusive<u32>,
    /// Its release, for people.
    pub version: String,
    /// The node's name.
    pub name: String,
    /// Tells the same agent, come back, from another with its name.
    pub identity: String,
    /// What it offers.
    pub hardware: Hardware,
    /// The one user whose jobs it can run, unless it is root.
    pub only_user: Option<u32>,
}

impl Hello {
    /// Refuses what could not go into a host file, or would take memory without end.
    pub fn check(&self) -> Result<(), String> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let Self { name, hardware: Hardware { cores, .. }, .. } = self;
        let is_in_order = cores.is_sorted_by(|a, b| a.index < b.index);
        if !(1..=253).contains(&name.len()) || !name.bytes().all(is_plain) || name.starts_with('-')
        {
            Err(format!("{name:?} cannot name a node: use letters, digits, `.`, `_` and `-`"))
        } else if !is_in_order || cores.last().is_none_or(|last| last.index as usize >= MAX_CORES) {
            Err(format!("a node needs from 1 to {MAX_CORES} cores, in order"))
        } else {
            Ok(())
        }
    }
}

/// The answer: the version to speak, or why the agent is refused.
pub type Welcome = Result<u32, String>;

/// From an agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AgentMessage {
    /// News of its jobs.
    Fact(ToController),
    /// Asks for the controller's time.
    Ping {
        /// On the agent's clock.
        sent: Time,
        /// The most by which its idea of the controller's clock can be off.
        clock_error: Option<Duration>,
    },
    /// A request from a user of its node, with a number for the response.
    Request(u64, User, Box<Request>),
    /// The user behind that request has gone.
    Withdraw(u64),
    /// The answer to the question with this number.
    Answer(u64, Result<Answer, String>),
}

/// From the controller.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ControllerMessage {
    /// An order, with any times on the controller's clock.
    Order(ToAgent),
    /// The answer to a ping.
    Pong {
        /// As in the ping.
        sent: Time,
        /// When it arrived, on the controller's clock.
        heard: Time,
    },
    /// The response to the request with this number.
    Response(u64, Box<Response>),
    /// A question about these jobs, which the asker may see, with a number for the answer.
    Query(u64, Vec<JobId>, Query),
}

/// One node's part in a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The node.
    pub node: String,
    /// How many ranks run there.
    pub ranks: u32,
    /// Its cores.
    pub cores: Vec<Core>,
}

/// Where a job runs. Its processes find it in the file that `LOCKSTEP_ALLOCATION` names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// The first node runs the command, and lists all; any other lists only itself.
    pub shares: Vec<Share>,
    /// Cores for each rank.
    pub cores_per_rank: u32,
    /// Whether the job asked for ranks, and not only for nodes and cores.
    pub has_ranks: bool,
}

/// All that a node needs to take part in a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchRequest {
    /// The job.
    pub job: JobId,
    /// Names the controller's store, since another store gives out the same ids.
    pub cluster: u64,
    /// Random, and the same on all the job's nodes.
    pub token: u64,
    /// Whose it is.
    pub user: User,
    /// What it runs.
    pub script: Script,
    /// Set on the node that runs the command.
    pub logs: Option<Logs>,
    /// Whether an earlier attempt has written to them.
    pub is_repeat: bool,
    /// What it says of itself.
    pub description: Description,
    /// This node's share comes first.
    pub allocation: Allocation,
    /// The most memory that it may use here.
    pub memory_bytes: Option<u64>,
    /// The key by which its nodes know each other.
    pub key: String,
    /// Where its keeper listens for them. The agent sets it.
    pub address: IpAddr,
}

impl LaunchRequest {
    /// The kernel's numbers for the job's hardware threads on this node.
    pub fn cpus(&self) -> Vec<usize> {
        let own = self.allocation.shares.iter().take(1).flat_map(|share| &share.cores);
        own.flat_map(|core| &core.cpus).copied().collect()
    }
}

/// One of a job's nodes, as the others reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// Its name.
    pub node: String,
    /// Where the job's keeper listens.
    pub address: SocketAddr,
}

/// A job of which an agent has a part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InventoryEntry {
    /// The job.
    pub job: JobId,
    /// As in its [`LaunchRequest`]. `None` for a job that was found.
    pub cluster: Option<u64>,
    /// Whether it can be frozen.
    pub schedulable: bool,
    /// What it says of itself.
    pub description: Description,
}

/// The end of a node's part in a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conclusion {
    /// What was observed. Only the first node of a submitted job knows the exit.
    pub end: JobEnd,
    /// What went wrong, beyond the exit code.
    pub trouble: Option<String>,
    /// Whether the part vanished, so that even the first node does not know the exit.
    pub is_lost: bool,
}

/// An agent's news of each second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Heartbeat {
    /// Its jobs that have ranks.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub jobs: BTreeMap<JobId, Progress>,
    /// Jobs that something else started, and that have no id yet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub found: Vec<ExternalJob>,
    /// The switches since the last beat, by how many nanoseconds they were late.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<Bucket>,
}

/// The ranks of a job's latest world, in sums that add up over nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// How many are in each phase.
    pub phases: BTreeMap<Phase, u32>,
    /// Their useful seconds.
    pub useful_s: f64,
    /// The most useful seconds of any.
    pub most_useful_s: f64,
    /// The longest that any was allowed to run.
    pub most_running_s: f64,
    /// Whether any figure is estimated or incomplete.
    pub inexact: bool,
    /// How many ranks the world has on all nodes.
    pub world_size: Option<u32>,
}

impl Progress {
    /// Of one node's ranks.
    pub fn of(totals: &JobTotals) -> Self {
        let of_rank = |rank: &RankTotals| Self {
            phases: [(rank.phase, 1)].into(),
            useful_s: rank.useful_s(),
            most_useful_s: rank.useful_s(),
            most_running_s: rank.running_s(),
            inexact: !rank.exact || rank.partial || !totals.unobserved.is_empty(),
            world_size: totals.world_size,
        };
        let latest = totals.ranks.chunk_by(|a, b| a.world == b.world).next_back();
        latest.into_iter().flatten().fold(Self::default(), |sum, rank| sum.and(&of_rank(rank)))
    }

    /// With another node's ranks.
    pub fn and(mut self, other: &Self) -> Self {
        for (&phase, &ranks) in &other.phases {
            let count = self.phases.entry(phase).or_default();
            *count = count.saturating_add(ranks);
        }
        Self {
            phases: self.phases,
            useful_s: self.useful_s + other.useful_s,
            most_useful_s: self.most_useful_s.max(other.most_useful_s),
            most_running_s: self.most_running_s.max(other.most_running_s),
            inexact: self.inexact || other.inexact,
            world_size: self.world_size.max(other.world_size),
        }
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.phases.values().copied().fold(0, u32::saturating_add)
    }

    /// Whether every rank is here, with exact figures.
    pub fn is_exact(&self) -> bool {
        !self.inexact && self.world_size.is_none_or(|size| size <= self.ranks())
    }

    /// `None` until a rank has run.
    pub fn efficiency(&self) -> Option<Efficiency> {
        let ranks = f64::from(self.ranks());
        Efficiency::from_sums(
            self.useful_s,
            self.most_useful_s * ranks,
            self.most_running_s * ranks,
        )
    }
}

/// One node's part of a job that something else started.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExternalJob {
    /// The agent's name for it.
    pub local: String,
    /// The same on each of its nodes, and for no other job of its user, if its launcher allows.
    pub key: Option<String>,
    /// Its user.
    pub uid: u32,
    /// The name of its program.
    pub program: String,
    /// How many ranks it has on all nodes, if its launcher says.
    pub world_size: Option<u32>,
    /// The logical numbers of the cores on which its ranks may run.
    pub cores: Vec<u32>,
    /// For how many seconds its ranks have been observed.
    pub age_s: f64,
    /// Whether a batch system is in charge of it.
    pub is_batch: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_common_version_is_spoken() {
        assert_eq!(agree(&(1..=9)), Ok(*PROTOCOLS.end()));
        assert!(agree(&(8..=9)).is_err() && agree(&(0..=0)).is_err());
    }

    #[test]
    fn efficiency_over_nodes_is_that_of_all_ranks() {
        let rank = |mpi_s| RankTotals { wall_s: 8.0, mpi_s, exact: true, ..RankTotals::default() };
        let ranks = vec![rank(1.0), rank(4.0), rank(6.0)];
        let node = |ranks: &[RankTotals]| {
            Progress::of(&JobTotals {
                ranks: ranks.into(),
                world_size: Some(3),
                ..Default::default()
            })
        };
        assert!(!node(&ranks[..1]).is_exact());
        let both = node(&ranks[..1]).and(&node(&ranks[1..]));
        assert_eq!((both.efficiency(), both.is_exact()), (Efficiency::of(&ranks), true));
    }
}
