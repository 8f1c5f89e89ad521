//! Divides each MPI function's time between its call sites.

use std::collections::BTreeMap;

use lockstep_abi::{CallSiteKey, Function};
use lockstep_model::{Accuracy, CallSite, CallTotals};

use super::bounded::room_for;
use super::thread::ThreadAccount;
use crate::reading::{CurrentCall, ThreadTables};

#[derive(Clone, Copy, Debug, Default)]
struct SiteAccount {
    calls: u64,
    probed_ns: u64,
    sampled_ns: u64,
    /// Whether some of the site's calls may have been evicted from a thread's full table.
    has_lost: bool,
}

/// Calls and time by call site, summed over threads.
#[derive(Clone, Debug, Default)]
pub(super) struct SiteSums(BTreeMap<CallSiteKey, SiteAccount>);

impl SiteSums {
    /// Adds a thread's tables, which were read at `now` on the rank's clock.
    pub fn add(&mut self, tables: &ThreadTables, account: &ThreadAccount, now: u64) {
        let mut add = |caller, calls, time_ns, has_lost| {
            if let Some(site) = room_for(&mut self.0, caller) {
                site.calls = site.calls.saturating_add(calls);
                site.probed_ns = site.probed_ns.saturating_add(time_ns);
                site.has_lost |= has_lost;
            }
        };
        for row in &tables.sites {
            if let Some(caller) = CallSiteKey::from_key(row.key) {
                add(caller, row.count, row.sum, !row.is_whole);
            }
        }
        // If the function's probes were shed during the call, the call may have ended long ago.
        let is_timed = |call: &CurrentCall| {
            account.functions.get(&call.site.function).is_some_and(|it| !it.estimated)
        };
        if let Some(call) = tables.current_call.filter(is_timed) {
            add(call.site, 1, now.saturating_sub(call.since), false);
        }
        for (&caller, &time_ns) in &account.sampled_sites {
            if let Some(site) = room_for(&mut self.0, caller) {
                site.sampled_ns += time_ns;
            }
        }
    }

    /// The sites with the most time. Each `offset` is still an address in the process.
    pub fn report(&self, calls: &BTreeMap<Function, CallTotals>) -> Vec<CallSite> {
        let weight = |site: &SiteAccount| site.probed_ns as f64 + site.sampled_ns as f64;
        let mut sums = BTreeMap::<Function, (f64, u64)>::new();
        for (caller, site) in &self.0 {
            let (weights, calls) = sums.entry(caller.function).or_default();
            *weights += weight(site);
            *calls = calls.saturating_add(site.calls);
        }
        let report = |(caller, site): (&CallSiteKey, &SiteAccount)| {
            let (call, (weights, counted)) = (calls.get(&caller.function)?, sums[&caller.function]);
            let (time_s, accuracy) = if !call.exact {
                (call.time_s * weight(site) / weights.max(1.0), Accuracy::Estimated)
            } else if site.has_lost && counted < call.count {
                (site.probed_ns as f64 / 1e9, Accuracy::Incomplete)
            } else {
                (site.probed_ns as f64 / 1e9, Accuracy::Exact)
            };
            Some(CallSite {
                function: caller.function.to_string(),
                offset: caller.address,
                count: (accuracy == Accuracy::Exact).then_some(site.calls),
                time_s,
                accuracy,
                ..CallSite::default()
            })
        };
        let mut sites: Vec<_> = self.0.iter().filter_map(report).collect();
        sites.sort_by(|a, b| b.time_s.total_cmp(&a.time_s));
        sites.truncate(CallSite::MAX);
        sites
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_divide_the_time_of_a_function_that_was_shed() {
        let function = Function::from_stem("Wait").unwrap();
        let site = |address, probed_ns, sampled_ns| {
            (
                CallSiteKey { function, address },
                SiteAccount { calls: 5, probed_ns, sampled_ns, has_lost: false },
            )
        };
        let sites = SiteSums([site(1, 100, 0), site(2, 0, 300)].into());
        let report = |exact| {
            let call = CallTotals { count: 10, time_s: 8.0, exact, ..CallTotals::default() };
            let sites = sites.report(&[(function, call)].into());
            sites.iter().map(|it| (it.offset, it.time_s, it.count, it.accuracy)).collect::<Vec<_>>()
        };
        let estimated = Accuracy::Estimated;
        assert_eq!(report(false), [(2, 6.0, None, estimated), (1, 2.0, None, estimated)]);
        assert_eq!(report(true)[0], (1, 1e-7, Some(5), Accuracy::Exact));
    }
}
