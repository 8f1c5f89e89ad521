//! What only the BPF programs and the agent share: cookies, map values and events.

use crate::blocks::{RankBlock, ThreadBlock};
use crate::communicator::CommLayout;
use crate::function::{Function, FunctionSet};
use crate::kind::CallKind;
use crate::mpich::Datatypes;
use crate::persistent::{MAX_RETURNING, Returning, Starting};
use crate::word::Word;

/// The most threads of one rank that hold a block at once, so that one rank cannot take them all.
pub const MAX_THREADS: u64 = 128;

/// What reaching a probed instruction means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Role {
    /// A call begins.
    Entry,
    /// A call is about to return.
    Exit,
    /// A call jumps to code that has no probes, so its end will not be seen.
    Escape,
    /// A call begins and escapes in the same instruction.
    EntryAndEscape,
}

/// How to compute a call's frame address: the stack pointer from before the call (DWARF's CFA). The
/// address tells a call from the calls nested in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrameRule {
    /// Whether `offset` is from the frame pointer rather than the stack pointer.
    pub from_frame_pointer: bool,
    /// The distance from that register to the frame address, in units of eight bytes.
    pub offset: u16,
}

/// A probed instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProbeSite {
    /// What reaching the instruction means.
    pub role: Role,
    /// How to compute the call's frame address at this instruction.
    pub frame: FrameRule,
    /// For a conditional jump, the x86 condition code under which `role` applies.
    pub condition: Option<u8>,
    /// Whether the kernel must single-step the instruction, which costs a second trap.
    pub stepped: bool,
}

/// The 64-bit BPF cookie of one probe, which packs everything that `on_site` needs to know about
/// it.
#[derive(Clone, Copy, Debug)]
pub struct Cookie(pub u64);

/// A field's lowest bit and width.
type Field = (u32, u32);
const RANK: Field = (0, 14);
const FUNCTION: Field = (14, 10);
const KIND: Field = (24, 4);
const ROLE: Field = (28, 2);
const STEPPED: Field = (30, 1);
const FROM_FRAME_POINTER: Field = (31, 1);
const FRAME_OFFSET: Field = (32, 16);
const CONDITIONAL: Field = (48, 1);
const CONDITION: Field = (49, 4);
const FORWARDS: Field = (57, 1);
const GENERATION: Field = (58, 6);

const _: () = assert!(Function::LIMIT <= 1 << FUNCTION.1);

impl Cookie {
    /// The most rank slots that a cookie can tell apart.
    pub const MAX_RANKS: u32 = Self::ANY_RANK;
    /// The rank in the cookies of a link that all of a library's processes share. The program then
    /// finds the slot by the process id.
    pub const ANY_RANK: u32 = (1 << RANK.1) - 1;
    /// The number of [generations](Self::generation).
    pub const GENERATIONS: u8 = 1 << GENERATION.1;

    /// Packs a cookie. `forwards` says that the function can end in a tail call to another MPI
    /// function.
    pub fn new(
        rank: u32,
        generation: u8,
        function: Function,
        forwards: bool,
        site: ProbeSite,
    ) -> Self {
        let fields: [(Field, u64); 11] = [
            (RANK, rank.into()),
            (FUNCTION, function.index() as u64),
            (KIND, function.kind() as u64),
            (ROLE, site.role as u64),
            (STEPPED, site.stepped.into()),
            (FROM_FRAME_POINTER, site.frame.from_frame_pointer.into()),
            (FRAME_OFFSET, site.frame.offset.into()),
            (CONDITIONAL, site.condition.is_some().into()),
            (CONDITION, site.condition.unwrap_or(0).into()),
            (FORWARDS, forwards.into()),
            (GENERATION, generation.into()),
        ];
        Self(fields.iter().map(|&((low, bits), value)| (value & ((1 << bits) - 1)) << low).sum())
    }

    #[inline(always)]
    fn get(self, (low, bits): Field) -> u64 {
        self.0 >> low & ((1 << bits) - 1)
    }

