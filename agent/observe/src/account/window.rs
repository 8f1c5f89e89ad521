//! Reads what the probes saw between two moments, for the estimates.

use std::collections::BTreeMap;

use lockstep_abi::probe::ThreadSlot;
use lockstep_abi::{Addressee, Function, FunctionSet, Word};

use crate::account::estimate::{Amount, ProbeWindow};
use crate::account::rank::Rank;
use crate::sample::sampler::Sampler;

/// A thread's counters at one moment. Each pair is a count and a sum.
#[derive(Default)]
struct Mark {
    calls: BTreeMap<Function, [u64; 2]>,
    messages: BTreeMap<Addressee, [u64; 2]>,
    gaps: Vec<[u64; 2]>,
    gap_cost_ns: u64,
    queued_ns: u64,
}

impl Mark {
    fn of(tid: u32, slot: &ThreadSlot, functions: FunctionSet, sampler: Option<&Sampler>) -> Self {
        let tallies = functions.iter().map(|it| (it, &slot.block.tallies[it.index()]));
        let rows = slot.block.messages.rows();
        Self {
            calls: tallies
                .map(|(it, tally)| (it, [tally.calls.get(), tally.bytes.get()]))
                .collect(),
            messages: rows
                .map(|row| (Addressee::from_key(row.key), [row.count, row.sum]))
                .collect(),
            gaps: slot.gaps.iter().map(|bucket| bucket.each_ref().map(Word::get)).collect(),
            gap_cost_ns: slot.gap_cost_ns.get(),
            queued_ns: sampler.map_or(0, |sampler| sampler.queued_ns(tid)),
        }
    }
}

fn growth(before: Option<&[u64; 2]>, [count, sum]: [u64; 2]) -> [u64; 2] {
    let [old_count, old_sum] = before.copied().unwrap_or_default();
    [count.saturating_sub(old_count), sum.saturating_sub(old_sum)]
}

fn amounts<K: Ord>(
    before: &BTreeMap<K, [u64; 2]>,
    after: BTreeMap<K, [u64; 2]>,
) -> BTreeMap<K, Amount> {
    let amount = |(key, pair)| {
        let [calls, bytes] = growth(before.get(&key), pair).map(|it| it as f64);
        (calls > 0.0).then_some((key, Amount { calls, bytes }))
    };
    after.into_iter().filter_map(amount).collect()
}

/// The window that a rank is in, with each thread's mark by index.
#[derive(Default)]
pub(crate) struct OpenWindow {
    pub opened: u64,
    marks: BTreeMap<u32, Mark>,
}

impl OpenWindow {
    pub fn open(rank: &Rank, functions: FunctionSet, now: u64) -> Self {
        let mut marks = BTreeMap::new();
        rank.clock.source().each_thread(|thread| {
            if let Some((tid, slot)) = thread.probed {
                slot.resumed_at.set(0);
                marks.insert(thread.index, Mark::of(tid, slot, functions, rank.sampler.as_ref()));
            }
        });
        Self { opened: now, marks }
    }

    /// Gives each thread's account its window. `hit_ns` is the cost of the cheapest hit.
    pub fn close(mut self, rank: &mut Rank, functions: FunctionSet, hit_ns: u64, now: u64) {
        let opened = self.opened.max(rank.block().started_at.get());
        rank.clock.source().each_thread(|thread| {
            let (Some((tid, slot)), Some(account)) =
                (thread.probed, rank.accounts.get_mut(&thread.index))
            else {
                return;
            };
            let before = self.marks.remove(&thread.index).unwrap_or_default();
            let after = Mark::of(tid, slot, functions, rank.sampler.as_ref());
            let queued_ns = after.queued_ns.saturating_sub(before.queued_ns);
            let lead_ns = slot.resumed_at.get().saturating_sub(opened + queued_ns);
            let gaps = after.gaps.into_iter().enumerate();
            account.settle(Some(ProbeWindow {
                is_opening: rank.coverage.sampled.is_empty(),
                elapsed_ns: now.saturating_sub(opened),
                lead_ns: (lead_ns as f64 * account.useful_share()) as u64,
                queued_ns,
                calls: amounts(&before.calls, after.calls),
                messages: amounts(&before.messages, after.messages),
                gaps: gaps.map(|(nth, bucket)| growth(before.gaps.get(nth), bucket)).collect(),
                gap_cost_ns: after.gap_cost_ns.saturating_sub(before.gap_cost_ns),
                hit_ns,
            }));
        });
    }
}
