//! Decides which of a rank's functions are probed. Pure: spending and time go in, sets come out.
//!
//! The probes themselves keep a token bucket and say when it is empty. The governor then sheds the
//! hottest functions. At regular windows it lets them back to spend what has been saved since. A
//! window that never empties the bucket never closes, which is all it takes to notice cooling.

use lockstep_abi::{Function, FunctionSet};

use crate::reading::Spending;

/// The part of the budget for probes while all is exact. The agent needs the rest.
const EXACT_SHARE: f64 = 0.7;
/// The part for probes once some are shed. Ranks that wait for each other feel each other's too.
const SHEDDING_SHARE: f64 = 0.1;
/// What probes may take from a rank that is being parked, which wins back far more.
const PARKING_BUDGET: f64 = 0.05;
/// Calls that cost nothing at first, so that short runs are exact.
pub(crate) const FREE_CALLS: u64 = 2000;
/// The most running time whose budget can be saved for a burst.
pub(crate) const DEPTH_NS: u64 = 1_000_000_000;
/// A window needs the budget of this much running time.
const WINDOW_SAVINGS_NS: u64 = 100_000_000;
/// One that ends this soon can give no count, and only shows that the rank is still hot.
const SHORT_WINDOW_NS: u64 = 5_000_000;
/// A window that lasts this long has found the rank cool.
const COOL_WINDOW_NS: u64 = 1_000_000_000;
/// One that lasts this long is spending slowly enough to be given the exact state's share.
const CALM_WINDOW_NS: u64 = 150_000_000;

#[derive(Debug)]
pub(crate) struct Governor {
    budget: f64,
    is_parking: bool,
    hot: FunctionSet,
    /// When the window opened, if one is open.
    window: Option<u64>,
    is_calm: bool,
    /// Whether to let the next window pass.
    skips_window: bool,
    /// Spending at two moments of the past. Rates are judged from the older.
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

    /// The running time that pays for a nanosecond of hits.
    pub fn price(&self) -> u64 {
        let share = if self.hot.is_empty() || self.is_calm { EXACT_SHARE } else { SHEDDING_SHARE };
        let least = if self.is_parking { PARKING_BUDGET } else { 0.0 };
        (1.0 / (self.budget * share).max(least)).ceil() as u64
    }

    /// Says whether this raises the budget.
    pub fn set_parking(&mut self, is_parking: bool) -> bool {
        !std::mem::replace(&mut self.is_parking, is_parking) && is_parking
    }

    /// The bucket is empty.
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

        // Those that stay get most of the probes' share, and windows the rest. Trifles always
        // stay, so that a burst early in a run does not take the calls made once with it.
        let span = now.saturating_sub(*since).clamp(WINDOW_SAVINGS_NS, 2 * DEPTH_NS);
        let mut affordable = (span as f64 * self.budget * SHEDDING_SHARE * 0.7) as u64;
        for (cost, function) in recent {
            match affordable.checked_sub(cost) {
                Some(rest) => affordable = rest,
                None => self.hot.insert(function),
            }
        }
    }

    /// Time has passed. `window_due` comes at the same moment for every rank, so that ranks that
    /// wait for each other are slowed together and not in turn. `in_step` says that the probes
    /// have seen the start of every call in progress.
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

    /// A rank and its meter, in steps of a millisecond.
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

        /// Calls each function at its rate a second.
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
