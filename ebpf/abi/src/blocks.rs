//! The counters of a rank and of its threads. A new block is all zeroes, and any bytes are valid.
//!
//! Times are nanoseconds on the *rank's clock*, which stops while Lockstep keeps the rank frozen.
//! Frozen time is therefore in no call, and needs no correction afterwards.

use crate::function::Function;
use crate::keys::{Addressee, CallSiteKey};
use crate::kind::CallKind;
use crate::ranking::Ranking;
use crate::word::{Stopwatch, Word, bounded};

/// The number of buckets in a [`Histogram`].
pub const BUCKETS: usize = 40;

/// Bucket `i` counts values that need `i` bits: 0, 1, 2-3, 4-7 and so on. The last has no limit.
#[repr(transparent)]
pub struct Histogram(pub [Word; BUCKETS]);

impl Histogram {
    #[inline(always)]
    fn record(&self, value: u64) {
        self.0[Self::bucket(value)].add(1);
    }

    #[inline(always)]
    fn bucket(value: u64) -> usize {
        bounded((u64::BITS - value.leading_zeros()) as usize).min(BUCKETS - 1)
    }
}

/// The totals of one thread's calls of one function. Calls nested in another are left out.
#[repr(C)]
pub struct Tally {
    /// Calls begun.
    pub calls: Word,
    /// Time spent inside those calls.
    pub time: Stopwatch,
    /// Bytes sent by the calls whose size is known.
    pub bytes: Word,
    /// Calls whose size is known.
    pub sized: Word,
    /// Calls whose end was not seen, so that `time` is not exact.
    pub untimed: Word,
}

/// What a rank is doing at one instant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallState {
    /// How many calls other than polls the rank has begun.
    pub calls: u64,
    /// How many polls it has begun, such as `MPI_Test`.
    pub polls: u64,
    /// The call that the rank is in, unless that is a poll. Of several threads' calls, the latest.
    pub inside: Option<Function>,
}

/// The counters that all of a rank's threads share.
#[derive(Default)]
#[repr(C)]
pub struct RankBlock {
    /// Total frozen time, which is how far the rank's clock lags. The agent adds to it before each
    /// thaw.
    pub frozen_ns: Word,
    /// Non-zero once an [`Init`](CallKind::Init) call has begun.
    pub initializing: Word,
    /// When the first [`Init`](CallKind::Init) call returned, or 0.
    pub started_at: Word,
    /// When a [`Finalize`](CallKind::Finalize) call began, or 0.
    pub finished_at: Word,
    /// How many thread blocks the rank has been given.
    pub threads: Word,
    /// Calls that were missed because no thread block was free.
    pub unrecorded: Word,
    /// How many threads are in a call, counting only calls that began when the rank had several
    /// threads.
    inside: Word,
    /// For a call that began when the rank had one thread: its function's index plus 1, or 0 once
    /// it has ended. Keeping such calls out of `inside` saves an atomic operation.
    inside_alone: Word,
    /// The same for the latest call that is counted in `inside`. It stays when the call ends.
    latest_joined: Word,
    /// Time in which any thread was inside MPI.
    pub any_inside: Stopwatch,
    /// Outermost calls begun. Exact only while there is one thread.
    pub calls: Word,
    /// The same calls in two counts, so that each can be read at once: polls, and all others.
    polls: Word,
    non_polls: Word,
    /// When the latest outermost call began.
    pub called_at: Word,
    /// A bit for each [`CallKind`] of call whose entry must wake the agent. The first such call clears
    /// all the bits.
    pub wake_on: Word,
    /// Non-zero if each call is also recorded in its thread's [`SpanRing`](crate::SpanRing).
    pub is_traced: Word,
}

impl RankBlock {
    /// Records that an [`Init`](CallKind::Init) call returned.
    #[inline(always)]
    pub fn start(&self, now: u64) {
        if self.started_at.get() == 0 {
            self.started_at.set(now);
        }
    }

    /// Records that a [`Finalize`](CallKind::Finalize) call began.
    #[inline(always)]
    pub fn finish(&self, now: u64) {
        if self.finished_at.get() == 0 {
            self.finished_at.set(now);
        }
    }

    /// What the rank is doing at this instant.
    pub fn call_state(&self) -> CallState {
        let word = if self.inside.get() == 0 { &self.inside_alone } else { &self.latest_joined };
        let function = word.get().checked_sub(1).and_then(|it| Function::from_index(it as usize));
        let inside = function.filter(|it| it.kind() != CallKind::Poll);
        CallState { calls: self.non_polls.get(), polls: self.polls.get(), inside }
    }

    /// Whether the call just entered must wake the agent. Returns true only once, until the agent
    /// sets [`wake_on`](Self::wake_on) again.
    #[inline(always)]
    pub fn take_wakeup(&self, kind: usize) -> bool {
        let is_armed = self.wake_on.get() >> (kind % 64) & 1 == 1;
        if is_armed {
            self.wake_on.set(0);
        }
        is_armed
    }

