use lockstep_abi::{BUCKETS, MessagePeer};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const HIT_NS: u64 = 700;
const CALLS: u64 = 400;
const SECOND: u64 = 1_000_000_000;

fn send() -> Function {
    Function::from_stem("Send").unwrap()
}

/// A simulated program: a loop of work and one MPI call.
#[derive(Clone, Copy, Debug)]
struct LoopProgram {
    work_ns: u64,
    call_ns: u64,
}

/// Disturbances of a window that the observer cannot see.
#[derive(Clone, Debug)]
struct Noise {
    /// How many times their calibrated cost the hits take.
    slowdown: f64,
    /// Each stall lengthens a different gap.
    stalls_ns: Vec<u64>,
}

const QUIET: Noise = Noise { slowdown: 1.0, stalls_ns: Vec::new() };

impl LoopProgram {
    fn window(self, noise: &Noise) -> ProbeWindow {
        let hit = (HIT_NS as f64 * noise.slowdown) as u64;
        let mut gaps = vec![[0; 2]; BUCKETS];
        let stalls = noise.stalls_ns.iter().copied().chain(std::iter::repeat(0));
        for gap in stalls.take(CALLS as usize).map(|stall| self.work_ns + hit + stall) {
            let [count, sum] = &mut gaps[gap.ilog2() as usize + 1];
            (*count, *sum) = (*count + 1, *sum + gap);
        }
        let calls = Amount { calls: CALLS as f64, bytes: 8.0 * CALLS as f64 };
        ProbeWindow {
            elapsed_ns: gaps.iter().map(|[_, sum]| sum).sum::<u64>() + CALLS * (self.call_ns + hit),
            calls: [(send(), calls)].into(),
            gaps,
            gap_cost_ns: CALLS * HIT_NS,
            hit_ns: HIT_NS,
            ..ProbeWindow::default()
        }
    }

    fn calls_a_second(self) -> u64 {
        SECOND / (self.work_ns + self.call_ns)
    }

    /// One second without probes.
    fn interval(self) -> ShedInterval {
        ShedInterval {
            shed: [send()].into_iter().collect(),
            elapsed_ns: SECOND,
            useful_ns: self.calls_a_second() * self.work_ns,
            inside_ns: [(send(), self.calls_a_second() * self.call_ns)].into(),
        }
    }
}

/// The estimated count for a run in which the same shed interval follows each window, and whether
/// that count is only a lower bound.
fn count(mut windows: Vec<ProbeWindow>, interval: &ShedInterval) -> (f64, bool) {
    windows[0].is_opening = true;
    let (mut unseen, mut measured_windows) = (Unseen::default(), 0);
    for (nth, before) in windows.iter().enumerate() {
        let evidence = WindowEvidence::new(Some(before), interval, windows.get(nth + 1));
        unseen = unseen + evidence.calls(send());
        measured_windows += evidence.newly_measured;
    }
    let at_least = !(WindowEvidence::suffices(measured_windows, send()) && unseen.is_narrow(0));
    (unseen.amount(at_least).calls, at_least)
}

/// Like [`count`], but divided by the true count, for a program that never changes.
fn ratio(program: LoopProgram, noises: &[Noise]) -> (f64, bool) {
    let windows = noises.iter().map(|noise| program.window(noise)).collect();
    let (count, at_least) = count(windows, &program.interval());
    (count / (program.calls_a_second() * noises.len() as u64) as f64, at_least)
}

const STEADY: LoopProgram = LoopProgram { work_ns: 20_000, call_ns: 400 };
const RAPID: LoopProgram = LoopProgram { work_ns: 330, call_ns: 230 };

#[test]
fn steady_work_gives_an_estimate() {
    let (ratio, at_least) = ratio(STEADY, &[QUIET; 3]);
    assert!(!at_least && (0.99..1.01).contains(&ratio), "{ratio}");
}

