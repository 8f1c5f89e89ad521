//! The records of a rank and of its threads. All zeroes is a fresh block, and any bytes are valid.
//!
//! Times are nanoseconds on the *rank's clock*, which stands still while we keep the rank frozen.
//! That is how frozen time stays out of every call without a correction afterwards.

use crate::word::bounded;
use crate::{Addressee, CallSiteKey, Function, Kind, Ranking, Stopwatch, Word};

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
    pub(crate) fn bucket(value: u64) -> usize {
        bounded((u64::BITS - value.leading_zeros()) as usize).min(BUCKETS - 1)
    }
}

/// One thread's outermost calls of one function.
#[repr(C)]
pub struct Tally {
    /// Calls begun.
    pub calls: Word,
    /// Time inside them.
    pub time: Stopwatch,
    /// Bytes sent by the calls whose size is known.
    pub bytes: Word,
    /// Calls whose size is known.
    pub sized: Word,
    /// Calls whose end was not seen, so that `time` is not exact.
    pub untimed: Word,
}

/// What is common to a rank's threads.
#[repr(C)]
pub struct RankBlock {
    /// How far the rank's clock is behind. The agent adds to it before each thaw.
    pub frozen_ns: Word,
    /// Non-zero once an [`Init`](Kind::Init) call has begun.
    pub initializing: Word,
    /// When the first [`Init`](Kind::Init) call returned, or 0.
    pub started_at: Word,
    /// When a [`Finalize`](Kind::Finalize) call began, or 0.
    pub finished_at: Word,
    /// How many thread blocks the rank has been given.
    pub threads: Word,
    /// Calls that were missed because no thread block was free.
    pub unrecorded: Word,
    /// Threads now in calls that began when there were several threads.
    inside: Word,
    /// One more than the function of a call that the first thread began when it was alone, or 0.
    inside_alone: Word,
    /// Time in which any thread was inside MPI.
    pub any_inside: Stopwatch,
    /// Outermost calls begun. Exact only while there is one thread.
    pub calls: Word,
    /// A bit for each [`Kind`] of which the agent must hear at once. The first such call clears it.
    pub wake_on: Word,
    /// Non-zero if each call is to go into its thread's [`SpanRing`](crate::SpanRing) too.
    pub is_traced: Word,
}

impl RankBlock {
    /// Records that an [`Init`](Kind::Init) call returned.
    #[inline(always)]
    pub fn start(&self, now: u64) {
        if self.started_at.get() == 0 {
            self.started_at.set(now);
        }
    }

    /// Records that a [`Finalize`](Kind::Finalize) call began.
    #[inline(always)]
    pub fn finish(&self, now: u64) {
        if self.finished_at.get() == 0 {
            self.finished_at.set(now);
        }
    }

    /// The call that a rank with one thread is in.
    pub fn sole_call(&self) -> Option<Function> {
        Function::from_index(self.inside_alone.get().checked_sub(1)? as usize)
    }

    /// Whether to wake the agent for the call that has just been entered. It says so only once.
    #[inline(always)]
    pub fn take_wakeup(&self, kind: usize) -> bool {
        let is_armed = self.wake_on.get() >> (kind % 64) & 1 == 1;
        if is_armed {
            self.wake_on.set(0);
        }
        is_armed
    }

    /// Whether calls count: those that MPI makes itself while it starts and stops do not.
    #[inline(always)]
    pub fn is_counting(&self) -> bool {
        (self.started_at.get() != 0 || self.initializing.get() == 0) && self.finished_at.get() == 0
    }
}

/// The calls of one thread, which is the block's only writer.
#[repr(C)]
pub struct ThreadBlock {
    /// The [`Function::index`] of the latest outermost call.
    pub function: Word,
    /// That call's [`Kind`].
    kind: Word,
    /// When that call began, or 0 once it has ended.
    pub since: Word,
    /// Whether that call was added to [`RankBlock::inside`].
    joined: Word,
    /// [`RankBlock::frozen_ns`] when that call began.
    frozen_ns: Word,
    /// Where that call returns to.
    pub return_address: Word,
    /// By [`Function::index`].
    pub tallies: [Tally; Function::LIMIT],
    /// Nanoseconds a call, by [`Kind`].
    pub durations: [Histogram; Kind::COUNTED.len()],
    /// Bytes a call, by [`Kind`].
    pub sizes: [Histogram; Kind::COUNTED.len()],
    /// Nanoseconds by [`CallSiteKey`], of the calls whose ends were seen.
    pub sites: Ranking<64>,
    /// Messages whose size is not known.
    pub unsized_messages: Word,
    /// Bytes by [`Addressee`].
    pub messages: Ranking<128>,
}

impl ThreadBlock {
    /// Records the start of an outermost call. The previous one must have been left.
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
            rank.inside.add_shared(1);
        } else {
            rank.inside_alone.set(function as u64 + 1);
        }
        rank.any_inside.start(now);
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

    /// Ends the call in progress and records nothing more about it.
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
