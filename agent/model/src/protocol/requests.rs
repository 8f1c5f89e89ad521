//! What people ask of a daemon on their own machine: one request and one response a connection.

use serde::{Deserialize, Serialize};

use super::errors::RequestError;
use super::listing::{JobInfo, Listing, NodeInfo};
use super::queries::{NodeAnswers, Query};
use super::version::PROTOCOL;
use crate::{JobId, RawJson, Script, Submission};

/// A request, with the version of the protocol that it is written in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    /// The sender's [`PROTOCOL`].
    pub protocol: u32,
    /// The request.
    pub request: Request,
}

impl From<Request> for Envelope {
    fn from(request: Request) -> Self {
        Self { protocol: PROTOCOL, request }
    }
}

/// A request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Queue a job. The reply comes once it is on disk.
    Submit(Box<Submission>, Box<Script>),
    /// List jobs.
    Jobs(Selection),
    /// Describe one of the caller's jobs.
    Job(JobId),
    /// The same, once it has ended.
    Wait(JobId),
    /// Do something to a job.
    Act(JobId, Act),
    /// The report of one of the caller's jobs, with the figures so far if it still runs.
    Report(JobId),
    /// List the nodes.
    Nodes,
    /// Give these nodes no new jobs, for this reason; with no reason, let them have jobs again.
    Drain(Vec<String>, Option<String>),
    /// Ask the agents about the caller's jobs, or about those that go by this name.
    Query(Option<String>, Query),
    /// Remove nodes that have gone for good.
    Remove(Vec<String>),
}

/// What can be done to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Act {
    /// End it.
    Cancel,
    /// Freeze it until it is resumed.
    Suspend,
    /// Undo that.
    Resume,
    /// Put a job that something else started under the scheduler.
    Adopt,
}

/// Which jobs to list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Selection {
    /// If not empty, only these, whatever their state.
    pub ids: Vec<JobId>,
    /// Only this user's.
    pub uid: Option<u32>,
    /// Whether to list those that have ended too.
    pub ended: bool,
    /// The most to list.
    pub limit: usize,
}

/// A reply, or the reason for refusing, for people.
pub type Response = Result<Reply, RequestError>;

/// What a request yields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// It has been done.
    Done,
    /// One job.
    Job(Box<JobInfo>),
    /// Jobs.
    Jobs(Listing),
    /// A job's report, in the public JSON that `docs/report.md` describes.
    Report(RawJson),
    /// The nodes.
    Nodes(Vec<NodeInfo>),
    /// Each node's answer, by its name.
    Answers(NodeAnswers),
}