#[test]
fn time_lost_inside_calls_does_not_change_the_estimate() {
    let waiting = LoopProgram { call_ns: 3000, ..STEADY }.window(&QUIET);
    let quick = STEADY.window(&QUIET);
    let interval = STEADY.interval();
    assert_eq!(count(vec![waiting; 4], &interval), count(vec![quick; 4], &interval));
}

#[test]
fn one_window_is_not_evidence() {
    assert!(ratio(STEADY, &[QUIET]).1);
}

#[test]
fn slow_hits_do_not_pass_for_work() {
    let slow = Noise { slowdown: 5.0, ..QUIET };
    let (ratio, at_least) = ratio(RAPID, &[slow.clone(), slow]);
    assert!(at_least && ratio <= 1.0, "{ratio}");
}

#[test]
fn several_stalls_do_not_pass_for_work() {
    let stalled = Noise { stalls_ns: vec![3_000_000; 4], ..QUIET };
    let (ratio, at_least) = ratio(RAPID, &[stalled.clone(), stalled]);
    assert!(at_least && ratio <= 1.0, "{ratio}");
}

#[test]
fn a_burst_that_ends_is_not_carried_through_the_computing_after_it() {
    let computing = ShedInterval { useful_ns: SECOND, inside_ns: [].into(), ..RAPID.interval() };
    assert_eq!(count(vec![RAPID.window(&QUIET)], &computing), (0.0, true));
}

#[test]
fn a_burst_that_ends_is_not_carried_through_a_long_wait() {
    let waiting =
        ShedInterval { useful_ns: 0, inside_ns: [(send(), SECOND)].into(), ..RAPID.interval() };
    let silent = ProbeWindow { elapsed_ns: SECOND, ..ProbeWindow::default() };
    assert_eq!(count(vec![RAPID.window(&QUIET), silent], &waiting), (0.0, true));
}

#[test]
fn time_in_a_function_that_no_window_saw_leaves_its_count_open() {
    let (window, wait) = (STEADY.window(&QUIET), Function::from_stem("Wait").unwrap());
    let interval = ShedInterval { inside_ns: [(wait, SECOND / 100)].into(), ..STEADY.interval() };
    assert!(
        !WindowEvidence::new(Some(&window), &interval, Some(&window)).calls(wait).is_narrow(1000)
    );
}

#[test]
fn only_the_messages_of_shed_functions_are_scaled() {
    let to = |stem| {
        Addressee::Known(MessagePeer::World(1), Function::from_stem(stem).unwrap().index() as u16)
    };
    let quarter = Amount { calls: 100.0, bytes: 800.0 };
    let messages = [(to("Send"), quarter), (to("Isend"), quarter)].into();
    let (window, interval) = (ProbeWindow { messages, ..STEADY.window(&QUIET) }, STEADY.interval());
    let evidence = WindowEvidence::new(Some(&window), &interval, Some(&window));
    let scaled: Vec<_> = evidence.messages().iter().map(|(&to, it)| (to, it.likely)).collect();
    assert_eq!(scaled, [(to("Send"), evidence.calls(send()).likely * 0.25)]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_noise_makes_a_count_claim_too_much(
        sizes in [5.0..17.0_f64, 6.0..15.0],
        noises in prop::collection::vec((1.0..12.0, prop::collection::vec(10.0..24.0_f64, 0..6)), 1..5),
    ) {
        let [work_ns, call_ns] = sizes.map(|bits| bits.exp2() as u64);
        let noises: Vec<_> = noises.into_iter().map(|(slowdown, stalls)| Noise {
            slowdown,
            stalls_ns: stalls.iter().map(|bits| bits.exp2() as u64).collect(),
        }).collect();
        let (ratio, at_least) = ratio(LoopProgram { work_ns, call_ns }, &noises);
        let allowed = if at_least { 0.0..=1.0 } else { 1.0 / TOLERANCE..=TOLERANCE };
        prop_assert!(allowed.contains(&ratio), "{ratio} times the truth; at_least is {at_least}");
    }
}
