use super::*;
use crate::inspection::{Collective, Communicator, PeerAndTag, Wait, WaitPeer};

fn doing(state: WaitState) -> RankInspection {
    RankInspection { state, for_s: 2.0, ..RankInspection::default() }
}

fn blocked(function: &str, wait: Wait) -> RankInspection {
    let wait = Wait { communicator: Communicator::World, bytes: Some(8), ..wait };
    RankInspection {
        function: Some(function.into()),
        wait: Some(wait),
        ..doing(WaitState::Blocked)
    }
}

fn receive(peer: WaitPeer, tag: u32) -> RankInspection {
    blocked("MPI_Recv", Wait { from: Some(PeerAndTag { peer, tag: Some(tag) }), ..Wait::default() })
}

fn from(rank: u32) -> RankInspection {
    receive(WaitPeer::Rank(rank), 0)
}

fn send(rank: u32, tag: u32) -> RankInspection {
    let to = Some(PeerAndTag { peer: WaitPeer::Rank(rank), tag: Some(tag) });
    blocked("MPI_Send", Wait { to, ..Wait::default() })
}

fn barrier() -> RankInspection {
    blocked("MPI_Barrier", Wait { collective: Some(Collective::Synchronising), ..Wait::default() })
}

fn rooted(function: &str, root: Option<u32>) -> RankInspection {
    blocked(function, Wait { collective: Some(Collective::Loose), root, ..Wait::default() })
}

fn with(mut rank: RankInspection, change: impl FnOnce(&mut Wait)) -> RankInspection {
    change(rank.wait.as_mut().unwrap());
    rank
}

fn inspection(ranks: impl IntoIterator<Item = RankInspection>) -> Inspection {
    let ranks: Vec<_> = ranks.into_iter().collect();
    let world_size = Some(ranks.len() as u32);
    let ranks =
        (0..).zip(ranks).map(|(rank, it)| RankInspection { rank, world_size, ..it }).collect();
    Inspection { ranks, ..Inspection::default() }
}

fn find(ranks: impl IntoIterator<Item = RankInspection>) -> HangDiagnosis {
    HangDiagnosis::all(&inspection(ranks)).remove(0)
}

fn verdict(ranks: impl IntoIterator<Item = RankInspection>) -> (Verdict, Vec<u32>) {
    let diagnosis = find(ranks);
    (diagnosis.verdict, diagnosis.culprits)
}

fn cycle(ranks: &[u32]) -> Option<DeadlockCause> {
    Some(DeadlockCause::Cycle { ranks: ranks.into() })
}

#[test]
fn a_cycle_is_found_behind_those_who_wait_for_it() {
    assert_eq!(
        find([from(2), doing(WaitState::Computing), from(3), from(2)]).cause,
        cycle(&[2, 3])
    );
    assert_eq!(find([send(1, 0), send(0, 0)]).cause, cycle(&[0, 1]));
    assert_eq!(find([barrier(), from(0), doing(WaitState::Computing)]).cause, cycle(&[0, 1]));
    assert_eq!(find([from(0)]).cause, cycle(&[0]));
}

#[test]
fn a_send_and_a_receive_are_stuck_only_if_they_cannot_match() {
    assert_eq!(find([send(1, 7), receive(WaitPeer::Rank(0), 8)]).cause, cycle(&[0, 1]));
    assert_eq!(find([send(1, 7), receive(WaitPeer::Rank(0), 7)]).verdict, Verdict::Stalled);
    assert_eq!(find([send(1, 7), receive(WaitPeer::Any, 7)]).verdict, Verdict::Stalled);
}

#[test]
fn collectives_must_agree_on_function_and_root() {
    let mismatch = Some(DeadlockCause::MismatchedCollectives);
    let bcast = |root| rooted("MPI_Bcast", root);
    assert_eq!(find([barrier(), barrier(), bcast(Some(0))]).cause, mismatch);
    assert_eq!(find([bcast(Some(1)), bcast(Some(0))]).cause, mismatch);
    assert_eq!(find([bcast(None), bcast(Some(0))]).verdict, Verdict::Stalled);
    assert_eq!(find([barrier(), barrier()]).verdict, Verdict::Stalled);
}

#[test]
fn a_rank_may_have_passed_a_collective_that_does_not_synchronise() {
    let ranks = [rooted("MPI_Gather", Some(0)), barrier(), doing(WaitState::Computing)];
    assert_eq!(verdict(ranks), (Verdict::Straggler, vec![2]));
}

