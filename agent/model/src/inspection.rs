//! What a look at a running job found. Agents state these facts; [`HangDiagnosis`](crate::verdict::HangDiagnosis) judges.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::Location;

/// What a rank did all through a look.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitState {
    /// It was in one MPI call, which did not return.
    Blocked,
    /// It spent most of its time in tests and probes, and was seen in no other call.
    Polling,
    /// Its MPI calls returned.
    Progressing,
    /// It ran outside MPI.
    Computing,
    /// It slept outside MPI.
    Asleep,
    /// It waited for a disk or a file server, outside MPI.
    InIo,
    /// A signal or a debugger had stopped it.
    Stopped,
    /// Lockstep had frozen it.
    Frozen,
    /// Something else had frozen its cgroup.
    FrozenByOther,
    /// It was in `MPI_Init`.
    Starting,
    /// It was in or past `MPI_Finalize`.
    Finalized,
    /// It had ended without `MPI_Finalize`.
    Died,
    /// It could not be seen.
    #[default]
    Unknown,
}

/// The other end of a send or a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitPeer {
    /// A rank in `MPI_COMM_WORLD`.
    Rank(u32),
    /// A rank in a communicator whose members are not known.
    Untranslated(u32),
    /// `MPI_ANY_SOURCE`.
    Any,
    /// The argument is no longer in the process.
    Unknown,
}

/// One direction of a point-to-point call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PeerAndTag {
    /// Whom it is to or from.
    pub peer: WaitPeer,
    /// `None` for `MPI_ANY_TAG`, and where it is not known.
    pub tag: Option<u32>,
}

/// The ranks that a call is made among.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Communicator {
    /// `MPI_COMM_WORLD`.
    World,
    /// Another that holds all its ranks.
    Everyone,
    /// These ranks of the world.
    Members(Vec<u32>),
    /// The call names none, or its members are not known.
    #[default]
    Unknown,
}

/// How a collective call depends on the others who must make it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Collective {
    /// Nobody leaves before all have arrived.
    Synchronising,
    /// Some may have come and gone.
    Loose,
}

/// The arguments of a blocked call. What was not read from the rank is left unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wait {
    /// Where it is made.
    pub communicator: Communicator,
    /// Set if it sends to one rank.
    pub to: Option<PeerAndTag>,
    /// Set if it receives from one rank.
    pub from: Option<PeerAndTag>,
    /// Set if it is collective.
    pub collective: Option<Collective>,
    /// The root of a collective, as its communicator numbers it.
    pub root: Option<u32>,
    /// The most that it exchanges with one peer.
    pub bytes: Option<u64>,
}

/// One rank in a [`Inspection`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankInspection {
    /// The rank in `MPI_COMM_WORLD`.
    pub rank: u32,
    /// Which of the job's running MPI worlds it is in.
    pub world: u32,
    /// That world's size, if the launcher gave it.
    pub world_size: Option<u32>,
    /// The machine's name.
    pub host: String,
    /// The process on that machine.
    pub pid: u32,
    /// What it did.
    #[serde(rename = "stance")]
    pub state: WaitState,
    /// The MPI function that it is in, or was in most often.
    pub function: Option<String>,
    /// Set if it is blocked.
    pub wait: Option<Wait>,
    /// For how long it has been in that call or outside MPI, without frozen time.
    pub for_s: f64,
    /// Whether the start of that was seen. If not, `for_s` is a lower bound.
    pub is_timed: bool,
    /// The share of its samples that were in MPI, if there were enough.
    pub mpi_share: Option<f64>,
    /// The program's innermost frames.
    pub frames: Vec<Location>,
    /// Whether it has another thread that may yet call MPI.
    pub has_other_threads: bool,
    /// Why it could not be seen.
    pub obstacle: Option<String>,
}

/// A job's ranks on one or more machines, watched at the same time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inspection {
    /// The name of the ranks' program.
    pub program: Option<String>,
    /// How long they were watched.
    pub watched_s: f64,
    /// In no order.
    pub ranks: Vec<RankInspection>,
}

impl Inspection {
    /// Joins what each of a job's machines saw.
    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts: Vec<Self> = parts.into_iter().filter(|part| !part.ranks.is_empty()).collect();
        let has_worlds = |part: &Self| {
            let ranks: BTreeSet<u32> = part.ranks.iter().map(|rank| rank.rank).collect();
            ranks.len() < part.ranks.len() || part.ranks.iter().any(|rank| rank.world > 0)
        };
        let numbers: Vec<u32> = parts.iter().flat_map(|it| &it.ranks).map(|it| it.rank).collect();
        // Each machine numbers worlds by itself, so ranks of several cannot be matched up.
        let is_ambiguous = parts.len() > 1
            && (parts.iter().any(has_worlds)
                || numbers.iter().collect::<BTreeSet<_>>().len() < numbers.len());
        let mut whole = Self::default();
        let mut worlds = 0;
        for mut part in parts {
            if is_ambiguous {
                for rank in &mut part.ranks {
                    rank.world = rank.world.saturating_add(worlds);
                }
                worlds = part.ranks.iter().map(|it| it.world.saturating_add(1)).fold(0, u32::max);
            }
            whole.program = whole.program.or(part.program);
            whole.watched_s = whole.watched_s.max(part.watched_s);
            whole.ranks.append(&mut part.ranks);
        }
        whole
    }
}
