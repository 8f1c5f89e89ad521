//! Reads one rank's time in MPI from the PMPI library, in an agent's stead. A farm needs only two
//! numbers of each rank, at moments of its own choosing. See [`lockstep_abi::shim`].

use std::fs::File;
use std::io::IoSliceMut;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use lockstep_abi::shim::{FILE_NAME, Segment, VERSION};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr,
    sockopt,
};
use nix::time::ClockId;
use serde::{Deserialize, Serialize};

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

/// A rank's time in a task, and the part of it inside MPI.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RankTimes {
    pub wall_s: f64,
    pub mpi_s: f64,
}

/// The PMPI library beside this program or where a package puts it, if `LD_PRELOAD` can name it.
pub fn locate_shim() -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?;
    let beside = |place: &str| program.parent()?.join(place).join(FILE_NAME).canonicalize().ok();
    let path = [".", "../lib/lockstep"].into_iter().find_map(beside)?;
    (!path.to_str()?.contains([' ', ':'])).then_some(path)
}

/// Where the library sends its segment. The message waits, even after the rank has gone.
pub struct Listener {
    socket: OwnedFd,
    name: String,
}

impl Listener {
    pub fn open() -> nix::Result<Self> {
        let name = format!("lockstep-farm-{:016x}", lockstep_sys::random());
        let socket = socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?;
        socket::bind(socket.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
        socket::listen(&socket, Backlog::MAXCONN)?;
        Ok(Self { socket, name })
    }

    pub fn address(&self) -> String {
        format!("@{}", self.name)
    }

    /// For the first rank of our own user that has called.
    pub fn meter(&self) -> Option<Meter> {
        let calls = std::iter::from_fn(|| socket::accept4(self.socket.as_raw_fd(), FLAGS).ok());
        // SAFETY: a new descriptor has no other owner.
        calls.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).find_map(|it| Meter::receive(&it))
    }
}

/// A moment on the rank's clock and its time in MPI until then, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Reading(u64, u64);

pub struct Meter(&'static Segment);

impl Meter {
    fn receive(connection: &OwnedFd) -> Option<Self> {
        let peer = socket::getsockopt(connection, sockopt::PeerCredentials).ok()?;
        (peer.uid() == nix::unistd::geteuid().as_raw()).then_some(())?;
        let (mut byte, mut control) = ([0], nix::cmsg_space!(libc::c_int));
        let (mut data, flags) = ([IoSliceMut::new(&mut byte)], MsgFlags::MSG_CMSG_CLOEXEC);
        let message =
            socket::recvmsg::<()>(connection.as_raw_fd(), &mut data, Some(&mut control), flags);
        let ControlMessageOwned::ScmRights(fds) = message.ok()?.cmsgs().ok()?.next()? else {
            return None;
        };
        // SAFETY: the kernel has just given us this descriptor.
        let memory = unsafe { File::from_raw_fd(*fds.first()?) };
        let size = NonZeroUsize::new(size_of::<Segment>())?;
        (memory.metadata().ok()?.len() == size.get() as u64).then_some(())?;
        // SAFETY: the library has sealed the size, the mapping is never removed, and a segment
        // holds only atomics, which are valid for any bytes.
        let segment: &Segment = unsafe {
            let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
            mmap(None, size, access, MapFlags::MAP_SHARED, &memory, 0).ok()?.cast().as_ref()
        };
        (segment.version.get() == VERSION).then_some(Self(segment))
    }

    pub fn read(&self) -> Reading {
        let monotonic = || ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default();
        let now = self.0.clock.now(|| monotonic().as_nanos() as u64);
        Reading(now, self.0.rank.any_inside.read(now))
    }

    /// `None` if calls were missed.
    pub fn between(&self, from: Reading, to: Reading) -> Option<RankTimes> {
        let rank = &self.0.rank;
        let (wall, mpi) = (to.0.checked_sub(from.0)?, to.1.checked_sub(from.1)?);
        (rank.started_at.get() != 0 && rank.unrecorded.get() == 0)
            .then(|| RankTimes { wall_s: wall as f64 / 1e9, mpi_s: mpi.min(wall) as f64 / 1e9 })
    }

    /// From `MPI_Init` to `MPI_Finalize`, for a rank that got that far.
    pub fn whole_life(&self) -> Option<RankTimes> {
        let (rank, end) = (&self.0.rank, self.0.rank.finished_at.get());
        self.between(Reading(rank.started_at.get(), 0), Reading(end, rank.any_inside.read(end)))
    }
}
