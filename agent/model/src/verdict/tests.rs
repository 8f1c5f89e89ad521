use super::*;
use crate::look::{Collective, Communicator, Envelope, Peer, Wait};

fn doing(stance: Stance) -> RankLook {
    RankLook { stance, for_s: 2.0, ..RankLook::default() }
}

fn blocked(function: &str, wait: Wait) -> RankLook {
    let wait = Wait { communicator: Communicator::World, bytes: Some(8), ..wait };
    RankLook { function: Some(function.into()), wait: Some(wait), ..doing(Stance::Blocked) }
}

fn receive(peer: Peer, tag: u32) -> RankLook {
    blocked("MPI_Recv", Wait { from: Some(Envelope { peer, tag: Some(tag) }), ..Wait::default() })
}

fn from(rank: u32) -> RankLook {
    receive(Peer::Rank(rank), 0)
}

fn send(rank: u32, tag: u32) -> RankLook {
    let to = Some(Envelope { peer: Peer::Rank(rank), tag: Some(tag) });
    blocked("MPI_Send", Wait { to, ..Wait::default() })
}

fn barrier() -> RankLook {
    blocked("MPI_Barrier", Wait { collective: Some(Collective::Synchronising), ..Wait::default() })
}

fn rooted(function: &str, root: Option<u32>) -> RankLook {
    blocked(function, Wait { collective: Some(Collective::Loose), root, ..Wait::default() })
}

fn with(mut rank: RankLook, change: impl FnOnce(&mut Wait)) -> RankLook {
    rank.wait.as_mut().map(change);
    rank
}

fn look(ranks: impl IntoIterator<Item = RankLook>) -> Look {
    let ranks: Vec<_> = ranks.into_iter().collect();
    let world_size = Some(ranks.len() as u32);
    let ranks = (0..).zip(ranks).map(|(rank, it)| RankLook { rank, world_size, ..it }).collect();
    Look { ranks, ..Look::default() }
}

fn find(ranks: impl IntoIterator<Item = RankLook>) -> Finding {
    Finding::all(&look(ranks)).remove(0)
}

fn verdict(ranks: impl IntoIterator<Item = RankLook>) -> (Verdict, Vec<u32>) {
    let finding = find(ranks);
    (finding.verdict, finding.culprits)
}

fn cycle(ranks: &[u32]) -> Option<Cause> {
    Some(Cause::Cycle { ranks: ranks.into() })
}

#[test]
fn a_cycle_is_found_behind_those_who_wait_for_it() {
    assert_eq!(find([from(2), doing(Stance::Computing), from(3), from(2)]).cause, cycle(&[2, 3]));
    assert_eq!(find([send(1, 0), send(0, 0)]).cause, cycle(&[0, 1]));
    assert_eq!(find([barrier(), from(0), doing(Stance::Computing)]).cause, cycle(&[0, 1]));
    assert_eq!(find([from(0)]).cause, cycle(&[0]));
}

#[test]
fn a_send_and_a_receive_are_stuck_only_if_they_cannot_match() {
    assert_eq!(find([send(1, 7), receive(Peer::Rank(0), 8)]).cause, cycle(&[0, 1]));
    assert_eq!(find([send(1, 7), receive(Peer::Rank(0), 7)]).verdict, Verdict::Stalled);
    assert_eq!(find([send(1, 7), receive(Peer::Any, 7)]).verdict, Verdict::Stalled);
}

#[test]
fn collectives_must_agree_on_function_and_root() {
    let mismatch = Some(Cause::MismatchedCollectives);
    let bcast = |root| rooted("MPI_Bcast", root);
    assert_eq!(find([barrier(), barrier(), bcast(Some(0))]).cause, mismatch);
    assert_eq!(find([bcast(Some(1)), bcast(Some(0))]).cause, mismatch);
    assert_eq!(find([bcast(None), bcast(Some(0))]).verdict, Verdict::Stalled);
    assert_eq!(find([barrier(), barrier()]).verdict, Verdict::Stalled);
}

#[test]
fn a_rank_may_have_passed_a_collective_that_does_not_synchronise() {
    let ranks = [rooted("MPI_Gather", Some(0)), barrier(), doing(Stance::Computing)];
    assert_eq!(verdict(ranks), (Verdict::Straggler, vec![2]));
}

