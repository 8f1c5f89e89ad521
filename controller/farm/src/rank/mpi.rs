//! The few MPI calls that a persistent world makes, in whichever MPI library is loaded at run time.
//!
//! An MPI handle is an `int` or a pointer. On our little-endian targets a `usize` serves for both,
//! in a register and in memory. MPI errors are fatal by default, so return codes are not checked.

use std::ffi::{CStr, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use lockstep_abi::MpiAbi;

use super::library::{SharedLibrary, global_symbol};

/// How long a waiting rank polls before it starts to sleep between polls.
const SPIN_TIME: Duration = Duration::from_millis(1);
const MAX_SLEEP: Duration = Duration::from_millis(20);

pub type MpiHandle = usize;

type Buffer = *mut c_void;

/// All but `init` and `finalize` are looked up by their `PMPI_` names, so that the farm's own calls
/// do not count in a task's time in MPI.
struct MpiFunctions {
    init: unsafe extern "C" fn(Buffer, Buffer, c_int, *mut c_int) -> c_int,
    comm_rank: unsafe extern "C" fn(MpiHandle, *mut c_int) -> c_int,
    comm_dup: unsafe extern "C" fn(MpiHandle, *mut MpiHandle) -> c_int,
    comm_free: unsafe extern "C" fn(*mut MpiHandle) -> c_int,
    ibcast:
        unsafe extern "C" fn(Buffer, c_int, MpiHandle, c_int, MpiHandle, *mut MpiHandle) -> c_int,
    igather: Igather,
    test: unsafe extern "C" fn(*mut MpiHandle, *mut c_int, Buffer) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
}

type Igather = unsafe extern "C" fn(
    *const c_void,
    c_int,
    MpiHandle,
    Buffer,
    c_int,
    MpiHandle,
    c_int,
    MpiHandle,
    *mut MpiHandle,
) -> c_int;

/// A loaded MPI library.
pub struct LoadedMpi {
    call: MpiFunctions,
    world: MpiHandle,
    byte: MpiHandle,
    /// `MPI_THREAD_FUNNELED`, so that a task may have threads of its own.
    thread_level: c_int,
}

/// # Safety
/// `F` is the type of a pointer to the function of that name.
unsafe fn function<F>(name: &CStr) -> Result<F> {
    let address =
        global_symbol(name).with_context(|| format!("the MPI library has no {name:?}"))?;
    // SAFETY: by this function's contract.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

impl LoadedMpi {
    /// Loads the first candidate that can be opened, with `RTLD_GLOBAL`, and never unloads it.
    pub fn load(candidates: &[PathBuf]) -> Result<Self> {
        let open = |path: &PathBuf| SharedLibrary::open(path, libc::RTLD_GLOBAL);
        let first = candidates.first().context("found no MPI library")?;
        let library = candidates.iter().find_map(|path| open(path).ok());
        std::mem::forget(library.map_or_else(|| open(first), Ok)?);

        let address = |name| global_symbol(name).map(|symbol| symbol.addr().get());
        let open_mpi = address(c"ompi_mpi_comm_world").zip(address(c"ompi_mpi_byte"));
        let abi = MpiAbi::recognise(|name| global_symbol(name).is_some(), |_, _| None);
        let (world, byte, thread_level) = match (abi, open_mpi) {
            (MpiAbi::Standard, _) => (0x101, 0x247, 1024),
            (MpiAbi::Mpich, _) => (0x4400_0000, 0x4c00_010d, 1),
            (_, Some((world, byte))) => (world, byte, 1),
            _ => bail!("{} is neither Open MPI nor compatible with MPICH", first.display()),
        };
        // SAFETY: the fields have the signatures that the MPI standard gives these names.
        let call = unsafe {
            MpiFunctions {
                init: function(c"MPI_Init_thread")?,
                comm_rank: function(c"PMPI_Comm_rank")?,
                comm_dup: function(c"PMPI_Comm_dup")?,
                comm_free: function(c"PMPI_Comm_free")?,
                ibcast: function(c"PMPI_Ibcast")?,
                igather: function(c"PMPI_Igather")?,
                test: function(c"PMPI_Test")?,
                finalize: function(c"MPI_Finalize")?,
            }
        };
        Ok(Self { call, world, byte, thread_level })
    }

    pub fn initialize(self) -> CommWorld {
        let (mut provided, mut rank) = (0, 0);
        // SAFETY: `MPI_Init_thread` accepts null for `argc` and `argv`, and both outputs point to
        // live `int`s.
        unsafe {
            (self.call.init)(null_mut(), null_mut(), self.thread_level, &raw mut provided);
            (self.call.comm_rank)(self.world, &raw mut rank);
        }
        CommWorld { mpi: self, rank: rank as usize }
    }
}

/// `MPI_COMM_WORLD`. All ranks must make the same calls on it.
pub struct CommWorld {
    mpi: LoadedMpi,
    pub rank: usize,
}

impl CommWorld {
    /// Replaces every rank's `message` with that of rank 0.
    pub fn broadcast(&self, message: &mut Vec<u8>) {
        let share = |bytes: &mut [u8]| {
            let (LoadedMpi { call, world, byte, .. }, count) = (&self.mpi, bytes.len() as c_int);
            let (buffer, mut request) = (bytes.as_mut_ptr().cast(), 0);
            // SAFETY: the buffer has `count` bytes, and outlives the request.
            unsafe { (call.ibcast)(buffer, count, *byte, 0, *world, &raw mut request) };
            self.wait(request);
        };
        let mut length = message.len().to_ne_bytes();
        share(&mut length);
        message.resize(usize::from_ne_bytes(length), 0);
        share(message);
    }

    /// Returns the values of all `ranks` in rank 0, and nothing in the others.
    pub fn gather<T: Copy>(&self, own: T, ranks: usize) -> Vec<T> {
        let mut all = vec![own; if self.rank == 0 { ranks } else { 0 }];
        let (LoadedMpi { call, world, byte, .. }, size) = (&self.mpi, size_of::<T>() as c_int);
        let (from, to, mut request) = ((&raw const own).cast(), all.as_mut_ptr().cast(), 0);
        // SAFETY: rank 0 has room for a value from each rank, and both buffers outlive the request.
        unsafe { (call.igather)(from, size, *byte, to, size, *byte, 0, *world, &raw mut request) };
        self.wait(request);
        all
    }

    /// Calls `borrow` with a fresh duplicate of the communicator, on which no stray message of an
    /// earlier task can arrive.
    pub fn with_duplicate<T>(&self, borrow: impl FnOnce(MpiHandle) -> T) -> T {
        let mut duplicate = 0;
        // SAFETY: `duplicate` is large enough for any MPI's handle.
        unsafe { (self.mpi.call.comm_dup)(self.mpi.world, &raw mut duplicate) };
        let result = borrow(duplicate);
        // SAFETY: the communicator was created above, and is freed once.
        unsafe { (self.mpi.call.comm_free)(&raw mut duplicate) };
        result
    }

    pub fn finalize(self) {
        // SAFETY: MPI is initialized, and `self` is consumed, so no call can follow.
        unsafe { (self.mpi.call.finalize)() };
    }

    /// Waits for a request, sleeping between polls. `MPI_Wait` would spin, and an idle rank shares
    /// its core with a running task.
    fn wait(&self, mut request: MpiHandle) {
        let (began, mut is_done, mut status) = (Instant::now(), 0, [0_u64; 8]);
        loop {
            // SAFETY: the request is live, and `status` is larger than any MPI's `MPI_Status`.
            unsafe {
                (self.mpi.call.test)(&raw mut request, &raw mut is_done, (&raw mut status).cast())
            };
            match began.elapsed() {
                _ if is_done != 0 => return,
                waited if waited < SPIN_TIME => std::thread::yield_now(),
                waited => std::thread::sleep(MAX_SLEEP.min(waited / 8)),
            }
        }
    }
}
