//! Decides when a rank's functions lose their probes, and when they get them back.
//!
//! The probes keep a token bucket in the kernel, and report when it is empty. The governor then
//! *sheds* the probes of the most costly, or *hot*, functions. They come back for short *windows*
//! at random moments, from which their calls are estimated. After a few quiet windows they stay for
//! a *trial*, and if that lasts a second without emptying the bucket, no function is hot any more.

use lockstep_abi::{CallKind, Function, FunctionSet};

use super::windows::{WindowCost, WindowPace};
use crate::reading::{ParkingBudget, Spending};

/// The fraction of the budget for probes while none is shed. The rest pays for the sampler, for the
/// observer's own CPU time, and for waiting while other ranks are sampled.
const EXACT_SHARE: f64 = 0.35;
/// The fraction for the probes that stay once some are shed. It is small because windows now cost
/// too, and because tightly coupled ranks are also delayed by each other's probes.
const SHEDDING_SHARE: f64 = 0.07;
/// A rank's first calls are not charged, so that short runs are exact.
pub(crate) const FREE_CALLS: u64 = 2000;
/// The bucket's depth: the most running time whose budget can be saved up for a burst.
pub(crate) const DEPTH_NS: u64 = 1_000_000_000;
/// A trial starts with the budget of this much running time.
pub(crate) const TRIAL_SAVINGS_NS: u64 = 100_000_000;
/// After a trial of this length, no function counts as hot any more.
const TRIAL_NS: u64 = 1_000_000_000;
/// How many quiet windows in a row start a trial. Each failed trial doubles the number.
const QUIET_WINDOWS: [u32; 2] = [2, 8];

/// Whether the hot functions have probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HotProbes {
    Shed,
    Window,
    /// Since this time. It is also the state in which no function is hot.
    Trial(u64),
}

#[derive(Debug)]
pub(crate) struct Governor {
    budget: f64,
    parking: Option<ParkingBudget>,
    hot: FunctionSet,
    probes: HotProbes,
    pub pace: WindowPace,
    /// How many windows in a row have been quiet, and how many must be.
    quiet_windows: [u32; 2],
    /// How many windows there have been since the bucket was last empty.
    windows: u32,
    /// The time and the spending at two earlier moments, about a second apart. Recent spending is
    /// measured from the older one.
    marks: [(u64, Spending); 2],
}

impl Governor {
    pub fn new(budget: f64, now: u64) -> Self {
        let mark = (now, Spending::new());
        Self {
            budget,
            parking: None,
            hot: FunctionSet::default(),
            probes: HotProbes::Trial(now),
            pace: WindowPace::new(budget),
            quiet_windows: [0, QUIET_WINDOWS[0]],
            windows: 0,
            marks: [mark.clone(), mark],
        }
    }

    /// The functions whose time must come from the sampler.
    pub fn hot(&self) -> FunctionSet {
        self.hot
    }

    pub fn hot_probes(&self) -> HotProbes {
        self.probes
    }

    /// The functions that must have no probes now.
    pub fn shed(&self) -> FunctionSet {
        if self.probes == HotProbes::Shed { self.hot } else { FunctionSet::default() }
    }

    /// How many nanoseconds of running time pay for one nanosecond of hits.
    pub fn price(&self) -> u64 {
        self.price_at(if self.probes == HotProbes::Shed { SHEDDING_SHARE } else { EXACT_SHARE })
    }

    fn price_at(&self, share: f64) -> u64 {
        let least = self.parking.map_or(0.0, |it| it.share);
        (1.0 / (self.budget * share).max(least)).ceil() as u64
    }

    /// Sets the budget that the rank has while it can be parked. Returns whether that raises it.
    /// Parking needs the probes of the calls that wait, so a trial then starts at once.
    pub fn set_parking(
        &mut self,
        parking: Option<ParkingBudget>,
        now: u64,
        spent: &Spending,
    ) -> bool {
        let before = std::mem::replace(&mut self.parking, parking);
        let is_raised = parking
            .is_some_and(|it| before.is_none_or(|before| it.spares_polls && !before.spares_polls));
        if is_raised {
            self.probes = HotProbes::Trial(now);
            self.marks = [(now, spent.clone()), (now, spent.clone())];
        }
        is_raised
    }