#[test]
fn a_barrier_needs_only_its_own_members() {
    let pair = with(barrier(), |wait| wait.communicator = Communicator::Members(vec![0, 1]));
    assert_eq!(verdict([pair, doing(Stance::Asleep), from(0)]), (Verdict::Straggler, vec![1]));
}

#[test]
fn a_peer_that_has_gone_is_named() {
    for gone in [Stance::Finalized, Stance::Died] {
        let finding = find([from(1), from(2), doing(gone)]);
        assert_eq!((finding.cause, finding.culprits), (Some(Cause::PeerGone), vec![2]));
    }
    let waiting = |for_s| RankLook { for_s, ..blocked("MPI_Waitall", Wait::default()) };
    assert_eq!(find([waiting(2.0), doing(Stance::Died)]).verdict, Verdict::Stalled);
    assert_eq!(find([waiting(40.0), doing(Stance::Died)]).cause, Some(Cause::PeerGone));
}

#[test]
fn a_receive_from_anyone_needs_one_rank_that_can_move() {
    let any = || receive(Peer::Any, 0);
    assert_eq!(find([any(), any()]).cause, Some(Cause::NoSender));
    assert_eq!(verdict([any(), from(0), doing(Stance::Computing)]), (Verdict::Straggler, vec![2]));
}

#[test]
fn nothing_unknown_is_called_a_deadlock() {
    let doubts = [
        receive(Peer::Unknown, 0),
        receive(Peer::Untranslated(0), 0),
        blocked("MPI_Wait", Wait::default()),
        doing(Stance::Polling),
        RankLook { has_other_threads: true, ..from(0) },
        with(from(0), |wait| wait.bytes = Some(1 << 30)),
        with(from(0), |wait| wait.bytes = None),
    ];
    for doubt in doubts {
        assert_eq!(find([from(1), doubt.clone()]).verdict, Verdict::Stalled, "{doubt:?}");
    }
    assert_eq!(find([from(1), doing(Stance::Unknown)]).verdict, Verdict::Unknown);
}

#[test]
fn frozen_and_stopped_ranks_explain_those_who_wait_for_them() {
    assert_eq!(verdict([Stance::Frozen; 2].map(doing)), (Verdict::Frozen, vec![0, 1]));
    assert_eq!(verdict([from(1), doing(Stance::Stopped)]), (Verdict::Frozen, vec![1]));
}

#[test]
fn a_master_with_busy_workers_is_healthy() {
    let worker = || doing(Stance::Computing);
    assert_eq!(find([receive(Peer::Any, 0), worker(), worker()]).verdict, Verdict::Healthy);
}

#[test]
fn a_straggler_shows_in_the_shares_while_calls_return() {
    let at = |share| RankLook { mpi_share: Some(share), ..doing(Stance::Progressing) };
    assert_eq!(verdict([0.9, 0.05, 0.8].map(at)), (Verdict::Straggler, vec![1]));
    assert_eq!(find([0.9, 0.95, 0.8].map(at)).verdict, Verdict::Healthy);
    assert_eq!(find([0.1, 0.05, 0.8].map(at)).verdict, Verdict::Healthy);
}

#[test]
fn machines_prove_together_what_neither_can_alone() {
    let parts = look([from(1), from(0)]).ranks.into_iter();
    let parts: Vec<_> = parts.map(|rank| Look { ranks: vec![rank], ..Look::default() }).collect();
    let alone = Finding::all(&parts[0]).remove(0);
    assert_eq!((alone.verdict, alone.unseen), (Verdict::Unknown, vec![1]));
    assert_eq!(Finding::all(&Look::merge(parts.clone()))[0].cause, cycle(&[0, 1]));

    let twice = Finding::all(&Look::merge([parts.clone(), parts].concat()));
    assert!(twice.iter().all(|finding| finding.verdict == Verdict::Unknown));
}

#[test]
fn a_hundred_thousand_ranks_fall_into_a_few_groups() {
    let chain = (1..=50_000).map(from).chain([doing(Stance::Computing)]);
    let finding = find(chain.chain((0..49_999).map(|_| barrier())));
    assert_eq!((finding.verdict, &*finding.culprits), (Verdict::Straggler, &[50_000][..]));
    let sizes: Vec<_> = finding.groups.iter().map(|group| group.ranks.len()).collect();
    assert_eq!(sizes, [50_000, 49_999, 1]);
}
