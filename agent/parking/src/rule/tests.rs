use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use lockstep_abi::Function;

use super::*;

/// A job's ranks on a virtual clock. The rule is run at the times that it asks for, and on each
/// call that would cause a wake-up.
struct SimulatedJob {
    rule: ParkingRule,
    state: SimulatedRanks,
    decision: ParkingDecision,
    missed: u64,
}

struct SimulatedRanks {
    now: Time,
    states: Vec<CallState>,
    dispatches: Vec<u64>,
    called_at: Vec<Time>,
}

impl RankStates for SimulatedRanks {
    fn states(&self) -> &[CallState] {
        &self.states
    }

    fn call_age(&self, rank: usize) -> Duration {
        self.now.since(self.called_at[rank])
    }

    fn dispatches(&self, rank: usize) -> Option<u64> {
        Some(self.dispatches[rank])
    }
}

impl SimulatedJob {
    fn new(ranks: usize) -> Self {
        let (now, states) = (Time::default(), vec![CallState::default(); ranks]);
        let state =
            SimulatedRanks { now, states, dispatches: vec![1; ranks], called_at: vec![now; ranks] };
        let rule = ParkingRule::new(ranks, false, now);
        let mut job = Self { rule, state, decision: ParkingDecision::default(), missed: 0 };
        job.check();
        job.pass(1000);
        job
    }

    fn check(&mut self) {
        self.decision = self.rule.check(self.state.now, &self.state);
        self.missed += self.decision.missed_deadlines;
    }

    fn pass(&mut self, microseconds: u64) {
        let end = self.state.now + Duration::from_micros(microseconds);
        while let Some(at) = self.decision.check_at.filter(|&at| at <= end) {
            assert!(at > self.state.now);
            self.state.now = at;
            self.check();
        }
        self.state.now = end;
    }

    fn enter(&mut self, rank: usize, stem: &str) {
        let (call, function) = (&mut self.state.states[rank], Function::from_stem(stem).unwrap());
        match function.kind() {
            CallKind::Poll => call.polls += 1,
            _ => (call.calls, call.inside) = (call.calls + 1, Some(function)),
        }
        self.state.called_at[rank] = self.state.now;
        if self.rule.wake_on(rank).contains(&function.kind()) {
            self.check();
        }
    }

    /// Makes the ranks a line, in which each exchanges messages with those beside it.
    fn in_a_line(mut self) -> Self {
        let last = self.state.states.len() as u32 - 1;
        let sends = |rank| (rank, Some((rank + 1..=last).take(1).collect()));
        self.rule.neighbours = Neighbours::from_traffic(&Vec::from_iter((0..=last).map(sends)));
        self
    }

    fn leave(&mut self, rank: usize) {
        self.state.states[rank].inside = None;
    }

    fn parked(&self) -> Vec<usize> {
        (0..self.state.states.len()).filter(|&rank| self.rule.is_parked(rank)).collect()
    }
}

#[test]
fn a_waiting_rank_is_parked_after_its_grace_until_a_peer_calls() {
    let mut job = SimulatedJob::new(2);
    job.enter(0, "Recv");
    assert!(job.parked().is_empty());
    job.pass(100);
    assert_eq!(job.parked(), [0]);
    job.enter(1, "Isend");
    assert!(job.parked().is_empty());
}

#[test]
fn nobody_is_parked_while_a_transfer_has_both_sides_in_mpi() {
    let mut job = SimulatedJob::new(2);
    job.enter(0, "Recv");
    job.enter(1, "Send");
    job.pass(1_000_000);
    assert!(job.parked().is_empty());
}

#[test]
fn only_the_last_arrival_at_a_barrier_wakes_the_rest() {
    let mut job = SimulatedJob::new(3);
    job.enter(0, "Barrier");
    job.pass(1000);
    job.enter(1, "Barrier");
    assert_eq!(job.parked(), [0]);
    job.pass(1000);
    assert_eq!(job.parked(), [0, 1]);
    job.enter(2, "Barrier");
    job.leave(2);
    job.state.dispatches = vec![2; 3];
    job.pass(10_000);
    assert!(job.parked().is_empty());
}

