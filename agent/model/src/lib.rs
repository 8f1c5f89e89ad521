//! The data that Lockstep's programs share: ids, totals, verdicts and messages. No I/O.

mod accuracy;
mod activity;
mod description;
mod detail;
mod dialect;
mod efficiency;
mod freezer;
mod hardware;
mod ids;
mod location;
pub mod look;
mod merge;
mod messages;
mod node;
mod os_text;
mod question;
mod requests;
mod submission;
mod summary;
mod sums;
mod time;
mod timeline;
mod totals;
pub mod verdict;

pub use accuracy::Accuracy;
pub use activity::{JobUsage, SharingTotals, UsageSample};
pub use description::{Description, StopWith};
pub use detail::{CallSite, Flow, PeerTraffic, PhaseSeries, Traffic};
pub use dialect::{Dialect, RankFile, RankFileFormat};
pub use efficiency::Efficiency;
pub use freezer::FreezerKind;
pub use hardware::{Core, Hardware};
pub use ids::JobId;
pub use location::Location;
pub use messages::{Exit, JobEnd, Launch, Plan, Plans, Slot, ToAgent, ToController, Turn};
pub use node::{
    AgentMessage, Allocation, Conclusion, ControllerMessage, ExternalJob, Heartbeat, Hello,
    InventoryEntry, LaunchRequest, PROTOCOLS, Peer, Progress, Share, Welcome, agree, with_port,
};
pub use os_text::OsText;
pub use question::{Answer, LiveJob, Query};
pub use requests::{
    Act, Envelope, JobDetail, JobInfo, JobState, Listing, NodeInfo, NodeState, Reply, Request,
    Response, Results, Selection,
};
pub use submission::{
    Limits, Logs, MAX_LINE_BYTES, MAX_NAME_BYTES, MAX_RANKS, Needs, Script, Submission, User,
};
pub use summary::{JobSummary, NodeCoverage, Straggler};
pub use sums::{CallSum, FunctionSum, TimeShares, TimeSum};
pub use time::Time;
pub use timeline::{Span, Timeline, Track};
pub use totals::{
    Bucket, CallTotals, JobTotals, KindHistograms, Phase, RankTotals, Route, Unobserved,
};