    /// The index of the [`RankSlot`], or [`ANY_RANK`](Self::ANY_RANK).
    #[inline(always)]
    pub fn rank(self) -> u32 {
        self.get(RANK) as u32
    }

    /// The [`Function::index`].
    #[inline(always)]
    pub fn function(self) -> usize {
        self.get(FUNCTION) as usize
    }

    /// The [`CallKind`], as a number.
    #[inline(always)]
    pub fn kind(self) -> usize {
        self.get(KIND) as usize
    }

    /// Whether the function is of this kind.
    #[inline(always)]
    pub fn is(self, kind: CallKind) -> bool {
        self.kind() == kind as usize
    }

    /// Whether the site has this role.
    #[inline(always)]
    pub fn has(self, role: Role) -> bool {
        self.get(ROLE) == role as u64
    }

    /// See [`ProbeSite::stepped`].
    #[inline(always)]
    pub fn stepped(self) -> bool {
        self.get(STEPPED) != 0
    }

    /// The stack pointer from before the call.
    #[inline(always)]
    pub fn frame(self, stack_pointer: u64, frame_pointer: u64) -> u64 {
        let base = if self.get(FROM_FRAME_POINTER) == 0 { stack_pointer } else { frame_pointer };
        base.wrapping_add(self.get(FRAME_OFFSET) * 8)
    }

    /// Whether the role applies, given x86's flags register. Always true unless the site is a
    /// conditional jump.
    #[inline(always)]
    pub fn applies(self, flags: u64) -> bool {
        let [carry, parity, zero, sign, overflow] =
            [flags & 1, flags >> 2 & 1, flags >> 6 & 1, flags >> 7 & 1, flags >> 11 & 1];
        let less = sign ^ overflow;
        // x86's condition codes come in pairs: a test, then its negation. The tests are combined as
        // bits, since each branch would multiply the paths that the verifier checks.
        let tests = overflow
            | carry << 1
            | zero << 2
            | (carry | zero) << 3
            | sign << 4
            | parity << 5
            | less << 6
            | (less | zero) << 7;
        let code = self.get(CONDITION);
        ((tests >> (code >> 1) ^ code) | !self.get(CONDITIONAL)) & 1 == 1
    }

    /// Whether the function can end in a tail call to another MPI function.
    #[inline(always)]
    pub fn forwards(self) -> bool {
        self.get(FORWARDS) != 0
    }

    /// A number that tells a BPF link from the link that it replaces, while both are attached.
    #[inline(always)]
    pub fn generation(self) -> u64 {
        self.get(GENERATION)
    }
}

/// A token bucket for the time that probes take from a rank.
#[repr(C)]
pub struct ProbeMeter {
    /// The cost of one hit in nanoseconds: on an emulated instruction, then on a single-stepped
    /// one.
    pub hit_ns: [Word; 2],
    /// Nanoseconds of running time that pay for one nanosecond of hits: 100 for a budget of 1%.
    /// Zero turns the meter off.
    pub price: Word,
    /// The bucket's depth: the most running time that can be saved up.
    pub depth_ns: Word,
    /// The time up to which hits have used the budget. If it is in the future, the rank is over
    /// budget.
    pub paid_until: Word,
    /// How many more calls are not charged to the budget.
    pub allowance: Word,
    /// How many more hits the allowance covers. Nested and unrecorded calls use up only this.
    pub free_hits: Word,
    /// The hits on probes that are being attached or removed.
    pub muted_hits: Word,
    /// Non-zero once [`EventKind::Overspent`] has been sent. The agent clears it.
    pub alarmed: Word,
    /// How many hits must pass before the next [`EventKind::Overspent`], while the earlier
    /// overspending is paid off.
    pub quiet_hits: Word,
    /// Time spent in counting persistent requests, which is added to the cost of the next hit.
    pub surcharge_ns: Word,
    /// The cost of all hits so far, by [`Function::index`].
    pub spent_ns: [Word; Function::LIMIT],
}

