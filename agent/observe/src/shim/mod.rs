//! The agent's end of the PMPI library's socket. See [`lockstep_abi::shim`].

mod library;

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use lockstep_abi::shim::{Segment, VERSION};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessageOwned, MsgFlags, SockFlag, SockType, UnixAddr,
    sockopt,
};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(crate) use self::library::locate;
use crate::counters::memory::Shared;
use crate::discover::scan::Refusal;
use crate::service::readable::readable;

const FLAGS: SockFlag = SockFlag::SOCK_CLOEXEC.union(SockFlag::SOCK_NONBLOCK);

pub(crate) struct Listener {
    socket: OwnedFd,
    path: Option<PathBuf>,
    /// The value for [`SOCKET_VARIABLE`](lockstep_abi::shim::SOCKET_VARIABLE).
    pub address: OsString,
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(socket::socket(AddressFamily::Unix, SockType::SeqPacket, FLAGS, None)?)
}

impl Listener {
    /// For one command's jobs. An abstract name leaves nothing behind.
    pub fn private() -> io::Result<Self> {
        let name =
            format!("lockstep-{}-{}", std::process::id(), crate::counters::clock::monotonic());
        Self::bind(&UnixAddr::new_abstract(name.as_bytes())?, None, format!("@{name}").into())
    }

    /// For every user's jobs.
    pub fn public(directory: &Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let path = directory.join("pmpi.sock");
        let address = UnixAddr::new(&path)?;
        if socket::connect(new_socket()?.as_raw_fd(), &address) == Err(nix::Error::ECONNREFUSED) {
            fs::remove_file(&path)?;
        }
        let listener = Self::bind(&address, Some(path.clone()), path.clone().into())?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        Ok(listener)
    }

    fn bind(to: &UnixAddr, path: Option<PathBuf>, address: OsString) -> io::Result<Self> {
        let socket = new_socket()?;
        socket::bind(socket.as_raw_fd(), to)?;
        socket::listen(&socket, Backlog::MAXCONN)?;
        Ok(Self { socket, path, address })
    }

    pub fn accept(&self) -> io::Result<Connection> {
        let fd = socket::accept4(self.socket.as_raw_fd(), FLAGS)?;
        // SAFETY: a new descriptor has no other owner.
        let socket = unsafe { OwnedFd::from_raw_fd(fd) };
        let peer = socket::getsockopt(&socket, sockopt::PeerCredentials)?;
        Ok(Connection {
            pid: peer.pid().cast_unsigned(),
            uid: peer.uid(),
            socket: readable(socket)?,
        })
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A socket that is left behind is removed at the next start.
        let _ = self.path.as_ref().map(fs::remove_file);
    }
}

pub(crate) struct Connection {
    pub pid: u32,
    pub uid: u32,
    socket: AsyncFd<OwnedFd>,
}

impl Connection {
    /// Waits for a message, and returns the descriptor in it. Fails at the end of the stream.
    pub async fn receive(&self) -> io::Result<Option<OwnedFd>> {
        let receive = |socket: &OwnedFd| {
            // Room for as many as a message can carry, so that each is received and closed.
            let (mut byte, mut control) = ([0], nix::cmsg_space!([libc::c_int; 253]));
            let mut buffers = [IoSliceMut::new(&mut byte)];
            let message = socket::recvmsg::<()>(
                socket.as_raw_fd(),
                &mut buffers,
                Some(&mut control),
                MsgFlags::MSG_CMSG_CLOEXEC,
            )?;
            let rights = message.cmsgs()?.filter_map(|control| {
                if let ControlMessageOwned::ScmRights(fds) = control { Some(fds) } else { None }
            });
            // SAFETY: the kernel has just given us these descriptors.
            let mut files: Vec<OwnedFd> =
                rights.flatten().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
            if message.bytes == 0 {
                Err(io::ErrorKind::UnexpectedEof.into())
            } else {
                Ok(files.pop())
            }
        };
        self.socket.async_io(Interest::READABLE, receive).await
    }
}

/// Maps a rank's segment, unless touching it could fault.
pub(crate) fn map_segment(memory: OwnedFd) -> Result<Shared<Segment>, Refusal> {
    let refusal = |reason: &str| Refusal::new("bad_segment", format!("its PMPI library {reason}"));
    let file = File::from(memory);
    let seals = fcntl(&file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
    if !seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK))
        || !fstatfs(&file).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
    {
        return Err(refusal("sent memory that is not sealed"));
    }
    let fits = file.metadata().is_ok_and(|file| file.len() == size_of::<Segment>() as u64);
    match fits.then(|| Shared::<Segment>::map(file.as_fd(), 0)) {
        Some(Ok(segment)) if segment.version.get() == VERSION => Ok(segment),
        Some(Err(error)) => Err(refusal(&format!("sent memory that cannot be mapped: {error}"))),
        _ => Err(refusal("is from another version of Lockstep")),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::fuzz::segment_file;

    #[test]
    fn memory_that_could_fault_is_refused() {
        let refusal = |file: File| map_segment(file.into()).err().map(|refusal| refusal.reason);
        assert_eq!(refusal(segment_file()), None);

        let (unsealed, longer, newer) =
            (tempfile::tempfile().unwrap(), segment_file(), segment_file());
        unsealed.write_all_at(&VERSION.to_ne_bytes(), 0).unwrap();
        unsealed.set_len(size_of::<Segment>() as u64).unwrap();
        longer.set_len(size_of::<Segment>() as u64 + 8).unwrap();
        newer.write_all_at(&(VERSION + 1).to_ne_bytes(), 0).unwrap();
        assert!(refusal(unsealed).unwrap().ends_with("not sealed"));
        for file in [longer, newer] {
            assert!(refusal(file).unwrap().contains("another version"));
        }
    }
}
