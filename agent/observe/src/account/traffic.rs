//! Sums a rank's messages by peer.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use lockstep_abi::{Addressee, Function, MessagePeer};
use lockstep_model::{Accuracy, CallTotals, Flow, PeerTraffic, Traffic};

use super::bounded::room_for;
use super::thread::ThreadAccount;
use crate::reading::ThreadTables;

/// Messages and bytes by receiver, summed over threads.
#[derive(Clone, Debug, Default)]
pub(super) struct MessageSums {
    /// What the probes saw, and the estimate of what they did not.
    flows: BTreeMap<Addressee, (Flow, Flow)>,
    overflow: Flow,
    unsized_messages: u64,
}

fn add(flow: &mut Flow, messages: u64, bytes: u64) {
    flow.messages = flow.messages.saturating_add(messages);
    flow.bytes = flow.bytes.saturating_add(bytes);
}

impl MessageSums {
    pub fn add(&mut self, tables: &ThreadTables, account: &ThreadAccount) {
        let (messages, bytes) = tables.spilled_messages;
        add(&mut self.overflow, messages, bytes);
        self.unsized_messages = self.unsized_messages.saturating_add(tables.unsized_messages);
        for row in &tables.messages {
            let flow = room_for(&mut self.flows, Addressee::from_key(row.key));
            add(flow.map_or(&mut self.overflow, |(seen, _)| seen), row.count, row.sum);
        }
        for (addressee, [messages, bytes]) in account.estimator.unseen_messages() {
            if let Some((_, unseen)) = room_for(&mut self.flows, addressee) {
                add(unseen, messages.round() as u64, bytes.round() as u64);
            }
        }
    }

    /// `world_rank` gives a receiver's rank in `MPI_COMM_WORLD`. `is_whole` says that any missed
    /// send shows in `calls`, as a count that is not exact.
    pub fn report(
        &self,
        calls: &BTreeMap<Function, CallTotals>,
        is_whole: bool,
        world_rank: impl Fn(Addressee) -> Option<u32>,
    ) -> Traffic {
        let has_early = self.flows.keys().any(|it| matches!(it, Addressee::Early(..)));
        let judge = |(function, call): (&Function, &CallTotals)| match function.sends_messages() {
            // `MPI_Start` does not name its receiver. If a request's size is unknown, the call that
            // prepared it was missed, and so was its message. And messages to a receiver that was
            // not yet translated get no estimate.
            true if function.signature().starts()
                && (call.bytes.is_none() || has_early && !call.exact) =>
            {
                Accuracy::Incomplete
            }
            true if call.at_least => Accuracy::Incomplete,
            true if !call.exact && call.bytes.is_some() && call.bytes_range.is_none() => {
                Accuracy::Incomplete
            }
            true if !call.exact => Accuracy::Estimated,
            _ => Accuracy::Exact,
        };
        let of_calls = calls.iter().map(judge).max().unwrap_or(Accuracy::Exact);
        let mut traffic = Traffic {
            overflow: self.overflow,
            unsized_messages: self.unsized_messages,
            ..Traffic::default()
        };
        // Incomplete traffic is shown as a lower bound for every peer. So if anything is in doubt,
        // no peer gets an estimate.
        let is_complete = is_whole
            && of_calls != Accuracy::Incomplete
            && (self.overflow.messages, self.unsized_messages) == (0, 0)
            && self.flows.keys().all(|&addressee| world_rank(addressee).is_some())
            && self.flows.keys().map(|&it| world_rank(it)).collect::<BTreeSet<_>>().len()
                <= Traffic::MAX_PEERS;

        let mut peers = BTreeMap::<u32, Flow>::new();
        for (&addressee, (seen, unseen)) in &self.flows {
            let flow = match world_rank(addressee) {
                Some(rank) => peers.entry(rank).or_default(),
                None => &mut traffic.untranslated,
            };
            add(flow, seen.messages, seen.bytes);
            if is_complete {
                add(flow, unseen.messages, unseen.bytes);
            }
        }
        let mut peers: Vec<_> = peers.into_iter().filter(|(_, flow)| flow.messages > 0).collect();
        peers.sort_by_key(|(_, flow)| Reverse((flow.bytes, flow.messages)));
        for (_, flow) in peers.drain(Traffic::MAX_PEERS.min(peers.len())..) {
            add(&mut traffic.overflow, flow.messages, flow.bytes);
        }
        peers.sort_by_key(|&(rank, _)| rank);
        let peer = |(rank, Flow { messages, bytes })| PeerTraffic { rank, messages, bytes };
        traffic.peers = peers.into_iter().map(peer).collect();
        Traffic { accuracy: if is_complete { of_calls } else { Accuracy::Incomplete }, ..traffic }
    }
}

