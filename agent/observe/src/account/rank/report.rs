//! Writes a rank's accounts out as the wire's totals.

use std::collections::BTreeMap;
use std::sync::Arc;

use lockstep_abi::{BUCKETS, Function, Histogram, Kind, ThreadBlock};
use lockstep_model::{Accuracy, Bucket, CallTotals, KindHistograms, Phase, RankTotals};
use lockstep_sys::clock;

use super::Rank;
use crate::account::detail::UnnamedSites;
use crate::account::thread::Entry;
use crate::counters::clock::Source;
use crate::discover::identity::ProcessIdentity;

/// Durations and sizes, by kind.
#[derive(Clone, Default)]
pub(super) struct Histograms(BTreeMap<Kind, [[u64; BUCKETS]; 2]>);

impl Histograms {
    pub fn add(&mut self, block: &ThreadBlock) {
        for kind in Kind::COUNTED {
            let pair: [&Histogram; 2] =
                [&block.durations[kind as usize], &block.sizes[kind as usize]];
            for (sums, histogram) in
                self.0.entry(kind).or_insert([[0; BUCKETS]; 2]).iter_mut().zip(pair)
            {
                sums.iter_mut()
                    .zip(&histogram.0)
                    .for_each(|(sum, count)| *sum = sum.saturating_add(count.get()));
            }
        }
    }

    fn into_report(self) -> BTreeMap<String, KindHistograms> {
        let buckets = |counts: [u64; BUCKETS]| {
            (0..)
                .zip(counts)
                .filter(|&(_, count)| count > 0)
                .map(|(bits, count)| Bucket { below: 1 << bits, count })
                .collect()
        };
        let used = self.0.into_iter().filter(|(_, pair)| *pair != [[0; BUCKETS]; 2]);
        used.map(|(kind, [durations, sizes])| {
            (
                kind.name().to_owned(),
                KindHistograms { duration_ns: buckets(durations), size_bytes: buckets(sizes) },
            )
        })
        .collect()
    }
}

impl Rank {
    /// The totals as of the last [`advance`](Self::advance), less who the rank is.
    pub fn totals(&self, is_gone: bool) -> RankTotals {
        let mut histograms = self.ended.histograms.clone();
        self.clock.source().each_thread(|thread| histograms.add(thread.block));
        let entries = self.entries();
        let recording_ns = match self.clock.source() {
            Source::Probes(lease) => {
                lease.slot.meter.spent_ns.iter().map(|spent| spent.get() as f64).sum()
            }
            Source::Shim(segment) => {
                let calls: f64 = entries.values().map(|entry| entry.seen.calls as f64).sum();
                calls * segment.call_cost_ps.get() as f64 / 1e3
            }
        };
        let calls = self.calls(&entries, is_gone);
        let running_ns = self.running_ns();
        let queued_ns = self.placement.as_ref().and_then(|placement| placement.queued_ns());
        RankTotals {
            pid: self.pid,
            phase: if is_gone { Phase::Finished } else { self.phase() },
            wall_s: seconds(running_ns.saturating_add(self.advanced.frozen_ns)),
            mpi_s: seconds(self.mpi_ns.min(running_ns)),
            frozen_s: seconds(self.advanced.frozen_ns),
            parked_s: seconds(self.advanced.parked_ns.min(self.mpi_ns).min(running_ns)),
            overhead_s: (recording_ns / 1e9 + seconds(self.sampling_ns)).min(seconds(running_ns)),
            exact: self.is_whole()
                && !self.advanced.disturbed
                && self.uncounted.is_empty()
                && calls.values().all(|call| call.exact),
            partial: self.is_partial(),
            finalized: self.has_finished(),
            calls: calls.into_iter().map(|(function, call)| (function.to_string(), call)).collect(),
            histograms: histograms.into_report(),
            cpus: self.placement.iter().flat_map(|placement| placement.cpus.clone()).collect(),
            runqueue_s: queued_ns.map(|queued_ns| seconds(queued_ns.min(running_ns))),
            ..RankTotals::default()
        }
    }

