//! The life cycle of a rank: connecting to the agent, starting, finishing and forking.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::{Mutex, OnceLock};

use lockstep_abi::CallKind;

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
/// Held while the rank starts. Only `try_lock` is used, since the holder may be waiting for the
/// dynamic loader's lock, which the second thread may hold.
static STARTING: Mutex<Option<Calibration>> = Mutex::new(None);

/// The rank's state, if a call that begins now should be recorded.
#[inline(always)]
pub fn counting() -> Option<&'static RankRecorder> {
    match STAGE.load(Acquire) {
        COUNTING => RANK.get(),
        UNSEEN => start_late(),
        _ => None,
    }
}

/// The hook before a call that starts or ends a rank, such as `MPI_Init` or `MPI_Finalize`.
pub fn before(entry: &WrapperEntry, _arguments: &[usize]) {
    if entry.function.stem() == "Session_init" {
        peers::note_session();
    }
    keeping_errno(|| if entry.kind == CallKind::Init { prepare() } else { finish() });
}

/// The hook after a call that starts or ends a rank.
///
/// # Safety
/// `arguments` are those of a call of `entry`.
pub unsafe fn after(entry: &WrapperEntry, arguments: &[usize], result: usize) {
    // SAFETY: by this function's contract.
    if entry.kind == CallKind::Init && unsafe { entry.succeeded(arguments, result) } {
        keeping_errno(start);
    }
}

/// Starts a rank whose `MPI_Init` bypassed our wrapper, as when another tool calls `PMPI_Init`.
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
    // Serial builds of some programs define a stub `MPI_Init`, with no `PMPI_Init`. Such a process
    // is not a rank.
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

/// Makes each system call that observing needs, to test it against a seccomp filter.
fn dry_run() {
    clock::may_read_counter();
    AgentConnection::dry_run();
}

/// The connection to the agent. Connects if there is none yet, as when the agent's backlog was full
/// as `MPI_Init` began.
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
    // A reader that sees `started_at` must also see the clock's scale.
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
    // In a grandchild the stage is already `UNOBSERVED`, and the socket already closed.
    if STAGE.swap(UNOBSERVED, SeqCst) != UNOBSERVED
        && let Some(agent) = AGENT.get()
    {
        keeping_errno(|| agent.hang_up());
    }
}
