//! What only the BPF programs and the agent share: cookies, map values and events.

use crate::communicator::CommLayout;
use crate::mpich::Datatypes;
use crate::persistent::{MAX_RETURNING, Returning, Starting};
use crate::{BUCKETS, Function, FunctionSet, Histogram, Kind, RankBlock, ThreadBlock, Word};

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
    /// A call goes on in code that has no probes, so its end will not be seen.
    Escape,
    /// A call begins and escapes in the same instruction.
    EntryAndEscape,
}

/// How to find the stack pointer from before the call, which tells one call from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrameRule {
    /// Whether `offset` is from the frame pointer rather than the stack pointer.
    pub from_frame_pointer: bool,
    /// In units of eight bytes.
    pub offset: u16,
}

/// A probed instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProbeSite {
    /// What reaching it means.
    pub role: Role,
    /// Where the call's frame is at that point.
    pub frame: FrameRule,
    /// For a conditional jump, the x86 condition code under which `role` applies.
    pub condition: Option<u8>,
    /// Whether the kernel must single-step it, which costs a second trap.
    pub stepped: bool,
}

/// All that a hit needs to know, in the 64 bits that the kernel keeps with each probe.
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
    pub const MAX_RANKS: u32 = 1 << RANK.1;

    /// `forwards` says that the function can end by jumping to another in the table.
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

    /// The index of the [`RankSlot`].
    #[inline(always)]
    pub fn rank(self) -> u32 {
        self.get(RANK) as u32
    }

    /// The [`Function::index`].
    #[inline(always)]
    pub fn function(self) -> usize {
        self.get(FUNCTION) as usize
    }

    /// The [`Kind`], as a number.
    #[inline(always)]
    pub fn kind(self) -> usize {
        self.get(KIND) as usize
    }

    /// Whether the function is of this kind.
    #[inline(always)]
    pub fn is(self, kind: Kind) -> bool {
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

    /// Whether the role applies, given x86's flags register.
    #[inline(always)]
    pub fn applies(self, flags: u64) -> bool {
        let [carry, parity, zero, sign, overflow] =
            [flags & 1, flags >> 2 & 1, flags >> 6 & 1, flags >> 7 & 1, flags >> 11 & 1];
        let less = sign ^ overflow;
        // Codes come in pairs, a test and its opposite. Bits, since branches tire the verifier.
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

    /// See [`Cookie::new`].
    #[inline(always)]
    pub fn forwards(self) -> bool {
        self.get(FORWARDS) != 0
    }

    /// Tells a link from the one that it replaces, while both are attached.
    #[inline(always)]
    pub fn generation(self) -> u64 {
        self.get(GENERATION)
    }
}

/// A token bucket for the time that probes take from a rank.
#[repr(C)]
pub struct ProbeMeter {
    /// What a hit costs: an emulated instruction, then a single-stepped one.
    pub hit_ns: [Word; 2],
    /// The running time that pays for one nanosecond of hits. Zero turns the meter off.
    pub price: Word,
    /// The most running time that can be saved up.
    pub depth_ns: Word,
    /// The time up to which hits have used the budget. It is overspent if this is in the future.
    pub paid_until: Word,
    /// Calls that are still free.
    pub allowance: Word,
    /// Non-zero once [`EventKind::Overspent`] has been sent. The agent clears it.
    pub alarmed: Word,
    /// Hits still to pass before the next alarm, while the last one's debt is paid off.
    pub quiet_hits: Word,
    /// Time that went on counting persistent requests, which the next hit pays for.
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

    /// Accounts for a hit, and says whether to raise the alarm. A probe that is `departing` raises none.
    #[inline(always)]
    pub fn charge(&self, function: usize, stepped: bool, departing: bool, now: u64) -> bool {
        let cost = self.cost(stepped).wrapping_add(self.surcharge_ns.get());
        self.surcharge_ns.set(0);
        if let Some(spent) = self.spent_ns.get(function) {
            spent.add(cost);
        }
        if self.allowance.get() != 0 {
            return false;
        }
        let saved_from = self.paid_until.get().max(now.saturating_sub(self.depth_ns.get()));
        let debt = cost.wrapping_mul(self.price.get());
        self.paid_until.set(saved_from.wrapping_add(debt));
        if departing {
            return false;
        }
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
    /// Replaces the range. In between it is empty.
    pub fn set(&self, addresses: &core::ops::Range<u64>) {
        self.length.set(0);
        self.start.set(addresses.start);
        self.length.set(addresses.end.saturating_sub(addresses.start));
    }

    /// Whether the address is in it.
    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start.get()) < self.length.get()
    }
}

