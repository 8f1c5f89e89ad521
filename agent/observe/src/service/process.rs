//! A process that maps MPI, from its discovery to its exit.

use lockstep_model::Unobserved;
use tokio::task::AbortHandle;

use crate::account::detail::UnnamedSites;
use crate::account::jobs::{Contribution, JobKey, NO_CALLS};
use crate::account::rank::Rank;
use crate::counters::clock::Source;
use crate::discover::identity::ProcessIdentity;
use crate::discover::ownership::RankClaim;
use crate::discover::scan::Unobservable;
use crate::service::api::RankStage;
use crate::service::probe_control::Probing;

pub(crate) struct Process {
    /// Tells it from an earlier process with its id, whose tasks may still report.
    pub serial: u64,
    pub pid: u32,
    pub job: JobKey,
    pub identity: ProcessIdentity,
    pub rank: Result<Rank, Unobservable>,
    /// Set on the eBPF route.
    pub probing: Option<Probing>,
    /// The last stage that was announced.
    pub announced: Option<std::mem::Discriminant<RankStage>>,
    /// Whether it was running when our processor time was last divided.
    pub was_running: bool,
    /// Whether it was refused and has become observable since.
    pub is_superseded: bool,
    pub exit_watch: AbortHandle,
    pub _claim: RankClaim,
}

impl Process {
    pub fn probed(&mut self) -> Option<(&mut Probing, &mut Rank)> {
        self.probing.as_mut().zip(self.rank.as_mut().ok())
    }

    pub fn is_running(&self) -> bool {
        self.rank.as_ref().is_ok_and(Rank::is_running)
    }

    pub fn is_refused_as(&self, cause: &str) -> bool {
        self.rank.as_ref().is_err_and(|refusal| refusal.cause == cause)
    }

    /// Whether it was refused over its files, which a later survey may find readable.
    pub fn may_be_retried(&self) -> bool {
        ["stalled", "unreadable", "stripped"].iter().any(|cause| self.is_refused_as(cause))
    }

    pub fn stage(&self) -> RankStage {
        match &self.rank {
            Err(_) => RankStage::Gone,
            Ok(rank) if rank.has_finished() => RankStage::Finished,
            Ok(rank) if rank.has_started() => RankStage::Running(rank.clock.clone()),
            Ok(rank) if rank.block().initializing.get() != 0 => RankStage::Initializing,
            Ok(_) => RankStage::Candidate,
        }
    }

    /// What it adds to its job now.
    pub fn contribution(&mut self) -> Contribution {
        self.contribute(None)
    }

    /// What it leaves to its job. Its call sites are noted in `unnamed`.
    pub fn last_contribution(&mut self, unnamed: &mut UnnamedSites) -> Contribution {
        if let Ok(Source::Probes(lease)) = self.rank.as_ref().map(|rank| rank.clock.source()) {
            lease.record_lost_threads();
        }
        self.contribute(Some(unnamed))
    }

    fn contribute(&mut self, last: Option<&mut UnnamedSites>) -> Contribution {
        let is_gone = last.is_some();
        let unobserved = |cause: &str, reason: &str| {
            Contribution::Unobserved(Unobserved {
                pid: self.pid,
                cause: cause.into(),
                reason: reason.into(),
            })
        };
        let rank = match &mut self.rank {
            Ok(rank) => rank,
            Err(_) if self.is_superseded => return Contribution::Nothing,
            Err(refusal) => return unobserved(refusal.cause, &refusal.reason),
        };
        let is_initializing = rank.block().initializing.get() != 0;
        if rank.has_started() || (is_initializing && !is_gone) {
            rank.advance();
            if is_gone || rank.has_finished() {
                rank.settle();
            }
            let totals = match last {
                Some(unnamed) => rank.final_totals(&self.identity, unnamed),
                None => rank.totals(false),
            };
            Contribution::Rank(rank.route(), totals)
        } else if is_initializing {
            unobserved("init_failed", "it ended inside MPI_Init")
        } else if is_gone && rank.has_finished() {
            unobserved("too_late", "it reached MPI_Finalize before any other call was seen")
        } else if is_gone && self.identity.rank.is_some() {
            unobserved(NO_CALLS, "it has an MPI library, but no call of it was seen")
        } else {
            Contribution::Nothing
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.exit_watch.abort();
    }
}