    /// Whether the bucket can be emptied by hits that cost the rank nothing.
    pub fn spares_polls(&self) -> bool {
        self.parking.is_some_and(|it| it.spares_polls)
    }

    /// The bucket is empty outside a window: sheds the functions that cost too much. `in_step` is as
    /// for [`on_tick`](Self::on_tick).
    pub fn on_overspent(&mut self, now: u64, spent: &Spending, in_step: bool) {
        // What was too hot for the usual budget may fit the larger one.
        if self.parking.is_some() && in_step && matches!(self.probes, HotProbes::Trial(_)) {
            self.hot = FunctionSet::default();
        }
        if self.probes != HotProbes::Shed && !self.hot.is_empty() {
            self.quiet_windows = [0, (2 * self.quiet_windows[1]).min(QUIET_WINDOWS[1])];
        }
        self.windows = 0;
        let (since, before) = &self.marks[0];
        let mut recent: Vec<(u64, Function)> = spent
            .iter()
            .filter(|&(&function, _)| !self.hot.contains(function))
            .filter(|(function, _)| function.kind() != CallKind::Poll || !self.spares_polls())
            .map(|(function, cost)| {
                (cost.saturating_sub(before.get(function).copied().unwrap_or(0)), *function)
            })
            .collect();
        recent.sort_unstable();

        // The cheapest functions keep their probes. The span has a minimum so that rarely called
        // functions always fit, and keep their probes through a burst early in the run.
        let span = now.saturating_sub(*since).clamp(TRIAL_SAVINGS_NS, 2 * DEPTH_NS);
        let share =
            (self.budget * SHEDDING_SHARE).max(self.parking.map_or(0.0, |it| it.share * 0.8));
        let mut affordable = (span as f64 * share) as u64;
        for (cost, function) in recent {
            match affordable.checked_sub(cost) {
                Some(rest) => affordable = rest,
                None => self.hot.insert(function),
            }
        }
        if !self.hot.is_empty() {
            self.probes = HotProbes::Shed;
        }
    }

    pub fn open_window(&mut self) {
        self.probes = HotProbes::Window;
    }

    /// Gives up a window that never got its probes.
    pub fn skip_window(&mut self) {
        self.probes = HotProbes::Shed;
    }

    pub fn close_window(&mut self, now: u64, cost: WindowCost) {
        let is_quiet = cost.hits_ns.saturating_mul(self.price_at(EXACT_SHARE)) <= cost.length_ns;
        let [quiet, needed] = &mut self.quiet_windows;
        *quiet = if is_quiet { *quiet + 1 } else { 0 };
        // The rank can have begun a trial while the window was open.
        if self.probes == HotProbes::Window {
            self.probes = if quiet >= needed { HotProbes::Trial(now) } else { HotProbes::Shed };
        }
        self.windows += 1;
        self.pace.add(cost);
    }

    /// Whether the latest windows were the first after shedding, and quiet.
    pub fn has_shed_for_a_burst(&self) -> bool {
        self.windows == QUIET_WINDOWS[0] && self.quiet_windows[0] >= self.windows
    }

