//! What is remembered of a persistent request, since `MPI_Start` names neither size nor receiver.

use crate::{Addressee, ThreadBlock, Word};

/// What each start of a request sends.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Prepared {
    /// [`UNKNOWN`] if the size is.
    bytes: u64,
    /// The key of its message's [`Addressee`], or 0 if it is no message to one rank.
    addressee: u64,
    /// Non-zero if a start can give it another handle.
    may_move: u64,
}

const UNKNOWN: u64 = u64::MAX;

impl Prepared {
    /// The addressee's function is not used: a message counts for the call that starts it.
    #[inline(always)]
    pub fn new(bytes: Option<u64>, addressee: Option<Addressee>, may_move: bool) -> Self {
        let addressee = addressee.map_or(0, Addressee::to_key);
        Self { bytes: bytes.unwrap_or(UNKNOWN), addressee, may_move: may_move.into() }
    }

    /// Whether a start can give it another handle.
    #[inline(always)]
    pub fn may_move(&self) -> bool {
        self.may_move != 0
    }

    /// The communicator and the rank in it, if the receiver has yet to be translated.
    #[inline(always)]
    pub fn untranslated(&self) -> Option<(u64, u16)> {
        match Addressee::from_key(self.addressee) {
            Addressee::Early(communicator, rank) => Some((communicator, rank)),
            Addressee::Known(..) => None,
        }
    }

    /// Replaces the receiver.
    #[inline(always)]
    pub fn address(&mut self, addressee: Addressee) {
        self.addressee = addressee.to_key();
    }

    /// Records its message, if it is one, for the thread's latest call. Returns its bytes.
    #[inline(always)]
    pub fn start(&self, thread: &ThreadBlock) -> Option<u64> {
        let bytes = (self.bytes != UNKNOWN).then_some(self.bytes);
        if self.addressee != 0 {
            thread.sent_to_key(Addressee::key_for(self.addressee, thread.function.get()), bytes);
        }
        bytes
    }
}

/// One for a preparation, and one for each buffered send of an `MPI_Startall`.
pub const MAX_RETURNING: usize = 32;

/// A request, and where its handle will be.
#[repr(C)]
pub struct Returning {
    /// The address of the handle.
    pub at: Word,
    bytes: Word,
    addressee: Word,
    may_move: Word,
}

impl Returning {
    /// The request.
    #[inline(always)]
    pub fn prepared(&self) -> Prepared {
        Prepared {
            bytes: self.bytes.get(),
            addressee: self.addressee.get(),
            may_move: self.may_move.get(),
        }
    }

    /// Replaces the request.
    #[inline(always)]
    pub fn set(&self, at: u64, prepared: &Prepared) {
        self.at.set(at);
        self.bytes.set(prepared.bytes);
        self.addressee.set(prepared.addressee);
        self.may_move.set(prepared.may_move);
    }
}

/// A place in an array of requests, which outlasts one run of a BPF program.
#[repr(C)]
pub struct Starting {
    next_at: Word,
    left: Word,
    without_size: Word,
    bytes: Word,
    /// The handle of a request whose receiver has yet to be translated, or 0.
    pub untranslated: Word,
}

impl Starting {
    /// Goes to the start of an array.
    #[inline(always)]
    pub fn begin(&self, count: u64, first_at: u64) {
        self.next_at.set(first_at);
        self.left.set(count);
        self.without_size.set(count);
        self.bytes.set(0);
        self.untranslated.set(0);
    }

    /// Whether any request is left.
    #[inline(always)]
    pub fn has_more(&self) -> bool {
        self.left.get() != 0
    }

    /// The address of the next handle, each of which has `width` bytes.
    #[inline(always)]
    pub fn take(&self, width: u64) -> Option<u64> {
        self.left.set(self.left.get().checked_sub(1)?);
        let at = self.next_at.get();
        self.next_at.add(width);
        Some(at)
    }

    /// Adds a request's bytes.
    #[inline(always)]
    pub fn sent(&self, bytes: u64) {
        self.bytes.add(bytes);
        self.without_size.add(1_u64.wrapping_neg());
    }

    /// The bytes of all, once each has been added.
    #[inline(always)]
    pub fn total(&self) -> Option<u64> {
        (self.without_size.get() == 0).then(|| self.bytes.get())
    }
}
