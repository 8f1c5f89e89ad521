//! A job as its user asks for it.

use std::os::unix::ffi::OsStringExt;

use serde::{Deserialize, Serialize};

use crate::description::Description;
use crate::ids::JobId;
use crate::os_text::OsText;
use crate::rank_launch::RankLaunch;

/// The most ranks, or nodes, of one job.
pub const MAX_RANKS: u32 = 1 << 24;
/// The most bytes in a job's name or comment.
pub const MAX_NAME_BYTES: usize = 256;
/// The most bytes in a path, or in a command as it is shown.
pub const MAX_LINE_BYTES: usize = 4096;

/// Why a submission is invalid on any cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message documents it")]
pub enum SubmissionError {
    #[error("ranks, nodes and cores must be from 1 to {MAX_RANKS}")]
    CountOutOfRange,
    #[error("{ranks} ranks cannot be spread over {nodes} nodes")]
    TooFewRanks { ranks: u32, nodes: u32 },
    #[error("{ranks} ranks do not fit on {nodes} nodes at {each} a node")]
    TooManyRanks { ranks: u32, nodes: u32, each: u32 },
    #[error("the memory must be above zero")]
    NoMemory,
    #[error("the command is empty")]
    EmptyCommand,
    #[error("the path of `lockstep` is not an absolute path")]
    BadLockstepPath,
    #[error("the {what} is longer than {limit} bytes")]
    TooLong { what: String, limit: usize },
}

/// The user that a process runs as. These ids always come from the kernel, never from a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// The user id.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
}

/// What a job needs of the cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    /// The number of MPI ranks. If it is not given, each node counts as having one.
    pub ranks: Option<u32>,
    /// The exact number of nodes. If it is not given, the job gets as few as it fits on.
    pub nodes: Option<u32>,
    /// The most ranks on one node.
    pub ranks_per_node: Option<u32>,
    /// Cores for each rank; 1 if not given.
    pub cores_per_rank: Option<u32>,
    /// The memory to reserve on each node. It is also the job's limit there.
    pub memory_bytes: Option<u64>,
    /// Whether the job takes whole nodes, and shares them with no other job.
    pub exclusive: bool,
    /// If not empty, the only nodes that the job may use.
    pub only_nodes: Vec<String>,
}

impl Needs {
    /// How many ranks there are to place.
    pub fn tasks(&self) -> u32 {
        let per_node = self.ranks_per_node.unwrap_or(1);
        self.ranks.unwrap_or(self.nodes.unwrap_or(1).saturating_mul(per_node))
    }

    /// The number of cores for each rank.
    pub fn cores_per_task(&self) -> u32 {
        self.cores_per_rank.unwrap_or(1)
    }

    /// Refuses needs that no cluster could meet.
    pub fn check(&self) -> Result<(), SubmissionError> {
        let counts = [self.ranks, self.nodes, self.ranks_per_node, self.cores_per_rank];
        if counts.into_iter().flatten().any(|count| !(1..=MAX_RANKS).contains(&count)) {
            return Err(SubmissionError::CountOutOfRange);
        }
        let tasks = self.tasks();
        match (self.nodes, self.ranks_per_node) {
            (Some(nodes), _) if nodes > tasks => {
                Err(SubmissionError::TooFewRanks { ranks: tasks, nodes })
            }
            (Some(nodes), Some(each)) if nodes.saturating_mul(each) < tasks => {
                Err(SubmissionError::TooManyRanks { ranks: tasks, nodes, each })
            }
            _ if self.memory_bytes == Some(0) => Err(SubmissionError::NoMemory),
            _ => Ok(()),
        }
    }
}

/// The command for a job's first node, and the environment of its processes on every node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Script {
    /// The program, looked up in the job's `PATH`, and its arguments.
    pub command: Vec<OsText>,
    /// The working directory.
    pub directory: OsText,
    /// The whole environment.
    pub environment: Vec<(OsText, OsText)>,
    /// The mask for new files.
    pub umask: u32,
    /// The submitter's soft resource limits.
    pub limits: Limits,
    /// The `lockstep` program, which launches the ranks and is the job's rsh agent.
    pub lockstep: OsText,
    /// Whether an earlier release queued the job, so that `lockstep` may be that release's program.
    /// A node then prefers the one that is installed beside its agent.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub predates_upgrade: bool,
    /// How to start ranks of `command`. `None` runs it once, on the first node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<RankLaunch>,
}

