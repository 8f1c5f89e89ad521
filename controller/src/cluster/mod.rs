//! The commands by which people use a cluster.

pub mod client;
pub mod control;
pub mod jobs;
pub mod logs;
pub mod nodes;
pub mod results;
pub mod submit;
mod table;
pub mod thaw;

use lockstep_model::JobId;

fn job_id(text: &str) -> Result<JobId, &'static str> {
    text.trim().parse().map(JobId).map_err(|_| "expected a job's id, which is a number")
}
