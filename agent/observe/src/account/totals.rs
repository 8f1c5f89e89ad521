//! Writes a rank's account out as [`RankTotals`].

use std::collections::BTreeMap;

use lockstep_abi::{Addressee, BUCKETS, Function};
use lockstep_model::{Accuracy, Bucket, CallTotals, KindHistograms, RankTotals};

use super::rank::RankAccount;
use super::thread::FunctionAccount;
use crate::reading::{CallHistograms, RankStatus, RecordingCost, ThreadTables};

impl RankAccount {
    /// The totals as of the latest reading. The rank's number, world and host are left for
    /// [`JobAccounts`](super::JobAccounts) to fill in.
    pub fn totals(&self, status: &RankStatus) -> RankTotals {
        let functions = self.functions();
        let recording_ns = match status.cost {
            RecordingCost::TotalNs(total_ns) => total_ns,
            RecordingCost::PerCallPs(cost_ps) => {
                let calls: f64 = functions.values().map(|entry| entry.seen.calls as f64).sum();
                calls * cost_ps as f64 / 1e3
            }
        };
        let mut histograms = self.ended.histograms.clone();
        histograms.merge(&status.histograms);
        let calls = self.calls(&functions, status);
        let running_ns = self.running_ns();
        let mpi_ns = self.mpi_time.total_ns.min(running_ns);
        RankTotals {
            pid: status.pid,
            phase: status.phase,
            wall_s: seconds(running_ns.saturating_add(self.clock.frozen_ns)),
            mpi_s: seconds(mpi_ns),
            frozen_s: seconds(self.clock.frozen_ns),
            parked_s: seconds(self.clock.parked_ns.min(mpi_ns)),
            overhead_s: (recording_ns / 1e9 + seconds(self.sampling_ns)).min(seconds(running_ns)),
            exact: self.is_whole(status)
                && !self.clock.disturbed
                && self.uncounted.is_empty()
                && calls.values().all(|call| call.exact),
            partial: self.is_partial(status),
            finalized: status.finalized,
            calls: calls.into_iter().map(|(function, call)| (function.to_string(), call)).collect(),
            histograms: named_histograms(histograms),
            cpus: status.cpus.clone(),
            runqueue_s: status.queued_ns.map(|queued_ns| seconds(queued_ns.min(running_ns))),
            ..RankTotals::default()
        }
    }

    /// The last totals, with the traffic, call sites and phases that cost too much for every
    /// snapshot. Each call site's `offset` is still an address in the process.
    ///
    /// `tables` are those of the live threads, by index. `world_rank` translates a receiver to its
    /// rank in `MPI_COMM_WORLD`.
    pub fn final_totals(
        &self,
        status: &RankStatus,
        tables: &[(u32, ThreadTables)],
        start_unix_s: f64,
        world_rank: impl Fn(Addressee) -> Option<u32>,
    ) -> RankTotals {
        let (totals, calls) = (self.totals(status), self.calls(&self.functions(), status));
        let (mut messages, mut sites) = (self.ended.messages.clone(), self.ended.sites.clone());
        for (index, tables) in tables {
            if let Some(thread) = self.threads.get(index) {
                messages.add(tables, thread);
                sites.add(tables, thread, self.clock.now);
            }
        }
        let is_whole = self.is_whole(status);
        let misses_sends = self.uncounted.iter().any(Function::sends_messages);
        let mut call_sites = sites.report(&calls);
        if !is_whole {
            for site in &mut call_sites {
                site.accuracy = Accuracy::Incomplete;
            }
        }
        let accuracy = match totals.exact {
            _ if !is_whole => Accuracy::Incomplete,
            true => Accuracy::Exact,
            false => Accuracy::Estimated,
        };
        RankTotals {
            traffic: Some(messages.report(&calls, is_whole && !misses_sends, world_rank)),
            call_sites,
            phases: Some(self.phases.report(start_unix_s, accuracy)),
            ..totals
        }
    }

    /// Whether observing began after `MPI_Init`.
    fn is_partial(&self, status: &RankStatus) -> bool {
        self.attached_late || status.missed_init
    }

    /// Whether every thread was observed from the start.
    fn is_whole(&self, status: &RankStatus) -> bool {
        !self.is_partial(status) && !status.has_unrecorded_calls
    }

    /// Each function's totals over all threads, live or ended.
    fn functions(&self) -> BTreeMap<Function, FunctionAccount> {
        let mut sums = self.ended.functions.clone();
        for thread in self.threads.values() {
            thread.merge_into(&mut sums);
        }
        sums
    }

    fn calls(
        &self,
        functions: &BTreeMap<Function, FunctionAccount>,
        status: &RankStatus,
    ) -> BTreeMap<Function, CallTotals> {
        let is_whole = self.is_whole(status);
        let totals = |(&function, entry): (&Function, &FunctionAccount)| {
            let seen = entry.seen;
            let is_counted = is_whole && !self.uncounted.contains(function);
            let is_pending = seen.in_progress && !status.is_gone && !status.finalized;
            let is_sized = seen.sized.saturating_add(is_pending.into()) >= seen.calls;
            // A call that is still open at `MPI_Finalize` ended in a jump that no probe saw.
            let is_timed =
                !entry.estimated && seen.untimed == 0 && !(status.finalized && seen.in_progress);
            let at_least = !is_counted || entry.is_lower_bound();
            let unseen = entry.unseen.amount(at_least);
            let totals = CallTotals {
                count: seen.calls.saturating_add(unseen.calls as u64),
                time_s: seconds(entry.time_ns),
                bytes: (function.sends_bytes() && is_sized && seen.calls > 0)
                    .then(|| seen.bytes.saturating_add(unseen.bytes as u64)),
                exact: is_counted && is_timed && !self.clock.disturbed,
                at_least,
                ..CallTotals::default()
            };
            (function, totals)
        };
        functions.iter().map(totals).collect()
    }
}

/// The histograms that are not empty, by the name of their kind of call.
fn named_histograms(histograms: CallHistograms) -> BTreeMap<String, KindHistograms> {
    let buckets = |counts: [u64; BUCKETS]| {
        (0..)
            .zip(counts)
            .filter(|&(_, count)| count > 0)
            .map(|(bits, count)| Bucket { below: 1 << bits, count })
            .collect()
    };
    let used = histograms.0.into_iter().filter(|(_, pair)| *pair != [[0; BUCKETS]; 2]);
    used.map(|(kind, [durations, sizes])| {
        let pair = KindHistograms { duration_ns: buckets(durations), size_bytes: buckets(sizes) };
        (kind.name().to_owned(), pair)
    })
    .collect()
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}
