//! The life of a rank: meeting the agent, starting, finishing, and being forked.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU8, compiler_fence};
use std::sync::{Mutex, OnceLock};

use lockstep_abi::Kind;
use lockstep_abi::shim::Segment;

use crate::agent::Agent;
use crate::clock::{self, Calibration};
use crate::entry::Entry;
use crate::loader::Libraries;
use crate::peers::{self, Peers};
use crate::requests::Requests;
use crate::sizes::Sizes;
use crate::thread::{self, Thread};
use crate::wrappers::C_FUNCTIONS;
use crate::{call, keeping_errno, seccomp, withdraw};

/// MPI has not been seen to start.
const UNSEEN: u8 = 0;
const INITIALIZING: u8 = 1;
const COUNTING: u8 = 2;
const FINISHED: u8 = 3;
/// There is no agent, or this is a child of the rank.
const UNOBSERVED: u8 = 4;

static STAGE: AtomicU8 = AtomicU8::new(UNSEEN);
static AGENT: OnceLock<Agent> = OnceLock::new();
static RANK: OnceLock<Rank> = OnceLock::new();
/// Held while the rank starts. It is only ever tried: its holder may wait for the loader's lock.
static STARTING: Mutex<Option<Calibration>> = Mutex::new(None);

/// What recording a call needs.
pub struct Rank {
    pub segment: &'static Segment,
    pub sizes: Sizes,
    pub peers: Peers,
    pub requests: Requests,
    /// Where this library is mapped.
    pub own_code: Range<usize>,
}

impl Rank {
    /// The rank's clock, which stands still while the agent keeps it frozen.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        let frozen_ns = &self.segment.rank.frozen_ns;
        loop {
            let frozen = frozen_ns.get();
            compiler_fence(SeqCst);
            let now = self.segment.clock.now(clock::monotonic);
            compiler_fence(SeqCst);
            // A freeze between the two reads would pair the time with the wrong total.
            if frozen_ns.get() == frozen {
                return now.wrapping_sub(frozen);
            }
        }
    }
}

/// The rank, if a call that begins now counts.
#[inline(always)]
pub fn counting() -> Option<&'static Rank> {
    match STAGE.load(Acquire) {
        COUNTING => RANK.get(),
        UNSEEN => start_late(),
        _ => None,
    }
}

/// The rank, if this process may write to its blocks.
#[inline(always)]
pub fn started() -> Option<&'static Rank> {
    if matches!(STAGE.load(Acquire), COUNTING | FINISHED) { RANK.get() } else { None }
}

/// Runs as a call that starts or ends a rank begins.
pub fn before(entry: &Entry, _arguments: &[usize]) {
    if entry.function.stem() == "Session_init" {
        peers::note_session();
    }
    keeping_errno(|| if entry.kind == Kind::Init { prepare() } else { finish() });
}

/// Runs when such a call has returned.
///
/// # Safety
/// `arguments` are those of a call of `entry`.
pub unsafe fn after(entry: &Entry, arguments: &[usize], result: usize) {
    // SAFETY: by this function's contract.
    if entry.kind == Kind::Init && unsafe { entry.succeeded(arguments, result) } {
        keeping_errno(start);
    }
}

/// Starts a rank whose `MPI_Init` went past us, as when another tool calls `PMPI_Init`.
#[cold]
fn start_late() -> Option<&'static Rank> {
    keeping_errno(|| {
        if mpi_says(c"PMPI_Initialized") && !mpi_says(c"PMPI_Finalized") {
            prepare();
            start();
        }
    });
    started()
}

fn mpi_says(query: &std::ffi::CStr) -> bool {
    let Some(query) = Libraries::now().find(query) else { return false };
    let mut flag = 0;
    // SAFETY: both queries have this signature, and may be called at any time by any thread.
    unsafe {
        let query: unsafe extern "C" fn(*mut c_int) -> c_int = std::mem::transmute(query);
        query(&raw mut flag);
    }
    flag != 0
}

fn prepare() {
    if STAGE.load(Acquire) != UNSEEN {
        return;
    }
    let Ok(mut calibration) = STARTING.try_lock() else { return };
    let libraries = Libraries::now();
    // Serial builds of some programs bring a stub `MPI_Init`, which makes nobody a rank.
    if libraries.find(c"PMPI_Init").is_none() || !advance(UNSEEN, INITIALIZING) {
        return;
    }
    let missing = C_FUNCTIONS.iter().filter(|(name, next)| next.bind(name, &libraries).is_none());
    withdraw::withdraw(&missing.map(|&(name, _)| name).collect(), &libraries);

    // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
    let sees_forks = unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) } == 0;
    if !sees_forks || !seccomp::survives(rehearse) {
        return STAGE.store(UNOBSERVED, Release);
    }
    *calibration = Calibration::begin();
    agent();
}

/// Makes each system call that observing needs.
fn rehearse() {
    clock::may_read_counter();
    Agent::rehearse();
}

/// Tries again if the agent was too busy to connect to when `MPI_Init` began.
fn agent() -> Option<&'static Agent> {
    if AGENT.get().is_none() {
        let _ = AGENT.set(Agent::meet()?);
    }
    AGENT.get()
}

fn start() {
    if STAGE.load(Acquire) != INITIALIZING {
        return;
    }
    let Ok(mut calibration) = STARTING.try_lock() else { return };
    if RANK.get().is_some() {
        return;
    }
    let Some(agent) = agent() else { return STAGE.store(UNOBSERVED, Release) };
    let segment = agent.segment;
    segment.clock.scale.set(calibration.take().and_then(Calibration::end).unwrap_or(0));
    thread::reuse_blocks_of_ended_threads();
    let libraries = Libraries::now();
    let (sizes, own_code) = (Sizes::new(&libraries), libraries.own_range());
    let (peers, requests) = (Peers::new(&libraries), Requests::new(libraries.abi()));
    let rank = RANK.get_or_init(|| Rank { segment, sizes, peers, requests, own_code });
    segment.call_cost_ps.set(call::measure_cost(rank));
    // Whoever sees the start must see the scale.
    std::sync::atomic::fence(Release);
    segment.rank.start(rank.now());
    advance(INITIALIZING, COUNTING);
    agent.notify();
}

fn finish() {
    if advance(COUNTING, FINISHED)
        && let (Some(rank), Some(agent)) = (RANK.get(), AGENT.get())
    {
        Thread::current().abandon_call(rank);
        rank.segment.rank.finish(rank.now());
        agent.notify();
    }
}

fn advance(from: u8, to: u8) -> bool {
    STAGE.compare_exchange(from, to, SeqCst, SeqCst).is_ok()
}

extern "C" fn forget_in_child() {
    // A grandchild has nothing left to close.
    if STAGE.swap(UNOBSERVED, SeqCst) != UNOBSERVED
        && let Some(agent) = AGENT.get()
    {
        keeping_errno(|| agent.hang_up());
    }
}