    /// Ends a trial that has lasted long enough. `in_step` says that the probes have seen the start
    /// of every call in progress.
    pub fn on_tick(&mut self, now: u64, spent: &Spending, in_step: bool) {
        if now.saturating_sub(self.marks[1].0) >= DEPTH_NS {
            self.marks = [std::mem::take(&mut self.marks[1]), (now, spent.clone())];
        }
        let has_lasted = |since: u64| now.saturating_sub(since) >= TRIAL_NS;
        if matches!(self.probes, HotProbes::Trial(since) if has_lasted(since))
            && in_step
            && !self.hot.is_empty()
        {
            let mark = (now, spent.clone());
            *self = Self { parking: self.parking, ..Self::new(self.budget, now) };
            self.marks = [mark.clone(), mark];
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::budget::next_window;

    const MS: u64 = 1_000_000;
    const CALL_NS: u64 = 3000;
    const SWITCHING_NS: u64 = 400_000;

    fn function(stem: &str) -> Function {
        Function::from_stem(stem).unwrap()
    }

    /// A simulated rank with its token bucket, run in steps of a millisecond.
    struct SimulatedRank {
        governor: Governor,
        now: u64,
        paid_until: u64,
        spent: Spending,
        windows_ns: u64,
    }

    impl SimulatedRank {
        fn new() -> Self {
            Self {
                governor: Governor::new(0.01, 0),
                now: 0,
                paid_until: 0,
                spent: Spending::new(),
                windows_ns: 0,
            }
        }

        /// Calls each function at its rate per second.
        fn run(&mut self, seconds: u64, rates: &[(&str, u64)]) {
            let rates: Vec<_> = rates.iter().map(|&(stem, rate)| (function(stem), rate)).collect();
            for _ in 0..seconds * 1000 {
                let pace = &self.governor.pace;
                let is_window = self.governor.probes == HotProbes::Shed
                    && next_window(self.now, pace.period_ns) <= self.now + MS;
                self.now += MS;
                let (length_ns, credit_ns) = (pace.length_ns, pace.credit_ns());
                let mut hits_ns = 0;
                for &(function, rate) in &rates {
                    // Probes cannot take more than all of the time.
                    let share = (rate * CALL_NS / 1000).min(MS / rates.len() as u64);
                    if !self.governor.shed().contains(function) {
                        *self.spent.entry(function).or_default() += share;
                        self.paid_until = self.paid_until.max(self.now.saturating_sub(DEPTH_NS))
                            + share * self.governor.price();
                    } else if is_window {
                        hits_ns += share * length_ns / MS;
                    }
                }
                if is_window {
                    let cost = WindowCost {
                        hits_ns: hits_ns.min(credit_ns),
                        length_ns: length_ns * hits_ns.min(credit_ns).max(1) / hits_ns.max(1),
                        switching_ns: SWITCHING_NS,
                    };
                    self.windows_ns += cost.hits_ns + cost.switching_ns;
                    self.governor.open_window();
                    self.governor.close_window(self.now, cost);
                    self.paid_until = self.now - TRIAL_SAVINGS_NS.min(self.now);
                } else if self.paid_until > self.now {
                    self.governor.on_overspent(self.now, &self.spent, true);
                }
                if self.now.is_multiple_of(250 * MS) {
                    self.governor.on_tick(self.now, &self.spent, true);
                }
            }
        }
    }

    #[test]
    fn an_affordable_rank_keeps_every_probe() {
        let mut rank = SimulatedRank::new();
        rank.run(10, &[("Send", 500), ("Recv", 500)]);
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

    #[test]
    fn a_rank_that_can_be_parked_loses_only_what_is_too_hot_for_that() {
        let rates = [("Test", 1_000_000), ("Send", 1_000_000), ("Wait", 5000)];
        let shed = |spares_polls| {
            let mut rank = SimulatedRank::new();
            rank.run(2, &rates);
            assert_eq!(rank.governor.hot().iter().count(), 3);
            let budget = ParkingBudget { spares_polls, ..ParkingBudget::SHARING };
            rank.governor.set_parking(Some(budget), rank.now, &rank.spent);
            rank.paid_until = rank.now - 2 * TRIAL_SAVINGS_NS;
            rank.run(2, &rates);
            Vec::from_iter(rank.governor.hot().iter().map(Function::stem))
        };
        assert_eq!([shed(true), shed(false)], [vec!["Send"], vec!["Send", "Test"]]);
    }

    #[test]
    fn quiet_windows_after_shedding_show_a_burst() {
        let shows_burst = |hits_ns| {
            let mut governor = Governor::new(0.01, 0);
            governor.on_overspent(MS, &[(function("Send"), 10 * MS)].into(), true);
            [0, hits_ns, 0].map(|hits_ns| {
                governor.open_window();
                governor.close_window(MS, WindowCost { length_ns: MS, hits_ns, switching_ns: 0 });
                governor.has_shed_for_a_burst()
            })
        };
        assert_eq!([0, MS / 10].map(shows_burst), [[false, true, false], [false; 3]]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn probes_stay_within_the_budget(phases in prop::collection::vec([0..21_u32, 0..21, 0..21], 5)) {
            let mut rank = SimulatedRank::new();
            for [send, recv, test] in phases {
                rank.run(4, &[("Send", 1 << send), ("Recv", 1 << recv), ("Test", 1 << test)]);
            }
            prop_assert!((rank.spent.values().sum::<u64>() + rank.windows_ns) as f64 <= 0.0075 * rank.now as f64);
        }
    }
}
