//! The data that Lockstep's programs share: ids, totals, verdicts and messages. No I/O.

mod accuracy;
mod core_time;
mod description;
mod detail;
mod dialect;
mod efficiency;
mod freezer;
mod hang;
mod hardware;
mod history;
mod ids;
pub mod inspection;
mod job_cores;
mod job_result;
mod launch_request;
mod lending;
mod location;
mod map_rules;
mod merge;
mod os_text;
mod plan;
mod progress;
mod protocol;
mod quantity;
mod rank_launch;
mod raw_json;
mod restart;
mod sharing_event;
mod submission;
mod summary;
mod sums;
mod time;
mod timeline;
mod totals;
mod usage;
pub mod verdict;
mod worlds;

pub use accuracy::Accuracy;
pub use core_time::{CoreTime, TimePart};
pub use description::{Description, StopWith};
pub use detail::{
    CallSite, FileBytes, Flow, FunctionTime, PeerTraffic, PhaseSeries, Threading, Traffic,
};
pub use dialect::{Dialect, RankFile, RankFileFormat};
pub use efficiency::{Efficiency, serial_idle_s};
pub use freezer::FreezerKind;
pub use hang::{DeadlockSteps, DeadlockWatch, NodeActivity};
pub use hardware::{Core, Hardware};
pub use history::{Grouping, History, HistoryRequest, HistoryRow};
pub use ids::{JobId, OWN_PREFIX, SLURM_PREFIX};
pub use job_cores::{Hotspot, JobCores};
pub use job_result::{Exit, JobResult};
pub use launch_request::{Allocation, LaunchRequest, Peer, Share};
pub use lending::Lending;
pub use location::Location;
pub use map_rules::{BindTo, Level, MapBy, MapPolicy, MapRules};
pub use os_text::OsText;
pub use plan::{Plan, Plans, Slot, Turn};
pub use progress::Progress;
pub use protocol::*;
pub use quantity::Quantity;
pub use rank_launch::{JobMapping, RankLaunch, TrafficSource};
pub use raw_json::RawJson;
pub use sharing_event::SharingEvent;
pub use submission::{
    Limits, Logs, MAX_LINE_BYTES, MAX_NAME_BYTES, MAX_RANKS, Needs, Script, Submission,
    SubmissionError, User,
};
pub use summary::{JobSummary, NodeCoverage, Straggler};
pub use sums::{CallSum, FunctionSum, LARGE_UNKNOWN, TimeSum};
pub use time::Time;
pub use timeline::{Span, Timeline, Track};
pub use totals::{
    Bucket, CallTotals, JobTotals, KindHistograms, Phase, RankTotals, Route, Unobserved,
    WithoutProbes, WorldName,
};
pub use usage::{JobUsage, SharedMemory, SharingTotals, UsageSample};
pub use worlds::families;
