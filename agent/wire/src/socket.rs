//! The Unix sockets in a state directory, on which callers are known by the kernel's word.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::libc;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::Mode;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use crate::frames::{self, OPENING, REQUEST_LIMIT, Reader, SILENCE, within};
use crate::{Envelope, Request, Response, User, agree};

/// The name of a controller's socket.
pub const CONTROLLER: &str = "controller.sock";
/// The name of an agent's socket.
pub const AGENT: &str = "agent.sock";
/// A controller's state directory, unless it is told of another.
pub const CONTROLLER_DIRECTORY: &str = "/var/lib/lockstep";
/// An agent's.
pub const AGENT_DIRECTORY: &str = "/run/lockstep";

/// The most connections that one user may hold at once.
const MOST_OF_A_USER: usize = 512;
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// A socket's address holds only 107 bytes, so it is reached through its directory's descriptor.
fn by_short_path<T>(path: &Path, reach: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return reach(path) };
    let directory = open(parent, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
    reach(&Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name))
}

/// Makes a directory, and its parents, that every user can look into.
pub fn make_directory(path: &Path) -> io::Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|it| !it.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o755).create(path)?;
    let mut made = missing.into_iter().filter(|it| !it.as_os_str().is_empty());
    made.try_for_each(|it| fs::set_permissions(it, Permissions::from_mode(0o755)))
}

/// Lets this process open as many files as its hard limit allows: each peer or rank takes some.
pub fn raise_file_limit() {
    // With the old limit, it fails only if it ever needs more.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
}

/// Connects to a socket.
pub fn connect(path: &Path) -> io::Result<net::UnixStream> {
    by_short_path(path, |path| net::UnixStream::connect(path))
}

/// The same, inside a runtime.
pub fn connect_async(path: &Path) -> io::Result<UnixStream> {
    let stream = connect(path)?;
    stream.set_nonblocking(true)?;
    UnixStream::from_std(stream)
}

/// Makes a socket that every user can reach, in place of one that a dead daemon left.
pub fn listen(path: &Path) -> io::Result<net::UnixListener> {
    if connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        fs::remove_file(path)?;
    }
    let listener = by_short_path(path, |path| net::UnixListener::bind(path))?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Who made the connection, as they were then.
pub fn caller(stream: &UnixStream) -> io::Result<User> {
    let credentials = stream.peer_cred()?;
    let mut groups = vec![0_u32; 64];
    loop {
        let mut bytes = size_of_val(&groups[..]) as libc::socklen_t;
        let (socket, buffer) = (stream.as_raw_fd(), groups.as_mut_ptr().cast());
        // SAFETY: the buffer has room for `bytes`, and the kernel writes no more.
        let status = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, buffer, &mut bytes)
        };
        let outcome = Errno::result(status);
        groups.resize(bytes as usize / size_of::<u32>(), 0);
        match outcome {
            Ok(_) => return Ok(User { uid: credentials.uid(), gid: credentials.gid(), groups }),
            Err(Errno::ERANGE) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Answers requests until the future is dropped. If a caller leaves, its answer's future is dropped.
pub async fn serve<F: Future<Output = Response> + Send + 'static>(
    listener: UnixListener,
    answer: impl Fn(User, Request) -> F + Clone + Send + 'static,
) -> Infallible {
    let mut places: HashMap<u32, Arc<Semaphore>> = HashMap::new();
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let Ok(user) = caller(&stream) else { continue };
        places.retain(|_, free| free.available_permits() < MOST_OF_A_USER);
        let free = places.entry(user.uid).or_insert_with(|| Semaphore::new(MOST_OF_A_USER).into());
        let (place, answer) = (Arc::clone(free).try_acquire_owned(), answer.clone());
        tokio::spawn(async move {
            let (reader, mut writer) = stream.split();
            let mut reader = Reader::new(reader, REQUEST_LIMIT);
            let request = match place {
                Ok(_) => read_request(&mut reader).await,
                Err(_) => Err(format!("you have {MOST_OF_A_USER} requests open already")),
            };
            let response = match request {
                Ok(request) => tokio::select! {
                    response = answer(user, request) => response,
                    _ = reader.bytes() => return,
                },
                Err(reason) => Err(reason),
            };
            // The caller may have gone.
            let _ = within(SILENCE, frames::send(&mut writer, &response)).await;
        });
    }
}

async fn read_request(
    reader: &mut Reader<impl tokio::io::AsyncRead + Unpin>,
) -> Result<Request, String> {
    let Envelope { protocol, request } = reader.within(OPENING).await.map_err(|error| {
        format!(
            "the daemon (version {}) cannot read the request: {error}",
            env!("CARGO_PKG_VERSION")
        )
    })?;
    agree(&(protocol..=protocol)).map(|_| request)
}
