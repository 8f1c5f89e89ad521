//! The library's side of the protocol in [`lockstep_abi::shim`]. Nothing here waits for the agent.

use std::ffi::OsStr;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;

use lockstep_abi::shim::{DEFAULT_SOCKET, SOCKET_VARIABLE, Segment, VERSION};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

const SEGMENT_SIZE: NonZeroUsize = NonZeroUsize::new(size_of::<Segment>()).unwrap();

/// A connection to an agent, with the segment that was sent to it.
pub struct AgentConnection {
    pub segment: &'static Segment,
    socket: RawFd,
    /// Identifies the socket, since the program may close our descriptor and open a file of its own
    /// under the same number.
    identity: SocketId,
}

impl AgentConnection {
    /// Connects and sends a new segment. `None` if no agent is listening, or if any step fails.
    pub fn connect() -> Option<Self> {
        let name = std::env::var_os(SOCKET_VARIABLE).unwrap_or_else(|| DEFAULT_SOCKET.into());
        let socket = open_socket().ok()?;
        connect(socket.as_raw_fd(), &address(&name)?).ok()?;
        let identity = identity(socket.as_raw_fd())?;
        let (memory, segment) = make_segment().ok()?;
        segment.version.set(VERSION);
        segment.rank.initializing.set(1);
        if send(socket.as_raw_fd(), Some(memory.as_raw_fd())).is_err() {
            // SAFETY: this is the only reference to the mapping, and it is not used again.
            let _ = unsafe { munmap(std::ptr::NonNull::from(segment).cast(), SEGMENT_SIZE.get()) };
            return None;
        }
        Some(Self { segment, socket: socket.into_raw_fd(), identity })
    }

    /// Makes the system calls of [`connect`](Self::connect) without reaching an agent or
    /// allocating, so that a forked child can test them against a seccomp filter.
    pub fn dry_run() {
        let (Ok(socket), Ok((memory, _))) = (open_socket(), make_segment()) else { return };
        let _ = connect(socket.as_raw_fd(), &UnixAddr::new_unnamed());
        identity(socket.as_raw_fd());
        let _ = send(socket.as_raw_fd(), Some(memory.as_raw_fd()));
    }

    /// Tells the agent that the rank has started or finished. The message may be lost, since the
    /// agent can also read that from the segment.
    pub fn notify(&self) {
        if self.is_still_ours() {
            let _ = send(self.socket, None);
        }
    }

    /// Closes a forked child's copy of the socket, so that the agent sees end-of-file when the rank
    /// itself exits.
    pub fn hang_up(&self) {
        if self.is_still_ours() {
            // SAFETY: the descriptor is ours, and the child never uses it again.
            unsafe { libc::close(self.socket) };
        }
    }

    fn is_still_ours(&self) -> bool {
        identity(self.socket) == Some(self.identity)
    }
}

type SocketId = (libc::dev_t, libc::ino_t);

fn identity(descriptor: RawFd) -> Option<SocketId> {
    // SAFETY: all zeroes is a valid `stat`, and a closed descriptor only makes the call fail.
    unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        (libc::fstat(descriptor, &raw mut stat) == 0).then_some((stat.st_dev, stat.st_ino))
    }
}

fn address(name: &OsStr) -> Option<UnixAddr> {
    match name.as_bytes() {
        [] => None,
        [b'@', name @ ..] => UnixAddr::new_abstract(name).ok(),
        path => UnixAddr::new(path).ok(),
    }
}

fn open_socket() -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)?;
    if socket.as_raw_fd() > libc::STDERR_FILENO {
        return Ok(socket);
    }
    // The socket took the number of a closed standard stream. Move it, so that what the program
    // prints to that stream does not reach the agent.
    let moved = fcntl(&socket, FcntlArg::F_DUPFD_CLOEXEC(libc::STDERR_FILENO + 1))?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { OwnedFd::from_raw_fd(moved) })
}

fn make_segment() -> nix::Result<(OwnedFd, &'static Segment)> {
    // Growing any file past this limit raises SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < SEGMENT_SIZE.get() as u64 {
        return Err(Errno::EFBIG);
    }
    let memory = memfd_create(c"lockstep", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
    nix::unistd::ftruncate(&memory, SEGMENT_SIZE.get() as libc::off_t)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&memory, FcntlArg::F_ADD_SEALS(seals))?;
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the mapping is new and cannot shrink. It holds only atomics, valid for any bytes.
    let segment = unsafe {
        mmap(None, SEGMENT_SIZE, access, MapFlags::MAP_SHARED, &memory, 0)?.cast().as_ref()
    };
    Ok((memory, segment))
}

/// Sends one byte, and a descriptor if given. `nix`'s `sendmsg` is not used because it allocates,
/// which the dry run's forked child must not.
fn send(socket: RawFd, descriptor: Option<RawFd>) -> nix::Result<()> {
    #[repr(C)]
    struct Rights(libc::cmsghdr, RawFd);

    let mut byte = 0_u8;
    let mut data = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    // SAFETY: all zeroes is valid for both headers, and all that they point to outlives the call.
    let sent = unsafe {
        let (mut message, mut rights): (libc::msghdr, Rights) = std::mem::zeroed();
        message.msg_iov = &raw mut data;
        message.msg_iovlen = 1;
        if let Some(descriptor) = descriptor {
            rights.0.cmsg_level = libc::SOL_SOCKET;
            rights.0.cmsg_type = libc::SCM_RIGHTS;
            rights.0.cmsg_len = libc::CMSG_LEN(size_of::<RawFd>() as u32) as _;
            rights.1 = descriptor;
            message.msg_control = (&raw mut rights).cast();
            message.msg_controllen = size_of::<Rights>() as _;
        }
        libc::sendmsg(socket, &raw const message, libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT)
    };
    Errno::result(sent).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_path_an_abstract_name_or_nothing() {
        let address = |name: &str| address(name.as_ref());
        assert_eq!(address("/a/b").unwrap().path(), Some("/a/b".as_ref()));
        assert_eq!(address("@job").unwrap().as_abstract(), Some(&b"job"[..]));
        assert_eq!(address(""), None);
        assert_eq!(address(&"x".repeat(200)), None);
    }

    #[test]
    fn a_segment_cannot_change_size() {
        let (memory, _) = make_segment().unwrap();
        assert_eq!(nix::unistd::ftruncate(&memory, 0), Err(Errno::EPERM));
    }
}
