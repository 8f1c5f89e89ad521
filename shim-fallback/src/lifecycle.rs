//! The life of a rank: meeting the agent, starting, finishing, and being forked.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Mutex, OnceLock};

use lockstep_abi::Kind;

use crate::agent::AgentConnection;
use crate::clock::{self, Calibration};
use crate::entry::WrapperEntry;
use crate::errno::keeping_errno;
use crate::loader::Libraries;
use crate::next::{C_FUNCTIONS, NEXT};
use crate::peers::{self, Peers};
use crate::rank::{
    self, COUNTING, FINISHED, INITIALIZING, RANK, RankRecorder, STAGE, UNOBSERVED, UNSEEN,
};
use crate::requests::PersistentRequests;
use crate::sizes::Sizes;
use crate::thread::{self, ThreadRecorder};
use crate::{seccomp, withdraw};

static AGENT: OnceLock<AgentConnection> = OnceLock::new();
/// Held while the rank starts. It is only ever tried: its holder may wait for the loader's lock.
static STARTING: Mutex<Option<Calibration>> = Mutex::new(None);

/// The rank, if a call that begins now counts.
#[inline(always)]
pub fn counting() -> Option<&'static RankRecorder> {
    match STAGE.load(Acquire) {
        COUNTING => RANK.get(),
        UNSEEN => start_late(),
        _ => None,
    }
}

/// Runs as a call that starts or ends a rank begins.
pub fn before(entry: &WrapperEntry, _arguments: &[usize]) {
    if entry.function.stem() == "Session_init" {
        peers::note_session();
    }
    keeping_errno(|| if entry.kind == Kind::Init { prepare() } else { finish() });
}

/// Runs when such a call has returned.
///
/// # Safety
/// `arguments` are those of a call of `entry`.
pub unsafe fn after(entry: &WrapperEntry, arguments: &[usize], result: usize) {
    // SAFETY: by this function's contract.
    if entry.kind == Kind::Init && unsafe { entry.succeeded(arguments, result) } {
        keeping_errno(start);
    }
}

/// Starts a rank whose `MPI_Init` went past us, as when another tool calls `PMPI_Init`.
#[cold]
fn start_late() -> Option<&'static RankRecorder> {
    keeping_errno(|| {
        if mpi_says(c"PMPI_Initialized") && !mpi_says(c"PMPI_Finalized") {
            prepare();
            start();
        }
    });
    rank::started()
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
    let missing =
        C_FUNCTIONS.iter().filter(|&&(name, index)| NEXT[index].bind(name, &libraries).is_none());
    withdraw::withdraw(&missing.map(|&(name, _)| name).collect(), &libraries);

    // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
    let sees_forks = unsafe { libc::pthread_atfork(None, None, Some(forget_in_child)) } == 0;
    if !sees_forks || !seccomp::survives(dry_run) {
        return STAGE.store(UNOBSERVED, Release);
    }
    *calibration = Calibration::begin();
    agent();
}

/// Makes each system call that observing needs.
fn dry_run() {
    clock::may_read_counter();
    AgentConnection::dry_run();
}

/// Tries again if the agent was too busy to connect to when `MPI_Init` began.
fn agent() -> Option<&'static AgentConnection> {
    if AGENT.get().is_none() {
        let _ = AGENT.set(AgentConnection::connect()?);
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
    let (peers, requests) = (Peers::new(&libraries), PersistentRequests::new(libraries.abi()));
    let rank = RANK.get_or_init(|| RankRecorder { segment, sizes, peers, requests, own_code });
    segment.call_cost_ps.set(rank::measure_cost(rank));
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
        ThreadRecorder::current().abandon_call(rank);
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
