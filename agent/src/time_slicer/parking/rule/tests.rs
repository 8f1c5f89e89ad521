use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// A job's ranks on a virtual clock. The rule is run at the times that it asks for, and on each
/// call that would cause a wake-up.
struct SimulatedJob {
    rule: ParkingRule,
    state: SimulatedRanks,
    now: Time,
    decision: ParkingDecision,
    missed: u32,
}

struct SimulatedRanks {
    states: Vec<CallState>,
    dispatches: Vec<u64>,
}

impl RankStates for SimulatedRanks {
    fn states(&self) -> &[CallState] {
        &self.states
    }

    fn dispatches(&self, rank: usize) -> Option<u64> {
        Some(self.dispatches[rank])
    }
}

impl SimulatedJob {
    fn new(ranks: usize) -> Self {
        let states = vec![CallState { is_clear: true, ..CallState::default() }; ranks];
        let (state, now) = (SimulatedRanks { states, dispatches: vec![1; ranks] }, Time::default());
        let mut job = Self {
            rule: ParkingRule::new(ranks, now),
            state,
            now,
            decision: ParkingDecision::default(),
            missed: 0,
        };
        job.check();
        job.pass(1000);
        job
    }

    fn check(&mut self) {
        self.decision = self.rule.check(self.now, &self.state);
        self.missed += u32::from(self.decision.missed_deadline);
    }

    fn pass(&mut self, microseconds: u64) {
        let end = self.now + Duration::from_micros(microseconds);
        while let Some(at) = self.decision.check_at.filter(|&at| at <= end) {
            assert!(at > self.now);
            self.now = at;
            self.check();
        }
        self.now = end;
    }

    fn enter(&mut self, rank: usize, stem: &str) {
        let call = &mut self.state.states[rank];
        (call.calls, call.inside) = (call.calls + 1, Function::from_stem(stem));
        if self.decision.wake_on.contains(&Function::from_stem(stem).unwrap().kind()) {
            self.check();
        }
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
    job.pass(4100);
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
    job.pass(200);
    assert!(job.parked().is_empty());
    job.pass(100);
    assert_eq!(job.parked(), [0]);
}

#[test]
fn one_sided_access_and_unclear_ranks_keep_all_running() {
    let mut job = SimulatedJob::new(3);
    job.enter(0, "Barrier");
    job.enter(1, "Win_unlock");
    job.pass(10_000);
    assert!(job.parked().is_empty());
    job.leave(1);
    job.state.states[2].is_clear = false;
    job.pass(500_000);
    assert!(job.parked().is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_park_ends_and_some_rank_always_runs(steps in prop::collection::vec((0..4_usize, 0..5_usize, 0..18_u32), 1..80)) {
        let mut job = SimulatedJob::new(4);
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
                prop_assert!(job.decision.wake_on == CallKind::COUNTED && job.now < job.rule.parked_at + MAX_PARK);
            }
        }
    }
}
