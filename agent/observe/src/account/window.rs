//! Turns the readings at the two ends of a window into what each thread did during it.
//!
//! A window is a period in which no probe is shed, so that every call is seen.

use std::collections::BTreeMap;

use super::estimate::{Amount, ProbeWindow};
use crate::reading::WindowReading;

/// The window that a rank is in.
#[derive(Debug, Default)]
pub(super) struct OpenWindow {
    /// On the rank's clock.
    pub opened: u64,
    /// The readings at that time, by thread index.
    pub start: BTreeMap<u32, WindowReading>,
}

impl OpenWindow {
    /// What one thread did from the window's start until `now`, given its reading at `now`.
    ///
    /// `useful_share` is the fraction of the thread's time that samples found outside MPI.
    pub fn measure(
        &mut self,
        index: u32,
        end: WindowReading,
        useful_share: f64,
        now: u64,
    ) -> ProbeWindow {
        let start = self.start.remove(&index).unwrap_or_default();
        let queued_ns = end.queued_ns.saturating_sub(start.queued_ns);
        let (before, after) = (start.probes, end.probes);
        let lead_ns = after.resumed_at.saturating_sub(self.opened + queued_ns);
        let gaps = after.gaps.into_iter().enumerate();
        ProbeWindow {
            elapsed_ns: now.saturating_sub(self.opened),
            lead_ns: (lead_ns as f64 * useful_share) as u64,
            queued_ns,
            calls: amounts(&before.calls, after.calls),
            messages: amounts(&before.messages, after.messages),
            gaps: gaps.map(|(nth, bucket)| growth(before.gaps.get(nth), bucket)).collect(),
            gap_cost_ns: after.gap_cost_ns.saturating_sub(before.gap_cost_ns),
            ..ProbeWindow::default()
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
