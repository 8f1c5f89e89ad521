//! Works out how many bytes a call sends, and to which rank: from the call's arguments or, for a
//! persistent request, from the arguments that prepared the request.

use lockstep_abi::communicator::{CommMember, CommShape};
use lockstep_abi::persistent::MAX_RETURNING;
use lockstep_abi::probe::{Loss, RankSlot, ThreadSlot};
use lockstep_abi::{Addressee, MessagePeer, MpiAbi, Persistence, Prepared, Signature, count_in};

use crate::registers::{CallArguments, read_word};
use crate::{losses, maps};

/// How many requests one run of `on_starts` counts. The verifier checks every iteration of a loop,
/// so the loop must be short. The kernel allows 32 or 33 tail calls, and an `MPI_Startall` that
/// needs more is counted without a size.
const REQUESTS_PER_RUN: u64 = 32;

/// Records the bytes and the receiver of one thread's current call.
pub struct SendRecorder<'a> {
    pub rank: &'a RankSlot,
    pub thread: &'a ThreadSlot,
}

impl SendRecorder<'_> {
    #[inline(always)]
    fn abi(&self) -> MpiAbi {
        MpiAbi::from_word(self.rank.abi.get())
    }

    /// Runs at a call's entry. Returns whether the call starts persistent requests, which
    /// [`Self::start_some`] then counts.
    #[inline(always)]
    pub fn on_entry(&self, function: usize, arguments: &CallArguments) -> bool {
        self.thread.returning_count.set(0);
        let Some(signature) = maps::signature(function) else { return false };
        match signature.persistence {
            Persistence::Starts => self.thread.starting.begin(1, arguments.first()),
            Persistence::StartsAll => {
                let count = count_in(arguments.first(), false);
                let Some((count, first)) = count.zip(arguments.get(1)) else { return false };
                self.thread.starting.begin(count, first);
            }
            Persistence::Frees => {
                if let Some(handle) = self.request_at(arguments.first()) {
                    maps::forget_request(self.rank.request_space.get(), handle);
                }
            }
            _ => self.send_or_prepare(function, signature, arguments),
        }
        signature.starts()
    }

    /// Runs at a call's exit, when MPI has written the request handles that the call returns.
    #[inline(always)]
    pub fn on_exit(&self) {
        let (count, space) = (self.thread.returning_count.get(), self.rank.request_space.get());
        if space == 0 {
            return;
        }
        for index in 0..MAX_RETURNING {
            if index as u64 >= count {
                break;
            }
            let returning = &self.thread.returning[index];
            if let Some(handle) = self.request_at(returning.at.get()) {
                maps::remember_request(space, handle, &returning.prepared());
            }
        }
    }

    #[inline(always)]
    fn send_or_prepare(&self, function: usize, signature: &Signature, arguments: &CallArguments) {
        let bytes = self.bytes(function, signature, arguments);
        let addressee = self
            .receiver(signature, arguments)
            .map(|(communicator, rank)| self.translate(communicator, rank, function));
        if signature.request == 0 {
            if let Some(bytes) = bytes {
                self.thread.block.sent(bytes);
            }
            if let Some(addressee) = addressee {
                self.thread.block.sent_to(addressee, bytes);
            }
        } else if let Some(at) = arguments.get(signature.request) {
            let may_move = signature.persistence == Persistence::PreparesBuffered
                && matches!(self.abi(), MpiAbi::OpenMpi { .. });
            self.expect(at, &Prepared::new(bytes, addressee, may_move));
        }
    }

    /// Queues a persistent request for [`Self::on_exit`], which reads its handle from address `at`.
    #[inline(always)]
    fn expect(&self, at: u64, prepared: &Prepared) {
        let count = self.thread.returning_count.get();
        if let Some(returning) = self.thread.returning.get(core::hint::black_box(count as usize)) {
            returning.set(at, prepared);
            self.thread.returning_count.set(count + 1);
        }
    }

    #[inline(always)]
    fn bytes(
        &self,
        function: usize,
        signature: &Signature,
        arguments: &CallArguments,
    ) -> Option<u64> {
        let abi = self.abi();
        let is_in_place = || Some(abi.is_in_place(arguments.first()));
        let items = signature.items(abi, function % 2 == 1, is_in_place, |it| arguments.get(it))?;
        items.bytes(|datatype| {
            let read = |address| {
                let size = read_word(address);
                if size.is_none() {
                    losses::count(Loss::UnreadableArgument);
                }
                size
            };
            abi.size(datatype, read).or_else(|| self.rank.datatypes.size(abi, datatype, read_word))
        })
    }

    /// The communicator and the rank that a message goes to. `None` if the call sends no message to
    /// one rank, or if the rank is negative (`MPI_PROC_NULL`).
    #[inline(always)]
    fn receiver(&self, signature: &Signature, arguments: &CallArguments) -> Option<(u64, u32)> {
        if signature.communicator == 0 {
            return None;
        }
        let rank = u32::try_from(arguments.get(signature.rank)? as i32).ok()?;
        Some((self.abi().handle(arguments.get(signature.communicator).unwrap_or(0)), rank))
    }

    #[inline(always)]
    fn translate(&self, communicator: u64, rank: u32, function: usize) -> Addressee {
        let layout = &self.rank.layout;
        let peer = match communicator {
            0 => MessagePeer::Untranslated,
            handle if handle == layout.world.get() => MessagePeer::World(rank),
            handle if handle == layout.own.get() => MessagePeer::Own,
            handle if layout.is(CommShape::Pending) => match Addressee::early(handle, rank) {
                None => MessagePeer::Untranslated,
                Some(early) => return early,
            },
            handle => match layout.member(self.abi(), handle, rank, read_word) {
                Some(CommMember::World(rank)) => MessagePeer::World(rank),
                Some(CommMember::Beyond) | None => MessagePeer::Untranslated,
            },
        };
        Addressee::Known(peer, function as u16)
    }

    #[inline(always)]
    fn request_width(&self) -> u64 {
        if self.abi() == MpiAbi::Mpich { 4 } else { 8 }
    }

    /// Reads a request handle. MPICH's is an `int`, and eight bytes from there could cross into an
    /// unmapped page, so this reads the aligned word that contains the handle.
    #[inline(always)]
    fn request_at(&self, address: u64) -> Option<u64> {
        let mask = u64::MAX >> (64 - 8 * self.request_width());
        Some(read_word(address & !7)? >> ((address & 4) * 8) & mask)
    }

    /// Counts the next few requests that the call starts. Returns whether any are left.
    #[inline(always)]
    pub fn start_some(&self) -> bool {
        let (space, starting) = (self.rank.request_space.get(), &self.thread.starting);
        for _ in 0..REQUESTS_PER_RUN {
            let Some(at) = starting.take(self.request_width()) else { break };
            let Some(handle) = self.request_at(at) else { continue };
            let Some(prepared) = maps::request(space, handle) else { continue };
            if let Some(bytes) = prepared.start(&self.thread.block) {
                starting.sent(bytes);
            }
            if prepared.may_move() {
                self.expect(at, prepared);
                maps::forget_request(space, handle);
            } else if prepared.untranslated().is_some() {
                starting.untranslated.set(handle);
            }
        }
        // Translate the receiver of a request that was prepared before the agent found the
        // communicator layout. Doing one request a run, outside the loop, spares the verifier.
        if let Some(prepared) = maps::request(space, starting.untranslated.get())
            && let Some((communicator, rank)) = prepared.untranslated()
        {
            prepared.address(self.translate(communicator, rank.into(), 0));
        }
        if let Some(bytes) = starting.total() {
            self.thread.block.sent(bytes);
        }
        starting.has_more()
    }
}
