//! Logs each job's start and end. Text that users control is quoted, so it cannot forge a log line.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_model::{JobSummary, NodeCoverage};
use lockstep_observe::JobView;
use tracing::field::display;
use tracing::{info, warn};

/// For each running job, the pids of the unobserved processes that were already logged.
#[derive(Default)]
pub struct JobLog(BTreeMap<String, BTreeSet<u32>>);

impl JobLog {
    /// Logs what has changed since the last snapshot.
    pub fn record(&mut self, jobs: &[JobView]) {
        let mut known = std::mem::take(&mut self.0);
        for job in jobs {
            let (job_id, totals) = (job.id.as_str(), &job.totals);
            let program = totals.program.as_deref();
            let logged = known.remove(job_id).unwrap_or_else(|| {
                info!(job_id, uid = job.uid, program, "job started");
                BTreeSet::new()
            });
            for process in totals.unobserved.iter().filter(|it| !logged.contains(&it.pid)) {
                let (cause, reason) = (process.cause.as_str(), process.reason.as_str());
                warn!(job_id, pid = process.pid, cause, reason, "process not observed");
            }
            if job.ended {
                let summary = JobSummary::of(totals, NodeCoverage::Local);
                let efficiency =
                    summary.efficiency.map(|it| display(format!("{:.2}", it.parallel)));
                let (ranks, exact) = (summary.ranks, summary.accuracy.is_exact());
                info!(job_id, program, ranks, efficiency, exact, "job ended");
            } else {
                self.0.insert(job.id.clone(), totals.unobserved.iter().map(|it| it.pid).collect());
            }
        }
        for job_id in known.keys() {
            info!(job_id, "job no longer observed");
        }
    }
}
