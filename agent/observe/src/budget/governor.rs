//! Decides when a rank's functions lose their probes, and when they get them back.
//!
//! The probes keep a token bucket in the kernel, and report when it is empty. The governor then
//! *sheds* the probes of the most costly, or *hot*, functions. Once a second it opens a *window*:
//! the shed probes come back until they have spent what the bucket has saved. If a window lasts a
//! second without emptying the bucket, the rank is no longer hot and keeps all its probes.

use lockstep_abi::{Function, FunctionSet};

use crate::reading::Spending;

/// The fraction of the budget for probes while none is shed. The rest pays for the observer's own
/// CPU time.
const EXACT_SHARE: f64 = 0.7;
/// The fraction for probes once some are shed. It is small because the sampler now costs too, and
/// because tightly coupled ranks are also delayed by each other's probes.
const SHEDDING_SHARE: f64 = 0.1;
/// The share of a rank's time that probes may take while it can be parked. Parking saves far more.
const PARKING_BUDGET: f64 = 0.05;
/// A rank's first calls are not charged, so that short runs are exact.
pub(crate) const FREE_CALLS: u64 = 2000;
/// The bucket's depth: the most running time whose budget can be saved up for a burst.
pub(crate) const DEPTH_NS: u64 = 1_000_000_000;
/// A window opens only once the budget of this much running time has been saved.
const WINDOW_SAVINGS_NS: u64 = 100_000_000;
/// A window that ends this soon is too short to estimate from, so the next one is skipped.
const SHORT_WINDOW_NS: u64 = 5_000_000;
/// After a window of this length, no function counts as hot any more.
const COOL_WINDOW_NS: u64 = 1_000_000_000;
/// A window that lasts this long is spending slowly, and gets [`EXACT_SHARE`] from then on.
const CALM_WINDOW_NS: u64 = 150_000_000;

#[derive(Debug)]
pub(crate) struct Governor {
    budget: f64,
    is_parking: bool,
    hot: FunctionSet,
    /// When the window opened, if one is open.
    window: Option<u64>,
    is_calm: bool,
    /// Whether to skip the next window.
    skips_window: bool,
    /// The time and the spending at two earlier moments, about a second apart. Recent spending is
    /// measured from the older one.
    marks: [(u64, Spending); 2],
}

impl Governor {
    pub fn new(budget: f64, now: u64) -> Self {
        let mark = (now, Spending::new());
        Self {
            budget,
            is_parking: false,
            hot: FunctionSet::default(),
            window: None,
            is_calm: false,
            skips_window: false,
            marks: [mark.clone(), mark],
        }
    }

    /// The functions whose time must come from the sampler.
    pub fn hot(&self) -> FunctionSet {
        self.hot
    }

    /// The functions that must have no probes now.
    pub fn shed(&self) -> FunctionSet {
        if self.window.is_some() { FunctionSet::default() } else { self.hot }
    }

    /// How many nanoseconds of running time pay for one nanosecond of hits.
    pub fn price(&self) -> u64 {
        let share = if self.hot.is_empty() || self.is_calm { EXACT_SHARE } else { SHEDDING_SHARE };
        let least = if self.is_parking { PARKING_BUDGET } else { 0.0 };
        (1.0 / (self.budget * share).max(least)).ceil() as u64
    }

    /// Sets whether the rank can be parked. Returns whether that raises its budget.
    pub fn set_parking(&mut self, is_parking: bool) -> bool {
        !std::mem::replace(&mut self.is_parking, is_parking) && is_parking
    }

    /// The bucket is empty: closes any window, and sheds the functions that cost too much.
    pub fn on_overspent(&mut self, now: u64, spent: &Spending) {
        self.skips_window |=
            self.window.is_some_and(|opened| now.saturating_sub(opened) < SHORT_WINDOW_NS);
        (self.window, self.is_calm) = (None, false);
        let (since, before) = &self.marks[0];
        let mut recent: Vec<(u64, Function)> = spent
            .iter()
            .filter(|&(&function, _)| !self.hot.contains(function))
            .map(|(function, cost)| {
                (cost.saturating_sub(before.get(function).copied().unwrap_or(0)), *function)
            })
            .collect();
        recent.sort_unstable();

        // The cheapest functions keep their probes, up to 70% of the probes' share; windows get the
        // rest. The span has a minimum so that rarely called functions always fit, and keep their
        // probes through a burst early in the run.
        let span = now.saturating_sub(*since).clamp(WINDOW_SAVINGS_NS, 2 * DEPTH_NS);
        let mut affordable = (span as f64 * self.budget * SHEDDING_SHARE * 0.7) as u64;
        for (cost, function) in recent {
            match affordable.checked_sub(cost) {
                Some(rest) => affordable = rest,
                None => self.hot.insert(function),
            }
        }
    }