impl ProbeMeter {
    /// What one hit costs.
    #[inline(always)]
    pub fn cost(&self, stepped: bool) -> u64 {
        if stepped { self.hit_ns[1].get() } else { self.hit_ns[0].get() }
    }

    /// Charges one hit, and returns whether to send [`EventKind::Overspent`]. A hit on a
    /// `departing` probe, which is already being removed, is summed but takes nothing from the
    /// bucket.
    #[inline(always)]
    pub fn charge(&self, function: usize, stepped: bool, departing: bool, now: u64) -> bool {
        let cost = self.cost(stepped).wrapping_add(self.surcharge_ns.get());
        self.surcharge_ns.set(0);
        if let Some(spent) = self.spent_ns.get(function) {
            spent.add(cost);
        }
        let free_hits = self.free_hits.get();
        self.free_hits.set(free_hits.saturating_sub(1));
        if departing || self.allowance.get().min(free_hits) != 0 {
            return false;
        }
        let saved_from = self.paid_until.get().max(now.saturating_sub(self.depth_ns.get()));
        let debt = cost.wrapping_mul(self.price.get());
        self.paid_until.set(saved_from.wrapping_add(debt));
        let quiet_hits = self.quiet_hits.get();
        self.quiet_hits.set(quiet_hits.saturating_sub(1));
        debt != 0 && saved_from.wrapping_add(debt) > now && self.alarmed.get() | quiet_hits == 0
    }
}

/// A range of addresses.
#[repr(C)]
pub struct AddressRange {
    start: Word,
    length: Word,
}

impl AddressRange {
    /// Replaces the range. A concurrent reader sees it as empty until both words are written.
    pub fn set(&self, addresses: &core::ops::Range<u64>) {
        self.length.set(0);
        self.start.set(addresses.start);
        self.length.set(addresses.end.saturating_sub(addresses.start));
    }

    /// Whether the range contains the address.
    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start.get()) < self.length.get()
    }
}

/// The map value that holds the counters and settings of one probed process.
#[repr(C)]
pub struct RankSlot {
    /// The counters, in the same format as the PMPI library's.
    pub block: RankBlock,
    /// The library's ABI, as packed by [`MpiAbi::to_word`](crate::MpiAbi::to_word).
    pub abi: Word,
    /// Non-zero if the probes were attached too late to see `MPI_Init`.
    pub found_late: Word,
    /// How many thread slots the rank holds.
    pub live_threads: Word,
    /// A bit for each function whose hits record nothing, because its probes are being attached or
    /// removed.
    pub muted: [Word; FunctionSet::WORDS],
    /// The MPI library's code. A call from there is nested in a call whose probes were removed, and
    /// is not counted.
    pub internal: AddressRange,
    /// The first few ranges of the program's code that calls MPI.
    pub callers: [AddressRange; 4],
    /// The start and the end of the latest window, on the rank's clock. Calls and gaps between
    /// those two times are measured apart from the rest, in each [`ThreadSlot`].
    pub window: [Word; 2],
    /// The addresses of Open MPI's pointers to `MPI_COMM_WORLD` and `MPI_COMM_SELF`, or zeroes.
    pub predefined_at: [Word; 2],
    /// How to translate the ranks of the process's communicators to world ranks.
    pub layout: CommLayout,
    /// Where to find the sizes of derived datatypes, except in Open MPI.
    pub datatypes: Datatypes,
    /// The first half of this rank's keys in the map of persistent requests. The value is never
    /// reused, so the agent forgets all of a rank's requests by changing it. While it is 0, no
    /// request is stored.
    pub request_space: Word,
    /// The token bucket for the rank's probe budget.
    pub meter: ProbeMeter,
}

impl RankSlot {
    /// Whether the function with this index is in [`muted`](Self::muted).
    #[inline(always)]
    pub fn is_muted(&self, function: usize) -> bool {
        let word = self.muted.get(crate::word::bounded(function / 64));
        word.is_some_and(|word| word.get() >> (function % 64) & 1 == 1)
    }
}