/// The world rank of a peer that the probes or the PMPI library have translated.
pub(crate) fn world_rank(peer: MessagePeer, own: Option<u32>) -> Option<u32> {
    match peer {
        MessagePeer::World(rank) => Some(rank),
        MessagePeer::Own => own,
        MessagePeer::Untranslated => None,
    }
}

#[cfg(test)]
mod tests {
    use lockstep_abi::ThreadBlock;

    use super::*;
    use crate::counters::ThreadCounters;

    fn report(stem: &str, peers: impl IntoIterator<Item = (MessagePeer, u64)>) -> Traffic {
        let function = Function::from_stem(stem).unwrap();
        // SAFETY: all zeroes is a fresh block.
        let block = unsafe { Box::<ThreadBlock>::new_zeroed().assume_init() };
        for (peer, bytes) in peers {
            block.sent_to(Addressee::Known(peer, function.index() as u16), Some(bytes));
        }
        let mut messages = MessageSums::default();
        let thread = ThreadCounters { index: 0, tid: None, block: &block, spans: None };
        messages.add(&thread.tables(), &ThreadAccount::default());
        let calls = [(function, CallTotals { exact: true, ..CallTotals::default() })].into();
        messages.report(&calls, true, |addressee| match addressee {
            Addressee::Known(peer, _) => world_rank(peer, Some(3)),
            Addressee::Early(..) => None,
        })
    }

    #[test]
    fn one_peer_by_two_names_is_one_row() {
        let traffic = report("Send", [(MessagePeer::Own, 8), (MessagePeer::World(3), 16)]);
        assert_eq!(traffic.peers, [PeerTraffic { rank: 3, messages: 2, bytes: 24 }]);
        assert_eq!(traffic.accuracy, Accuracy::Exact);
    }

    #[test]
    fn what_cannot_be_placed_is_counted_apart_and_marked() {
        let traffic = report("Send", [(MessagePeer::Untranslated, 8), (MessagePeer::World(0), 1)]);
        assert_eq!(traffic.untranslated, Flow { messages: 1, bytes: 8 });
        assert_eq!(traffic.accuracy, Accuracy::Incomplete);
        assert_eq!(report("Send_init", []).accuracy, Accuracy::Exact);
        assert_eq!(report("Start", []).accuracy, Accuracy::Incomplete, "its size is unknown");
    }

    #[test]
    fn of_ten_thousand_peers_the_heaviest_stay_and_the_sums_are_true() {
        let bytes = |rank| if rank % 1000 == 0 { 1000 } else { 1 };
        let traffic =
            report("Isend", (0..10_000).map(|rank| (MessagePeer::World(rank), bytes(rank))));
        assert_eq!((traffic.peers.len(), traffic.accuracy), (256, Accuracy::Incomplete));
        assert_eq!(traffic.peers.iter().filter(|peer| peer.bytes == 1000).count(), 10);
        let listed: u64 = traffic.peers.iter().map(|peer| peer.bytes).sum();
        assert_eq!((traffic.overflow.messages, listed + traffic.overflow.bytes), (9744, 19_990));
    }
}