#[test]
fn a_barrier_needs_only_its_own_members() {
    let pair = with(barrier(), |wait| wait.communicator = Communicator::Members(vec![0, 1]));
    assert_eq!(verdict([pair, doing(WaitState::Asleep), from(0)]), (Verdict::Straggler, vec![1]));
}

#[test]
fn a_peer_that_has_gone_is_named() {
    for gone in [WaitState::Finalized, WaitState::Died] {
        let diagnosis = find([from(1), from(2), doing(gone)]);
        assert_eq!((diagnosis.cause, diagnosis.culprits), (Some(DeadlockCause::PeerGone), vec![2]));
    }
    let waiting = |for_s| RankInspection { for_s, ..blocked("MPI_Waitall", Wait::default()) };
    assert_eq!(find([waiting(2.0), doing(WaitState::Died)]).verdict, Verdict::Stalled);
    assert_eq!(find([waiting(40.0), doing(WaitState::Died)]).cause, Some(DeadlockCause::PeerGone));
}

#[test]
fn a_receive_from_anyone_needs_one_rank_that_can_move() {
    let any = || receive(WaitPeer::Any, 0);
    assert_eq!(find([any(), any()]).cause, Some(DeadlockCause::NoSender));
    assert_eq!(
        verdict([any(), from(0), doing(WaitState::Computing)]),
        (Verdict::Straggler, vec![2])
    );
}

#[test]
fn nothing_unknown_is_called_a_deadlock() {
    let doubts = [
        receive(WaitPeer::Unknown, 0),
        receive(WaitPeer::Untranslated(0), 0),
        blocked("MPI_Wait", Wait::default()),
        doing(WaitState::Polling),
        RankInspection { has_other_threads: true, ..from(0) },
        with(from(0), |wait| wait.bytes = Some(1 << 30)),
        with(from(0), |wait| wait.bytes = None),
    ];
    for doubt in doubts {
        assert_eq!(find([from(1), doubt.clone()]).verdict, Verdict::Stalled, "{doubt:?}");
    }
    assert_eq!(find([from(1), doing(WaitState::Unknown)]).verdict, Verdict::Unknown);
}

#[test]
fn frozen_and_stopped_ranks_explain_those_who_wait_for_them() {
    assert_eq!(verdict([WaitState::Frozen; 2].map(doing)), (Verdict::Frozen, vec![0, 1]));
    assert_eq!(verdict([from(1), doing(WaitState::Stopped)]), (Verdict::Frozen, vec![1]));
}

#[test]
fn a_master_with_busy_workers_is_healthy() {
    let worker = || doing(WaitState::Computing);
    assert_eq!(find([receive(WaitPeer::Any, 0), worker(), worker()]).verdict, Verdict::Healthy);
}

#[test]
fn a_straggler_shows_in_the_shares_while_calls_return() {
    let at = |share| RankInspection { mpi_share: Some(share), ..doing(WaitState::Progressing) };
    assert_eq!(verdict([0.9, 0.05, 0.8].map(at)), (Verdict::Straggler, vec![1]));
    assert_eq!(find([0.9, 0.95, 0.8].map(at)).verdict, Verdict::Healthy);
    assert_eq!(find([0.1, 0.05, 0.8].map(at)).verdict, Verdict::Healthy);
}

#[test]
fn machines_prove_together_what_neither_can_alone() {
    let parts = inspection([from(1), from(0)]).ranks.into_iter();
    let parts: Vec<_> =
        parts.map(|rank| Inspection { ranks: vec![rank], ..Inspection::default() }).collect();
    let alone = HangDiagnosis::all(&parts[0]).remove(0);
    assert_eq!((alone.verdict, alone.unseen), (Verdict::Unknown, vec![1]));
    assert_eq!(HangDiagnosis::all(&Inspection::merge(parts.clone()))[0].cause, cycle(&[0, 1]));

    let twice = HangDiagnosis::all(&Inspection::merge([parts.clone(), parts].concat()));
    assert!(twice.iter().all(|diagnosis| diagnosis.verdict == Verdict::Unknown));
}

#[test]
fn a_hundred_thousand_ranks_fall_into_a_few_groups() {
    let chain = (1..=50_000).map(from).chain([doing(WaitState::Computing)]);
    let diagnosis = find(chain.chain((0..49_999).map(|_| barrier())));
    assert_eq!((diagnosis.verdict, &*diagnosis.culprits), (Verdict::Straggler, &[50_000][..]));
    let sizes: Vec<_> = diagnosis.groups.iter().map(|group| group.ranks.len()).collect();
    assert_eq!(sizes, [50_000, 49_999, 1]);
}