impl Script {
    /// Refuses a script that no node could prepare.
    pub fn check(&self) -> Result<(), SubmissionError> {
        let path = self.lockstep.as_encoded_bytes();
        if self.command.is_empty() {
            Err(SubmissionError::EmptyCommand)
        } else if !path.starts_with(b"/") || path.len() >= MAX_LINE_BYTES || path.contains(&0) {
            Err(SubmissionError::BadLockstepPath)
        } else {
            Ok(())
        }
    }
}

/// Soft resource limits. Each node caps them at its own hard limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// `ulimit -s`.
    pub stack_bytes: Option<u64>,
    /// `ulimit -n`.
    pub open_files: Option<u64>,
    /// `ulimit -c`.
    pub core_bytes: Option<u64>,
}

/// Where a job's output goes. `%j` in a path stands for its id, and `%%` for `%`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Logs {
    /// Standard output, by an absolute path.
    pub output: OsText,
    /// Standard error, if it is kept apart.
    pub error: Option<OsText>,
    /// Whether only the user may read new output files, whatever the umask.
    pub private: bool,
}

impl Logs {
    /// Expands `%j` and `%%` in the paths, for one job.
    pub fn of(&self, job: JobId) -> Self {
        let fill = |pattern: &OsText| {
            let (mut rest, mut path) = (pattern.as_encoded_bytes(), Vec::new());
            loop {
                rest = match rest {
                    [b'%', b'j', after @ ..] => {
                        path.extend(job.to_string().bytes());
                        after
                    }
                    [byte @ b'%', b'%', after @ ..] | [byte, after @ ..] => {
                        path.push(*byte);
                        after
                    }
                    [] => break OsText(OsStringExt::from_vec(path)),
                };
            }
        };
        Self { output: fill(&self.output), error: self.error.as_ref().map(fill), ..*self }
    }
}

/// A submitted job, without its [`Script`], which is large and stays on disk until it is needed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Submission {
    /// The job's name in listings.
    pub name: String,
    /// The user's command, as listings show it.
    pub command: String,
    /// The program's path, which identifies runs of the same program.
    pub program: String,
    /// The nodes, cores and memory that the job needs.
    pub needs: Needs,
    /// The time limit in seconds. Suspension and other jobs' turns do not count towards it.
    pub time_limit_s: Option<u64>,
    /// Higher goes first. Only an operator may go above 0.
    pub priority: i32,
    /// Whether the job may start again from the beginning if one of its nodes is lost.
    pub requeue: bool,
    /// Free text, which may give the job's communication class and pattern.
    pub comment: Option<String>,
    /// How the job asks to be scheduled.
    pub description: Description,
    /// Where the job's output goes.
    pub logs: Logs,
}

impl Submission {
    /// Refuses impossible needs, and texts that are too long.
    pub fn check(&self) -> Result<(), SubmissionError> {
        let texts = [
            ("name", self.name.len(), MAX_NAME_BYTES),
            ("comment", self.comment.as_ref().map_or(0, String::len), MAX_NAME_BYTES),
            ("command", self.command.len(), MAX_LINE_BYTES),
            ("program", self.program.len(), MAX_LINE_BYTES),
            ("output path", self.logs.output.len(), MAX_LINE_BYTES),
            ("error path", self.logs.error.as_ref().map_or(0, |path| path.len()), MAX_LINE_BYTES),
            ("node list", self.needs.only_nodes.iter().map(|it| it.len() + 1).sum(), 1 << 16),
        ];
        match texts.into_iter().find(|(_, length, limit)| length > limit) {
            Some((what, _, limit)) => Err(SubmissionError::TooLong { what: what.into(), limit }),
            None => self.needs.check(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_path_takes_the_id() {
        let logs = Logs { output: "/a%%j/%j-%x%".into(), ..Logs::default() };
        assert_eq!(logs.of(JobId(7)).output, "/a%j/7-%x%".into());
    }

    #[test]
    fn impossible_shapes_are_refused() {
        let check = |ranks, nodes, ranks_per_node| {
            Needs { ranks, nodes, ranks_per_node, ..Needs::default() }.check()
        };
        assert_eq!(check(Some(4), Some(2), Some(2)), Ok(()));
        assert_eq!(check(None, Some(3), None), Ok(()));
        assert_eq!(
            check(Some(1), Some(2), None).unwrap_err().to_string(),
            "1 ranks cannot be spread over 2 nodes"
        );
        assert!(check(Some(5), Some(2), Some(2)).is_err() && check(Some(0), None, None).is_err());
    }
}
