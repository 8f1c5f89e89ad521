//! Start-up steps that `node-agent` and `lockstep serve` share.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::stat::{Mode, umask};
use nix::unistd::geteuid;
use tokio::signal::unix::{SignalKind, signal};

/// Sends the log to standard error.
pub fn log_to_stderr() {
    // The logger would report a failed write to stderr on stderr, and so panic once the log's
    // reader has gone.
    let logger = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
    logger.with_target(false).init();
}

/// Keeps others from writing to the files and cgroups that we make, whatever mask we inherited.
pub fn restrict_umask() {
    let others = Mode::S_IWGRP | Mode::S_IWOTH;
    umask(umask(others) | others);
}

/// Fails if a file, or the link to it, belongs to a user other than root and ourselves. A daemon
/// must not trust such a file: its state directory tells it what to run, kill and remove.
pub fn ensure_ours(path: &Path) -> io::Result<()> {
    let found = [fs::symlink_metadata(path), fs::metadata(path)].into_iter().flatten();
    match found.map(|it| it.uid()).find(|uid| ![0, geteuid().as_raw()].contains(uid)) {
        Some(uid) => Err(io::Error::other(format!("{} belongs to user {uid}", path.display()))),
        None => Ok(()),
    }
}

/// Tells the administrator if another user could replace what is in the state directory.
pub fn warn_if_exposed(state_dir: &Path) {
    let is_open = fs::metadata(state_dir).is_ok_and(|it| it.mode() & 0o002 != 0);
    if is_open || ensure_ours(state_dir).is_err() {
        tracing::warn!(
            "another user can write in {}, and so can take this daemon over; give it a --state-dir of its own",
            state_dir.display()
        );
    }
}

/// Tells systemd that the daemon is ready, if it runs as a `Type=notify` service.
pub fn announce_ready() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("cannot tell the service manager that we are ready: {error}");
    }
}

/// Catches `SIGTERM` and `SIGINT` from now on. The future completes at the first of them.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => tracing::info!("stopping on SIGTERM"),
            _ = interrupt.recv() => tracing::info!("stopping on SIGINT"),
        }
    })
}

/// Opens a non-blocking TCP listener; no runtime is needed. `flag` is the option that gave the
/// address, and is named in the error.
pub fn listen(flag: &str, address: &str) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::AddrInUse => {
                format!("Stop what listens there, or choose another {flag} port")
            }
            _ => {
                format!("Give {flag} an address of this machine and a port, such as 127.0.0.1:9464")
            }
        };
        io::Error::other(format!("cannot listen on {address}: {error}. {advice}"))
    })?;
    // Enlarge the backlog, since thousands of agents can connect at once.
    nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
