//! A process that maps MPI, from its discovery to its exit.

use std::collections::BTreeMap;
use std::mem::Discriminant;

use lockstep_model::Unobserved;
use tokio::task::AbortHandle;

use super::api::RankStage;
use super::message::ProcessKey;
use super::probe_control::ProbeControl;
use super::rank::ObservedRank;
use super::symbolize::UnnamedSites;
use crate::account::{Contribution, JobKey};
use crate::discover::{NO_CALLS, ProcessIdentity, RankClaim, Unobservable};
use crate::probe::ProbeLink;

/// By process id.
pub(super) type Processes = BTreeMap<u32, ObservedProcess>;

pub(super) struct ObservedProcess {
    pub key: ProcessKey,
    pub job: JobKey,
    pub identity: ProcessIdentity,
    pub rank: Result<ObservedRank, Unobservable>,
    /// Set if the process is observed by probes, and not by the PMPI library or by samples alone.
    pub control: Option<ProbeControl>,
    /// The last stage that was announced in a [`StageChange`](crate::StageChange).
    pub announced: Option<Discriminant<RankStage>>,
    /// Whether the process was being observed when the observer's CPU time was last charged to jobs.
    pub was_observed: bool,
    /// Set on an unobservable process when a new entry replaces it, so that it is not reported.
    pub is_superseded: bool,
    pub exit_watch: AbortHandle,
    pub _claim: RankClaim,
}

impl ObservedProcess {
    pub fn probed(&mut self) -> Option<(&mut ProbeControl, &mut ObservedRank)> {
        self.control.as_mut().zip(self.rank.as_mut().ok())
    }

    /// Gives up the process's links for good, so that the caller can drop them on a worker.
    pub fn take_links(&mut self) -> Vec<ProbeLink> {
        self.control.as_mut().map(|control| control.probes.links.take_links()).unwrap_or_default()
    }

    pub fn is_running(&self) -> bool {
        self.rank.as_ref().is_ok_and(ObservedRank::is_running)
    }

    pub fn has_finished(&self) -> bool {
        self.rank.as_ref().is_ok_and(ObservedRank::has_finished)
    }

    pub fn is_unobservable_as(&self, cause: &str) -> bool {
        self.rank.as_ref().is_err_and(|why| why.cause == cause)
    }

    /// Whether the trouble was with the process's files, which a later scan may be able to read.
    pub fn may_be_retried(&self) -> bool {
        ["stalled", "unreadable", "stripped"].iter().any(|cause| self.is_unobservable_as(cause))
    }

    pub fn stage(&self) -> RankStage {
        match &self.rank {
            Err(_) => RankStage::Gone,
            Ok(rank) if rank.has_finished() => RankStage::Finished,
            Ok(rank) if rank.has_started() => {
                RankStage::Running(rank.clock.of_rank(self.identity.rank))
            }
            Ok(rank) if rank.block().initializing.get() != 0 => RankStage::Initializing,
            Ok(_) => RankStage::Candidate,
        }
    }

    /// What the process adds to its job's totals now.
    pub fn contribution(&mut self) -> Contribution {
        self.contribute(None)
    }

    /// What the process adds to its job's totals for good. Its call sites are added to `unnamed`.
    pub fn last_contribution(&mut self, unnamed: &mut UnnamedSites) -> Contribution {
        if let Some(control) = &self.control {
            control.probes.lease().record_lost_threads();
        }
        self.contribute(Some(unnamed))
    }

    fn contribute(&mut self, last: Option<&mut UnnamedSites>) -> Contribution {
        let is_gone = last.is_some();
        let unobserved = |cause: &str, reason: &str| {
            Contribution::Unobserved(Unobserved {
                pid: self.key.pid,
                cause: cause.into(),
                reason: reason.into(),
            })
        };
        let rank = match &mut self.rank {
            Ok(rank) => rank,
            Err(_) if self.is_superseded => return Contribution::Nothing,
            Err(why) => return unobserved(why.cause, &why.reason),
        };
        if let Some(control) = &self.control {
            control.note_doubted(rank);
        }
        if rank.is_unprobed {
            // Only samples can show that the rank has started.
            rank.advance();
        }
        let is_initializing = rank.block().initializing.get() != 0;
        if rank.has_started() || (is_initializing && !is_gone) {
            rank.advance();
            if is_gone || rank.has_finished() {
                rank.settle();
            }
            let totals = match last {
                Some(unnamed) => rank.final_totals(&self.identity, unnamed),
                None => rank.totals(),
            };
            let mpi_version = rank.sampler().and_then(|sampler| sampler.mpi_version());
            Contribution::Rank(rank.counters().route(), mpi_version, totals)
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

impl Drop for ObservedProcess {
    fn drop(&mut self) {
        self.exit_watch.abort();
    }
}