    /// Opens a window, or ends the shedding, if it is time to.
    ///
    /// `window_due` is true at the same moment for every rank, so that ranks that wait for each
    /// other are slowed together and not one after another. `in_step` says that the probes have
    /// seen the start of every call in progress.
    pub fn on_tick(
        &mut self,
        now: u64,
        spent: &Spending,
        paid_until: u64,
        window_due: bool,
        in_step: bool,
    ) {
        if now.saturating_sub(self.marks[1].0) >= DEPTH_NS {
            self.marks = [std::mem::take(&mut self.marks[1]), (now, spent.clone())];
        }
        self.is_calm =
            self.window.is_some_and(|opened| now.saturating_sub(opened) >= CALM_WINDOW_NS);
        match self.window {
            Some(opened) if now.saturating_sub(opened) >= COOL_WINDOW_NS && in_step => {
                (self.hot, self.window) = (FunctionSet::default(), None);
                self.marks = [(now, spent.clone()), (now, spent.clone())];
            }
            None if window_due
                && !self.hot.is_empty()
                && now.saturating_sub(paid_until) >= WINDOW_SAVINGS_NS =>
            {
                self.window = (!std::mem::take(&mut self.skips_window)).then_some(now);
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MS: u64 = 1_000_000;
    const CALL_NS: u64 = 3000;

    fn function(stem: &str) -> Function {
        Function::from_stem(stem).unwrap()
    }

    /// A simulated rank with its token bucket, run in steps of a millisecond.
    struct SimulatedRank {
        governor: Governor,
        now: u64,
        paid_until: u64,
        spent: Spending,
    }

    impl SimulatedRank {
        fn new() -> Self {
            Self { governor: Governor::new(0.01, 0), now: 0, paid_until: 0, spent: Spending::new() }
        }

        /// Calls each function at its rate per second.
        fn run(&mut self, seconds: u64, rates: &[(&str, u64)]) {
            let rates: Vec<_> = rates.iter().map(|&(stem, rate)| (function(stem), rate)).collect();
            for _ in 0..seconds * 1000 {
                self.now += MS;
                for &(function, rate) in
                    rates.iter().filter(|(f, _)| !self.governor.shed().contains(*f))
                {
                    // Probes cannot take more than all of the time.
                    let cost = (rate * CALL_NS / 1000).min(MS / rates.len() as u64);
                    *self.spent.entry(function).or_default() += cost;
                    self.paid_until = self.paid_until.max(self.now.saturating_sub(DEPTH_NS))
                        + cost * self.governor.price();
                }
                if self.paid_until > self.now {
                    self.governor.on_overspent(self.now, &self.spent);
                }
                if self.now.is_multiple_of(250 * MS) {
                    let due = self.now.is_multiple_of(1000 * MS);
                    self.governor.on_tick(self.now, &self.spent, self.paid_until, due, true);
                }
            }
        }
    }

    #[test]
    fn an_affordable_rank_keeps_every_probe() {
        let mut rank = SimulatedRank::new();
        rank.run(10, &[("Send", 1000), ("Recv", 1000)]);
        assert!(rank.governor.hot().is_empty());
    }

    #[test]
    fn only_the_hot_function_is_shed_and_it_comes_back_when_cool() {
        let mut rank = SimulatedRank::new();
        rank.run(5, &[("Test", 1_000_000), ("Allreduce", 100)]);
        assert_eq!(rank.governor.hot(), [function("Test")].into_iter().collect());
        rank.run(5, &[("Test", 1000), ("Allreduce", 100)]);
        assert!(rank.governor.hot().is_empty() && rank.governor.shed().is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn probes_stay_within_the_budget(phases in prop::collection::vec([0..21_u32, 0..21, 0..21], 5)) {
            let mut rank = SimulatedRank::new();
            for [send, recv, test] in phases {
                rank.run(4, &[("Send", 1 << send), ("Recv", 1 << recv), ("Test", 1 << test)]);
            }
            prop_assert!(rank.spent.values().sum::<u64>() as f64 <= 0.0075 * rank.now as f64);
        }
    }
}