#[test]
fn a_woken_rank_is_not_parked_again_before_it_has_run() {
    let mut job = SimulatedJob::new(2);
    job.enter(0, "Recv");
    job.pass(1000);
    job.enter(1, "Send");
    job.leave(1);
    job.pass(10_000);
    assert!(job.parked().is_empty());
    job.state.dispatches[0] += 1;
    job.pass(12_000);
    assert_eq!(job.parked(), [0]);
}

#[test]
fn a_wrong_guess_lengthens_the_grace() {
    let mut job = SimulatedJob::new(2);
    job.enter(0, "Recv");
    job.pass(26_000);
    assert_eq!((job.parked().len(), job.missed), (0, 1));
    job.leave(0);
    job.pass(5000);
    job.enter(0, "Recv");
    job.pass(150);
    assert!(job.parked().is_empty());
    job.pass(100);
    assert_eq!(job.parked(), [0]);
}

#[test]
fn one_sided_access_keeps_all_running() {
    let mut job = SimulatedJob::new(3);
    job.enter(0, "Barrier");
    job.enter(1, "Win_unlock");
    job.pass(10_000);
    assert!(job.parked().is_empty());
    job.leave(1);
    job.pass(5000);
    assert_eq!(job.parked(), [0]);
}

#[test]
fn a_rank_is_woken_by_its_neighbours_and_not_by_others() {
    let mut job = SimulatedJob::new(4).in_a_line();
    job.enter(0, "Waitall");
    job.pass(1000);
    job.enter(3, "Isend");
    job.leave(3);
    job.pass(1000);
    assert_eq!(job.parked(), [0]);
    job.enter(1, "Isend");
    assert!(job.parked().is_empty());
}

#[test]
fn a_loop_of_polls_is_a_wait_and_a_poll_between_pieces_of_work_is_not() {
    for (gap_us, is_parked) in [(5, true), (500, false)] {
        let mut job = SimulatedJob::new(2);
        for _ in 0..100 {
            if !job.rule.is_parked(0) {
                job.enter(0, "Test");
                job.pass(gap_us);
            }
        }
        assert_eq!(job.rule.is_parked(0), is_parked);
        job.enter(1, "Isend");
        assert!(job.parked().is_empty());
    }
}

#[test]
fn a_steady_wait_is_mostly_parked_and_over_before_the_rank_is_needed() {
    let (mut job, mut parked_us, mut late) = (SimulatedJob::new(2), 0, 0);
    job.rule.wakes_early = true;
    for step in 0..200 {
        job.enter(0, "Recv");
        for _ in 0..if step % 20 == 19 { 400 } else { 200 } {
            job.pass(10);
            parked_us += 10 * job.parked().len();
            job.state.dispatches[0] += u64::from(job.parked().is_empty());
        }
        late += job.parked().len();
        job.enter(1, "Send");
        job.pass(20);
        [0, 1].into_iter().for_each(|rank| job.leave(rank));
        job.pass(300);
    }
    assert!(late <= 25 && parked_us > 200 * 1700, "{late} {parked_us}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_park_ends_and_some_rank_always_runs(steps in prop::collection::vec((0..4_usize, 0..5_usize, 0..18_u32), 1..80), is_line: bool, wakes_early: bool) {
        let mut job = if is_line { SimulatedJob::new(4).in_a_line() } else { SimulatedJob::new(4) };
        job.rule.wakes_early = wakes_early;
        for (rank, call, pause) in steps {
            if !job.rule.is_parked(rank) {
                job.state.dispatches[rank] += 1;
                match job.state.states[rank].inside {
                    Some(_) => job.leave(rank),
                    None => job.enter(rank, ["Barrier", "Recv", "Waitall", "Isend", "Bcast"][call]),
                }
            }
            job.pass(1 << pause);
            let parked = job.parked();
            prop_assert!(parked.len() < 4);
            prop_assert!(parked.iter().all(|&rank| job.state.states[rank].inside.is_some()));
            if !parked.is_empty() {
                let began = parked.iter().map(|&rank| job.rule.ranks[rank].park().unwrap().at).min();
                prop_assert!(job.decision.check_at.unwrap() <= began.unwrap() + MAX_PARK);
                // No call goes unnoticed: it wakes the agent, or a check is about to come.
                let is_soon = job.decision.check_at.unwrap() <= job.state.now + MAX_BUSY_RECHECK;
                prop_assert!(is_soon || (0..4).all(|rank| job.rule.wake_on(rank) == CallKind::COUNTED));
            }
        }
    }
}
