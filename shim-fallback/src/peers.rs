//! Translates the receiver of a message to a world rank.
//!
//! MPI is asked for the translation, and only about a communicator that a send has just accepted.
//! Each thread caches the answers until any thread creates or frees a communicator.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use lockstep_abi::shim::MAX_THREADS;
use lockstep_abi::{MessagePeer, MpiAbi, Word};

use crate::entry::{Binding, WrapperEntry};
use crate::errno::keeping_errno;
use crate::loader::Libraries;

/// The number of cached translations for each thread. Pages that no thread touches take no memory.
const CACHE_ENTRIES: usize = 1024;
/// A flag that tells a Fortran handle from a C handle with the same value.
pub const FORTRAN: u64 = 1 << 63;

/// A cache entry: the communicator, the [`EPOCH`], and a word with the rank in its lower half and
/// the world rank in its upper half.
type CachedRank = [Word; 3];

// SAFETY: all zeroes is a valid word.
static CACHE: [[CachedRank; CACHE_ENTRIES]; MAX_THREADS] = unsafe { std::mem::zeroed() };
/// Incremented whenever a handle may be reused for another communicator, which invalidates every
/// cached translation.
static EPOCH: AtomicU64 = AtomicU64::new(1);
/// Set once the program uses MPI sessions, which turns translation off: there may be no
/// `MPI_COMM_WORLD`, and groups of two sessions must not be compared.
static HAS_SESSIONS: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn forget() {
    EPOCH.fetch_add(1, Relaxed);
}

pub fn note_session() {
    HAS_SESSIONS.store(true, Relaxed);
}

/// An MPI function that takes a handle and writes one result. Every handle fits in a word, and an
/// `int` handle uses the lower half.
type MpiQuery<T> = unsafe extern "C" fn(usize, *mut T) -> c_int;
type Translate = unsafe extern "C" fn(usize, c_int, *const c_int, usize, *mut c_int) -> c_int;

struct MpiQueries {
    world: u64,
    is_inter: MpiQuery<c_int>,
    group: MpiQuery<usize>,
    remote_group: MpiQuery<usize>,
    translate: Translate,
    free_group: unsafe extern "C" fn(*mut usize) -> c_int,
    /// Converts a Fortran communicator to C. `None` in MPICH, where the handles are the same.
    from_fortran: Option<unsafe extern "C" fn(c_int) -> usize>,
}

pub struct Peers {
    abi: MpiAbi,
    queries: Option<MpiQueries>,
}

impl Peers {
    pub fn new(libraries: &Libraries) -> Self {
        let abi = libraries.abi();
        Self { abi, queries: MpiQueries::find(abi, libraries) }
    }

    /// The receiver of a call's message. `None` if the call sent none. `slot` is the index of the
    /// calling thread's block.
    ///
    /// # Safety
    /// `arguments` are those of a call of `entry` that succeeded.
    #[inline(always)]
    pub unsafe fn of(
        &self,
        entry: &WrapperEntry,
        arguments: &[usize],
        slot: usize,
    ) -> Option<MessagePeer> {
        if entry.signature.communicator == 0 {
            return None;
        }
        let rank = *arguments.get(usize::from(entry.signature.rank))?;
        let communicator = *arguments.get(usize::from(entry.signature.communicator))?;
        let (rank, handle) = if entry.binding == Binding::C {
            (rank as c_int, self.abi.handle(communicator as u64))
        } else {
            // SAFETY: Fortran passes a reference to each, and MPI has just read them.
            unsafe { (*(rank as *const c_int), FORTRAN | u64::from(*(communicator as *const u32))) }
        };
        // A negative rank is `MPI_PROC_NULL`.
        let rank = u32::try_from(rank).ok()?;
        let Some(queries) = &self.queries else { return Some(MessagePeer::Untranslated) };
        if handle == queries.world {
            return Some(MessagePeer::World(rank));
        }
        let place = (handle.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize + rank as usize;
        let [known_handle, known_epoch, ranks] = &CACHE.get(slot)?[place % CACHE_ENTRIES];
        let epoch = EPOCH.load(Relaxed);
        if (known_handle.get(), known_epoch.get(), ranks.get() as u32) != (handle, epoch, rank) {
            // SAFETY: the send has accepted the communicator and the rank.
            let world = keeping_errno(|| unsafe { queries.world_rank(handle, rank as c_int) });
            known_handle.set(handle);
            known_epoch.set(epoch);
            ranks.set(u64::from(world.cast_unsigned()) << 32 | u64::from(rank));
        }
        Some(
            u32::try_from((ranks.get() >> 32) as c_int)
                .map_or(MessagePeer::Untranslated, MessagePeer::World),
        )
    }
}

impl MpiQueries {
    fn find(abi: MpiAbi, libraries: &Libraries) -> Option<Self> {
        let world = match abi {
            MpiAbi::OpenMpi { .. } => libraries.find(c"ompi_mpi_comm_world")?.addr().get() as u64,
            _ => abi.predefined_communicators()?[0],
        };
        // SAFETY: the fields' types are the standard's signatures.
        unsafe {
            Some(Self {
                world,
                is_inter: libraries.function(c"PMPI_Comm_test_inter")?,
                group: libraries.function(c"PMPI_Comm_group")?,
                remote_group: libraries.function(c"PMPI_Comm_remote_group")?,
                translate: libraries.function(c"PMPI_Group_translate_ranks")?,
                free_group: libraries.function(c"PMPI_Group_free")?,
                from_fortran: match abi {
                    MpiAbi::Mpich => None,
                    MpiAbi::Standard => Some(libraries.function(c"PMPI_Comm_fromint")?),
                    _ => Some(libraries.function(c"PMPI_Comm_f2c")?),
                },
            })
        }
    }

    /// Asks MPI for a receiver's world rank. Negative if the receiver has none.
    ///
    /// # Safety
    /// The communicator is valid, and `rank` can receive in it.
    #[cold]
    unsafe fn world_rank(&self, handle: u64, rank: c_int) -> c_int {
        let (mut is_inter, mut groups, mut world_rank) = (0, [0; 2], -1);
        if HAS_SESSIONS.load(Relaxed) {
            return world_rank;
        }
        // SAFETY: by this function's contract. A group is used and freed only if it was made.
        unsafe {
            let communicator = match self.from_fortran.filter(|_| handle & FORTRAN != 0) {
                Some(convert) => convert(handle as c_int),
                None => (handle & !FORTRAN) as usize,
            };
            (self.is_inter)(communicator, &raw mut is_inter);
            let group_of = if is_inter == 0 { self.group } else { self.remote_group };
            if group_of(communicator, &raw mut groups[0]) != 0 {
                return world_rank;
            }
            if (self.group)(self.world as usize, &raw mut groups[1]) == 0 {
                (self.translate)(groups[0], 1, &raw const rank, groups[1], &raw mut world_rank);
                (self.free_group)(&raw mut groups[1]);
            }
            (self.free_group)(&raw mut groups[0]);
        }
        world_rank
    }
}
