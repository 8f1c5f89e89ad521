//! Estimates how many calls a thread made while their probes were shed.
//!
//! During a window the probes slow the program and its peers, so the calls per second in a window
//! say little about the time without probes. But the program's own work between two calls is the
//! same with probes or without. So a window measures calls per nanosecond of useful time, and the
//! sampler measures the useful time between windows.
//!
//! Stalls and slow traps look like work too. So every figure comes with a lower and an upper bound,
//! and counts as an estimate only while both are close to it.

use std::collections::BTreeMap;
use std::ops::{Add, Mul};

use lockstep_abi::{Addressee, CallKind, Function, FunctionSet};

/// A window with fewer gaps between calls than this says nothing about their rate.
const MIN_GAPS: u64 = 8;
/// A figure is an estimate only if both its bounds are within this factor of it.
const TOLERANCE: f64 = 2.0;
/// A single window can be distorted in ways that do not show, so an estimate needs this many.
const MIN_MEASURED_WINDOWS: u32 = 2;
/// A window's two longest gaps, plus one for every this many gaps, are treated as possible stalls.
const GAPS_PER_STALL: u64 = 128;
/// On a busy host a probe hit can take this many times its calibrated cost.
const MAX_SLOWDOWN: f64 = 8.0;
/// The shortest time from one MPI call to the next that any program achieves.
const MIN_CYCLE_NS: f64 = 20.0;
/// If a window waits longer than this many average gaps for its first call, calls come in bursts.
const BURST_GAPS: f64 = 50.0;
const MIN_LULL_NS: f64 = 1e6;

/// A number of calls, and the bytes that they sent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Amount {
    pub calls: f64,
    pub bytes: f64,
}

impl Add for Amount {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, bytes: self.bytes + other.bytes }
    }
}

impl Mul<f64> for Amount {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        Self { calls: self.calls * factor, bytes: self.bytes * factor }
    }
}

/// The calls that no probe saw: a lower bound, an estimate and an upper bound.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Unseen {
    pub least: Amount,
    pub likely: Amount,
    pub most_calls: f64,
}

impl Add for Unseen {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            least: self.least + other.least,
            likely: self.likely + other.likely,
            most_calls: self.most_calls + other.most_calls,
        }
    }
}

impl Unseen {
    /// Whether the bounds, with the `seen` calls added, are close enough to report an estimate.
    pub fn is_narrow(&self, seen: u64) -> bool {
        let [least, likely, most] =
            [self.least.calls, self.likely.calls, self.most_calls].map(|it| it + seen as f64);
        most <= likely * TOLERANCE && likely <= least * TOLERANCE
    }

    /// The lower bound if `at_least`, and otherwise the estimate.
    pub fn amount(&self, at_least: bool) -> Amount {
        if at_least { self.least } else { self.likely }
    }
}

/// What the probes saw of a thread while none was shed.
#[derive(Clone, Debug, Default)]
pub(super) struct ProbeWindow {
    /// Whether this is the window that ended when probes were first shed. The program's behaviour
    /// was changing then, so it is rarely like what follows.
    pub is_opening: bool,
    pub elapsed_ns: u64,
    /// The time in the program's own code from the window's start until its first call.
    pub lead_ns: u64,
    /// Time in which the thread could run and had no CPU.
    pub queued_ns: u64,
    pub calls: BTreeMap<Function, Amount>,
    pub messages: BTreeMap<Addressee, Amount>,
    /// A histogram of the times from one call's end to the next call's start. Each bucket is a
    /// count and a sum, and the shortest gaps come first.
    pub gaps: Vec<[u64; 2]>,
    /// The part of the gaps that the probes themselves took, by their calibrated cost.
    pub gap_cost_ns: u64,
    /// The calibrated cost of the cheapest hit.
    pub hit_ns: u64,
}

/// The time between two windows, in which some functions had no probes.
#[derive(Clone, Debug, Default)]
pub(super) struct ShedInterval {
    pub shed: FunctionSet,
    pub elapsed_ns: u64,
    pub useful_ns: u64,
    /// The time that samples found in each function.
    pub inside_ns: BTreeMap<Function, u64>,
}

/// The factor from a window's calls to those of a shed interval, with its bounds.
#[derive(Clone, Copy, Debug)]
struct WindowScale {
    least: f64,
    likely: f64,
    most: f64,
    /// Whether the work between calls was long enough to be told from stalls and from the probes'
    /// cost.
    is_measured: bool,
}

impl ProbeWindow {
    fn gap_count(&self) -> u64 {
        self.gaps.iter().map(|[count, _]| count).sum()
    }

    fn is_busy(&self) -> bool {
        self.gap_count() >= MIN_GAPS
    }

    /// The total length of the longest gaps, which may be stalls and not work.
    fn suspect_ns(&self) -> f64 {
        let mut left = 2 + self.gap_count() / GAPS_PER_STALL;
        let longest = self.gaps.iter().rev().map(|&[count, sum]| {
            let taken = count.min(left);
            left -= taken;
            sum as f64 * taken as f64 / count.max(1) as f64
        });
        longest.sum()
    }