/// One probed process.
#[repr(C)]
pub struct RankSlot {
    /// The part that the PMPI library has too.
    pub block: RankBlock,
    /// [`MpiAbi::to_word`](crate::MpiAbi::to_word).
    pub abi: Word,
    /// Non-zero if its first call came with no `MPI_Init` seen.
    pub found_late: Word,
    /// Thread slots that it holds.
    pub live_threads: Word,
    /// Functions whose hits record nothing, because their probes are coming or going.
    pub muted: [Word; FunctionSet::WORDS],
    /// Calls from this range of code are the library's own, made inside a call that was shed.
    pub internal: AddressRange,
    /// The program's code that calls MPI, or the first few stretches of it.
    pub callers: [AddressRange; 4],
    /// Gaps still to leave out of [`ThreadSlot::gaps`], while the agent may be in the way.
    pub warm_up: Word,
    /// Where Open MPI keeps the handles of `MPI_COMM_WORLD` and `MPI_COMM_SELF`, or zeroes.
    pub predefined_at: [Word; 2],
    /// How to translate its communicators' ranks.
    pub layout: CommLayout,
    /// Where to find the sizes of its derived datatypes, outside Open MPI.
    pub datatypes: Datatypes,
    /// The first half of its keys in the map of persistent requests. No other rank has had it, and
    /// the agent replaces it to forget them all. While it is 0, none is remembered.
    pub request_space: Word,
    /// Its budget.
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

/// One thread that has called MPI.
#[repr(C)]
pub struct ThreadSlot {
    /// One more than the index of its [`RankSlot`].
    pub owner: Word,
    /// The [`Cookie`] with which the latest call began.
    pub cookie: Word,
    /// That call's [`Cookie::frame`].
    pub frame: Word,
    /// Its own index, which is also that of its [`SpanRing`](crate::SpanRing).
    pub index: Word,
    /// When the latest call ended, or 0 if a call may have gone unseen since.
    pub left_at: Word,
    /// When the first call began since the agent cleared this.
    pub resumed_at: Word,
    /// The count and the sum of the times from one call's end to the next one's start, in the
    /// buckets of a [`Histogram`].
    pub gaps: [[Word; 2]; BUCKETS],
    /// What the hit that ended the latest call cost. Nearly that much of the next gap is ours.
    pub exit_cost_ns: Word,
    /// The sum of those costs over the measured gaps.
    pub gap_cost_ns: Word,
    /// How far the requests that the call in progress starts have been counted.
    pub starting: Starting,
    /// How many of `returning` are in use.
    pub returning_count: Word,
    /// The persistent requests whose handles the call in progress will have set at its end.
    pub returning: [Returning; MAX_RETURNING],
    /// The part that the PMPI library has too.
    pub block: ThreadBlock,
}

impl ThreadSlot {
    /// Records a time between two calls.
    #[inline(always)]
    pub fn record_gap(&self, gap_ns: u64) {
        let [count, sum] = &self.gaps[Histogram::bucket(gap_ns)];
        count.add(1);
        sum.add(gap_ns);
        self.gap_cost_ns.add(self.exit_cost_ns.get());
    }
}

/// What the agent must hear at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum EventKind {
    /// The rank began to initialise, started or finished.
    Stage,
    /// A thread took a slot.
    ThreadStarted,
    /// A thread with a slot exited.
    ThreadEnded,
    /// The meter ran out.
    Overspent,
}

impl EventKind {
    /// In the order of their discriminants.
    pub const ALL: [Self; 4] =
        [Self::Stage, Self::ThreadStarted, Self::ThreadEnded, Self::Overspent];
}

/// A record in the ring buffer.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ProbeEvent {
    /// A [`EventKind`].
    pub what: u32,
    /// The index of the [`RankSlot`].
    pub rank: u32,
    /// The index of the [`ThreadSlot`], where one is concerned.
    pub thread: u32,
    /// The thread's id in the first PID namespace.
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
    /// Every cause, with its name in metrics.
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
        assert!(cookie.is(Kind::Collective) && cookie.has(Role::Exit) && cookie.stepped());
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