    /// The last totals, with the detail that is too costly for every snapshot.
    pub fn final_totals(
        &mut self,
        identity: &ProcessIdentity,
        unnamed: &mut UnnamedSites,
    ) -> RankTotals {
        let (totals, calls) = (self.totals(true), self.calls(&self.entries(), true));
        let mut gathered = self.ended.gathered.clone();
        self.clock.source().each_thread(|thread| {
            if let Some(account) = self.accounts.get(&thread.index) {
                gathered.add(thread.block, account, self.advanced.now);
            }
        });

        let is_blind = self.uncounted.iter().any(Function::sends_messages);
        let traffic = gathered.messages.report(&calls, self.is_whole() && !is_blind, |addressee| {
            let rank = self.inspection.world_rank(addressee, identity.rank)?;
            identity.world_size.is_none_or(|size| rank < size).then_some(rank)
        });
        let mut call_sites = gathered.sites.report(&calls);
        for site in &mut call_sites {
            self.inspection.place(self.pid, site, unnamed);
            if !self.is_whole() {
                site.accuracy = Accuracy::Incomplete;
            }
        }
        let accuracy = match totals.exact {
            _ if !self.is_whole() => Accuracy::Incomplete,
            true => Accuracy::Exact,
            false => Accuracy::Estimated,
        };
        let age_ns = self.clock.source().time().saturating_sub(self.block().started_at.get());
        let start_unix_s = seconds(clock::realtime_ns().saturating_sub(age_ns));
        let timeline = self.tracer.take().map(|it| it.finish(&self.clock, self.coverage.sampled));
        RankTotals {
            traffic: Some(traffic),
            call_sites,
            phases: Some(self.phases.report(start_unix_s, accuracy)),
            timeline: timeline.map(Arc::new),
            ..totals
        }
    }

    fn is_partial(&self) -> bool {
        match self.clock.source() {
            Source::Probes(lease) => self.attached_late || lease.slot.found_late.get() != 0,
            Source::Shim(_) => false,
        }
    }

    /// Whether every thread was observed from the start.
    fn is_whole(&self) -> bool {
        !self.is_partial() && self.block().unrecorded.get() == 0
    }

    fn entries(&self) -> BTreeMap<Function, Entry> {
        let mut entries = self.ended.entries.clone();
        self.accounts.values().for_each(|account| account.merge_into(&mut entries));
        entries
    }

    fn calls(
        &self,
        entries: &BTreeMap<Function, Entry>,
        is_gone: bool,
    ) -> BTreeMap<Function, CallTotals> {
        let (is_whole, finalized) = (self.is_whole(), self.has_finished());
        let totals = |(&function, entry): (&Function, &Entry)| {
            let seen = entry.seen;
            let is_counted = is_whole && !self.uncounted.contains(function);
            let is_pending = seen.in_progress && !is_gone && !finalized;
            let is_sized = seen.sized.saturating_add(is_pending.into()) >= seen.calls;
            // A call still open at `MPI_Finalize` was left by a jump that we did not see.
            let is_timed =
                !entry.estimated && seen.untimed == 0 && !(finalized && seen.in_progress);
            let at_least = !is_counted || entry.is_lower_bound();
            let unseen = entry.unseen.amount(at_least);
            let totals = CallTotals {
                count: seen.calls.saturating_add(unseen.calls as u64),
                time_s: seconds(entry.time_ns),
                bytes: (function.sends_bytes() && is_sized && seen.calls > 0)
                    .then(|| seen.bytes.saturating_add(unseen.bytes as u64)),
                exact: is_counted && is_timed && !self.advanced.disturbed,
                at_least,
            };
            (function, totals)
        };
        entries.iter().map(totals).collect()
    }
}

fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}
