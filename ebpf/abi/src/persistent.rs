//! Remembers each persistent request's size and receiver, since `MPI_Start` is given neither.

use crate::blocks::ThreadBlock;
use crate::keys::Addressee;
use crate::word::Word;

/// What each start of a request sends.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Prepared {
    /// The size, or [`UNKNOWN`].
    bytes: u64,
    /// The packed [`Addressee`], or 0 if the request is not a point-to-point send.
    addressee: u64,
    /// Non-zero if starting the request can change its handle, as with Open MPI's buffered sends.
    may_move: u64,
}

const UNKNOWN: u64 = u64::MAX;

impl Prepared {
    /// Describes a request. The function in `addressee` is ignored: each message is counted under
    /// the call that starts the request.
    #[inline(always)]
    pub fn new(bytes: Option<u64>, addressee: Option<Addressee>, may_move: bool) -> Self {
        let addressee = addressee.map_or(0, Addressee::to_key);
        Self { bytes: bytes.unwrap_or(UNKNOWN), addressee, may_move: may_move.into() }
    }

    /// Whether starting the request can change its handle.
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

    /// Records the request's message, if it sends one, under the thread's latest call. Returns the
    /// request's size, if known.
    #[inline(always)]
    pub fn start(&self, thread: &ThreadBlock) -> Option<u64> {
        let bytes = (self.bytes != UNKNOWN).then_some(self.bytes);
        if self.addressee != 0 {
            thread.sent_to_key(Addressee::key_for(self.addressee, thread.function.get()), bytes);
        }
        bytes
    }
}

/// The most request handles that are read back at the end of one call. A preparation returns one,
/// and `MPI_Startall` can change one for each buffered send.
pub const MAX_RETURNING: usize = 32;

/// A persistent request whose handle the call in progress has yet to write.
#[repr(C)]
pub struct Returning {
    /// The address of the handle.
    pub at: Word,
    bytes: Word,
    addressee: Word,
    may_move: Word,
}

impl Returning {
    /// What each start of the request sends.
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

/// A cursor in the array of requests given to `MPI_Startall`. It is kept in the thread's slot
/// because the array is read over several runs of a BPF program.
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
    /// Points the cursor at an array of `count` handles.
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

    /// Returns the address of the next handle, and advances by `width` bytes.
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

    /// The total size of the requests. `None` until every request's size has been added.
    #[inline(always)]
    pub fn total(&self) -> Option<u64> {
        (self.without_size.get() == 0).then(|| self.bytes.get())
    }
}