    /// `went_on` says that the thread was still making calls when the shed interval ended.
    fn scale(&self, interval: &ShedInterval, went_on: bool) -> WindowScale {
        let calls = self.calls.values().map(|amount| amount.calls).sum::<f64>().max(1.0);
        let (gaps, elapsed) = (self.gap_count().max(1) as f64, self.elapsed_ns as f64);
        let between = self.gaps.iter().map(|[_, sum]| sum).sum::<u64>() as f64;
        let (hit, lead) = (self.gap_cost_ns as f64 / gaps, self.lead_ns as f64);
        let inside = (elapsed - between - lead).max(1.0);
        let useful = interval.useful_ns as f64;

        // Each call in the window paid for two hits. Subtracting only one gives a call rate that
        // the program without probes is sure to exceed.
        let by_time =
            interval.elapsed_ns as f64 / (elapsed - calls * hit).max(elapsed / 2.0).max(1.0);
        let suspect = self.suspect_ns();
        let work = (between - suspect.min(self.queued_ns as f64)) / gaps - hit;
        let lull = if lead > MIN_LULL_NS.max(BURST_GAPS * work) { lead } else { 0.0 };
        let by_work = useful / (calls * work + lull).max(1.0);

        // A call's measured length includes one whole hit, which limits how slow hits can have
        // been.
        let slowdown = (inside / calls / self.hit_ns.max(1) as f64).clamp(1.0, MAX_SLOWDOWN);
        let sure_work = (between - suspect) / gaps - 2.0 * hit * slowdown;
        let most = if !self.is_busy() {
            by_time
        } else if sure_work > MIN_CYCLE_NS {
            by_time.max(useful / (calls * sure_work))
        } else {
            interval.elapsed_ns as f64 / (calls * MIN_CYCLE_NS)
        };

        // Waits for peers can be unusually short in a window, but the work between calls cannot. So
        // the rate by work also caps the lower bound.
        let mut least = if self.is_busy() && work > hit { by_time.min(by_work) } else { by_time };
        if !went_on {
            // The calls may have stopped just after the window. Count only as many as fit in the
            // sampled time in MPI, at the length of a probed call.
            least = least.min(interval.inside_ns.values().sum::<u64>() as f64 / inside);
        }
        let is_measured = self.is_busy() && most <= by_work * TOLERANCE;
        WindowScale { least, likely: if is_measured { by_work } else { least }, most, is_measured }
    }
}

/// What the windows before and after a shed interval say about the calls in it.
pub(super) struct WindowEvidence<'a> {
    interval: &'a ShedInterval,
    windows: Vec<(&'a ProbeWindow, WindowScale)>,
    /// How many of these windows measured the work between calls, leaving out one that was already
    /// counted for the previous interval.
    pub newly_measured: u32,
}

impl<'a> WindowEvidence<'a> {
    pub fn new(
        before: Option<&'a ProbeWindow>,
        interval: &'a ShedInterval,
        after: Option<&'a ProbeWindow>,
    ) -> Self {
        let went_on = after.is_some_and(ProbeWindow::is_busy);
        let [before, after] =
            [before, after].map(|it| it.map(|window| (window, window.scale(interval, went_on))));
        let is_opening = |(window, _): &(&ProbeWindow, WindowScale)| window.is_opening;
        let new = before.filter(is_opening).into_iter().chain(after);
        let before = before.filter(|before| !(went_on && is_opening(before)));
        Self {
            interval,
            windows: before.into_iter().chain(after).collect(),
            newly_measured: new.filter(|(_, scale)| scale.is_measured).count() as u32,
        }
    }

    /// Whether a function's count can be called an estimate, after this many windows have measured
    /// the work between calls.
    pub fn suffices(measured_windows: u32, function: Function) -> bool {
        // A polling loop runs until something happens, so it makes far more calls without probes.
        measured_windows >= MIN_MEASURED_WINDOWS && function.kind() != CallKind::Poll
    }

    /// The calls that a shed function had in the interval.
    pub fn calls(&self, function: Function) -> Unseen {
        let mut unseen = self.extrapolate(|window| window.calls.get(&function));
        let shows_rate = |(window, _): &(&ProbeWindow, WindowScale)| {
            window.is_busy() && window.calls.contains_key(&function)
        };
        if !self.windows.iter().any(shows_rate) {
            // No window shows the function's call rate. Its sampled time may be one long call, or a
            // burst of short ones.
            let inside_ns = self.interval.inside_ns.get(&function).copied().unwrap_or(0);
            unseen.most_calls += inside_ns as f64 / MIN_CYCLE_NS;
        }
        unseen
    }

    /// The messages that the shed functions sent in the interval.
    pub fn messages(&self) -> BTreeMap<Addressee, Unseen> {
        let is_shed = |addressee: &&Addressee| match addressee {
            Addressee::Known(_, index) => Function::from_index(usize::from(*index))
                .is_some_and(|function| self.interval.shed.contains(function)),
            Addressee::Early(..) => false,
        };
        let addressees = self.windows.iter().flat_map(|(window, _)| window.messages.keys());
        addressees
            .filter(is_shed)
            .map(|addressee| (*addressee, self.extrapolate(|it| it.messages.get(addressee))))
            .collect()
    }

    fn extrapolate(&self, amount_in: impl Fn(&ProbeWindow) -> Option<&Amount>) -> Unseen {
        let share = 1.0 / self.windows.len() as f64;
        let each = self.windows.iter().map(|(window, scale)| {
            let amount = amount_in(window).copied().unwrap_or_default();
            Unseen {
                least: amount * scale.least,
                likely: amount * (scale.likely * share),
                most_calls: amount.calls * scale.most,
            }
        });
        let both = |a: Unseen, b: Unseen| Unseen {
            least: Amount {
                calls: a.least.calls.min(b.least.calls),
                bytes: a.least.bytes.min(b.least.bytes),
            },
            likely: a.likely + b.likely,
            most_calls: a.most_calls.max(b.most_calls),
        };
        each.reduce(both).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests;