/// The map value of one thread that has called MPI.
#[repr(C)]
pub struct ThreadSlot {
    /// The index of the thread's [`RankSlot`], plus 1.
    pub owner: Word,
    /// The [`Cookie`] with which the latest call began.
    pub cookie: Word,
    /// The latest call's frame address: see [`Cookie::frame`].
    pub frame: Word,
    /// This slot's index, which is also that of its [`SpanRing`](crate::SpanRing).
    pub index: Word,
    /// When a call was last seen to end, or 0.
    pub left_at: Word,
    /// The cost of the hit that ended the latest call. Nearly all of it falls in the next gap.
    pub exit_cost_ns: Word,
    /// The time within windows that lay in gaps. A gap is the time from one call's end to the next
    /// call's start.
    pub gap_ns: Word,
    /// The sum of `exit_cost_ns` over the gaps that began within windows.
    pub gap_cost_ns: Word,
    /// The calls that began within windows, by [`Function::index`].
    pub window_calls: [Word; Function::LIMIT],
    /// The cursor in the requests that the call in progress starts.
    pub starting: Starting,
    /// How many of `returning` are in use.
    pub returning_count: Word,
    /// The persistent requests whose handles are to be read when the call in progress ends.
    pub returning: [Returning; MAX_RETURNING],
    /// The counters, in the same format as the PMPI library's.
    pub block: ThreadBlock,
}

impl ThreadSlot {
    /// Measures a call that begins `now`, and the gap before it, as far as they lie in the window.
    #[inline(always)]
    pub fn measure(&self, [from, until]: [u64; 2], function: usize, now: u64) {
        let left_at = self.left_at.get();
        self.gap_ns.add(now.min(until).saturating_sub(left_at.max(from)));
        if from <= left_at && left_at < until {
            self.gap_cost_ns.add(self.exit_cost_ns.get());
        }
        if from <= now
            && now < until
            && let Some(calls) = self.window_calls.get(function)
        {
            calls.add(1);
        }
    }
}

/// The events that the probes send to the agent at once, through a ring buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum EventKind {
    /// The rank entered `MPI_Init`, left it, or entered `MPI_Finalize`.
    Stage,
    /// A thread took a slot.
    ThreadStarted,
    /// A thread with a slot exited.
    ThreadEnded,
    /// The rank's probes have exceeded their budget.
    Overspent,
    /// Probes that record nothing keep being hit, as if their removal had been interrupted.
    MutedHits,
    /// A process with no slot keeps hitting the probes of a shared link.
    StrayHits,
    /// A thread has stopped for a tracer, such as a debugger. The event's `rank` is its process id.
    Traced,
}

impl EventKind {
    /// Every kind, in the order of the discriminants.
    pub const ALL: [Self; 7] = [
        Self::Stage,
        Self::ThreadStarted,
        Self::ThreadEnded,
        Self::Overspent,
        Self::MutedHits,
        Self::StrayHits,
        Self::Traced,
    ];

    /// Whether a job can come to harm unless probes are removed soon. Such events have a ring of
    /// their own, which the watchdog watches too.
    #[inline(always)]
    pub const fn is_alarm(self) -> bool {
        matches!(self, Self::Overspent | Self::MutedHits | Self::StrayHits | Self::Traced)
    }
}

/// A record in the ring buffer.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ProbeEvent {
    /// An [`EventKind`], as a number.
    pub what: u32,
    /// The index of the [`RankSlot`].
    pub rank: u32,
    /// The index of the [`ThreadSlot`], where one is concerned.
    pub thread: u32,
    /// The thread's id in the initial PID namespace.
    pub tid: u32,
}

/// Why the BPF programs lost something.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Loss {
    /// An event did not fit in the ring buffer.
    RingFull,
    /// A call's thread could not be given a slot.
    NoThreadSlot,
    /// A datatype's size could not be read from the rank.
    UnreadableArgument,
    /// A call's end was not seen.
    UnseenExit,
}

