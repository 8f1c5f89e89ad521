//! A job's id as an argument.

use lockstep_model::JobId;

pub fn job_id(text: &str) -> Result<JobId, &'static str> {
    text.trim().parse().map(JobId).map_err(|_| "expected a job's id, which is a number")
}