    /// Whether calls are being counted. Those that MPI makes inside `MPI_Init` and `MPI_Finalize`
    /// are not.
    #[inline(always)]
    pub fn is_counting(&self) -> bool {
        (self.started_at.get() != 0 || self.initializing.get() == 0) && self.finished_at.get() == 0
    }
}

/// The counters of one thread. Only that thread writes them.
#[repr(C)]
pub struct ThreadBlock {
    /// The [`Function::index`] of the latest outermost call.
    pub function: Word,
    /// The latest call's [`CallKind`].
    kind: Word,
    /// When the latest call began, or 0 once it has ended.
    pub since: Word,
    /// Non-zero if the latest call is counted in [`RankBlock::inside`].
    joined: Word,
    /// [`RankBlock::frozen_ns`] when the latest call began.
    frozen_ns: Word,
    /// The latest call's return address.
    pub return_address: Word,
    /// Totals for each function, by [`Function::index`].
    pub tallies: [Tally; Function::LIMIT],
    /// Histograms of call durations in nanoseconds, by [`CallKind`].
    pub durations: [Histogram; CallKind::COUNTED.len()],
    /// Histograms of bytes sent per call, by [`CallKind`].
    pub sizes: [Histogram; CallKind::COUNTED.len()],
    /// Time in nanoseconds by [`CallSiteKey`], for the calls whose end was seen.
    pub sites: Ranking<64>,
    /// Messages whose size is not known.
    pub unsized_messages: Word,
    /// Bytes sent, by [`Addressee`].
    pub messages: Ranking<128>,
}

impl ThreadBlock {
    /// Records the start of an outermost call. The previous call must have been ended.
    ///
    /// `function` and `kind` are plain numbers, so that BPF code needs no copy of the table.
    #[inline(always)]
    pub fn enter(&self, rank: &RankBlock, function: usize, kind: usize, now: u64) {
        let Some(tally) = self.tallies.get(function) else { return };
        self.function.set(function as u64);
        self.kind.set(kind as u64);
        self.since.set(now);
        self.frozen_ns.set(rank.frozen_ns.get());
        tally.calls.add(1);
        tally.time.start(now);
        if rank.threads.get() > 1 {
            self.joined.set(1);
            rank.latest_joined.set(function as u64 + 1);
            rank.inside.add_shared(1);
        } else {
            rank.inside_alone.set(function as u64 + 1);
        }
        rank.any_inside.start(now);
        rank.called_at.set(now);
        let is_poll = u64::from(kind == CallKind::Poll as usize);
        rank.polls.add(is_poll);
        rank.non_polls.add(is_poll ^ 1);
        rank.calls.add(1);
    }

    /// Records the size of the latest call.
    #[inline(always)]
    pub fn sent(&self, bytes: u64) {
        if let (Some(tally), Some(sizes)) =
            (self.latest(), self.sizes.get(self.kind.get() as usize))
        {
            tally.bytes.add(bytes);
            tally.sized.add(1);
            sizes.record(bytes);
        }
    }

    /// Records a message.
    #[inline(always)]
    pub fn sent_to(&self, addressee: Addressee, bytes: Option<u64>) {
        self.sent_to_key(addressee.to_key(), bytes);
    }

    #[inline(always)]
    pub(crate) fn sent_to_key(&self, key: u64, bytes: Option<u64>) {
        self.unsized_messages.add(bytes.is_none().into());
        self.messages.add(key, bytes.unwrap_or(0));
    }

    /// When the call in progress began, on a clock that goes on while the rank is frozen.
    #[inline(always)]
    pub fn began(&self) -> u64 {
        self.since.get().wrapping_add(self.frozen_ns.get())
    }

    /// Records the end of the call in progress.
    #[inline(always)]
    pub fn leave(&self, rank: &RankBlock, now: u64) {
        let duration = now.saturating_sub(self.since.get());
        if let Some(durations) = self.durations.get(self.kind.get() as usize) {
            durations.record(duration);
        }
        self.close(rank, now);
        self.sites.add(CallSiteKey::key(self.function.get(), self.return_address.get()), duration);
    }

    /// Ends a call whose real end was not seen, as after a `longjmp` out of an error handler.
    #[inline(always)]
    pub fn abandon(&self, rank: &RankBlock, now: u64) {
        if let Some(tally) = self.latest() {
            tally.untimed.add(1);
        }
        self.close(rank, now);
    }

    /// Stops the timers of the call in progress, without adding it to the histograms or call sites.
    #[inline(always)]
    pub fn close(&self, rank: &RankBlock, now: u64) {
        if let Some(tally) = self.latest() {
            tally.time.stop(now);
        }
        self.since.set(0);
        if self.joined.get() != 0 {
            self.joined.set(0);
            rank.inside.add_shared(1_u64.wrapping_neg());
        } else {
            rank.inside_alone.set(0);
        }
        if rank.inside.get() | rank.inside_alone.get() == 0 {
            rank.any_inside.stop(now);
        }
    }

    /// The tally of the latest call.
    #[inline(always)]
    pub fn latest(&self) -> Option<&Tally> {
        self.tallies.get(self.function.get() as usize)
    }
}