impl Loss {
    /// Every cause in the order of the discriminants, with its name in metrics.
    pub const ALL: [(Self, &'static str); 4] = [
        (Self::RingFull, "ring_full"),
        (Self::NoThreadSlot, "no_thread_slot"),
        (Self::UnreadableArgument, "unreadable_argument"),
        (Self::UnseenExit, "unseen_exit"),
    ];
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cookie(condition: Option<u8>) -> Cookie {
        let frame = FrameRule { from_frame_pointer: true, offset: 2 };
        let site = ProbeSite { role: Role::Exit, frame, condition, stepped: true };
        Cookie::new(9000, 63, Function::from_stem("Gather_c").unwrap(), false, site)
    }

    #[test]
    fn a_cookie_gives_back_what_went_in() {
        let cookie = cookie(None);
        assert_eq!((cookie.rank(), cookie.generation()), (9000, 63));
        assert_eq!(Function::from_index(cookie.function()), Function::from_stem("Gather_c"));
        assert!(cookie.is(CallKind::Collective) && cookie.has(Role::Exit) && cookie.stepped());
        assert_eq!(cookie.frame(100, 200), 216);
        assert!(!cookie.forwards());
    }

    #[test]
    fn a_new_hot_function_raises_the_alarm_while_a_shed_one_departs() {
        // SAFETY: all zeroes is a fresh meter.
        let meter: ProbeMeter = unsafe { core::mem::zeroed() };
        meter.hit_ns[0].set(1000);
        meter.price.set(100);
        meter.depth_ns.set(250_000);
        let hits = |departing| [0; 4].map(|_| meter.charge(0, false, departing, 1_000_000));
        assert_eq!(hits(false), [false, false, true, true]);
        meter.quiet_hits.set(2);
        assert_eq!(hits(true), [false; 4]);
        assert_eq!(hits(false), [false, false, true, true]);
        assert_eq!(meter.spent_ns[0].get(), 12_000);
    }

    #[test]
    fn hits_that_begin_no_call_use_up_the_allowance_too() {
        // SAFETY: all zeroes is a fresh meter.
        let meter: ProbeMeter = unsafe { core::mem::zeroed() };
        for (word, value) in [(&meter.hit_ns[0], 1000), (&meter.price, 100), (&meter.allowance, 9)]
        {
            word.set(value);
        }
        meter.free_hits.set(2);
        assert_eq!([0; 3].map(|_| meter.charge(0, false, false, 1)), [false, false, true]);
    }

    #[test]
    fn a_window_takes_only_its_own_part_of_each_gap() {
        // SAFETY: all zeroes is a fresh slot.
        let thread: ThreadSlot = unsafe { core::mem::zeroed() };
        thread.exit_cost_ns.set(3);
        for (left_at, entered_at) in [(50, 90), (95, 120), (130, 160), (190, 230), (240, 260)] {
            thread.left_at.set(left_at);
            thread.measure([100, 200], 4, entered_at);
        }
        let measured = [&thread.gap_ns, &thread.gap_cost_ns, &thread.window_calls[4]];
        assert_eq!(measured.map(Word::get), [20 + 30 + 10, 6, 2]);
    }

    #[test]
    fn conditions_follow_the_flags() {
        let (zero, sign, overflow) = (1 << 6, 1 << 7, 1 << 11);
        let (equal, not_equal, less, greater) = (4, 5, 12, 15);
        let applies = |code, flags| cookie(Some(code)).applies(flags);
        assert!(cookie(None).applies(0) && cookie(None).applies(u64::MAX));
        assert!(applies(equal, zero) && !applies(equal, 0));
        assert!(applies(not_equal, 0) && !applies(not_equal, zero));
        assert!(applies(less, sign) && !applies(less, sign | overflow));
        assert!(applies(greater, 0) && !applies(greater, zero) && !applies(greater, overflow));
    }
}
