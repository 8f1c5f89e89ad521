//! The agent's side of its keepers: it starts them, and finds them again after a restart.

use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use lockstep_launcher::variables::names_devices;
use lockstep_model::{Description, JobId, LaunchRequest, OsText};
use lockstep_observe::Observer;
use lockstep_sys::daemon::ensure_ours;
use lockstep_wire::frames::{self, REQUEST_LIMIT, Reader};
use lockstep_wire::socket;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, sleep_until};

use super::confinement::Cgroups;
use super::files;
use super::job_spec::JobSpec;
use super::messages::{KEEPER_ARGUMENT, KeeperCall, KeeperOrder, KeeperStatus, SOCKET};

const JOBS: &str = "jobs";
const RECORD: &str = "record.json";
const RECORD_VERSION: u32 = 1;
const REMOVE_INTERVAL: Duration = Duration::from_millis(50);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// What the next agent needs to know of a job, and what must be cleaned up if its keeper dies.
/// That agent may be of another release, so fields are only ever added, with defaults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct KeeperRecord {
    version: u32,
    pub(crate) job: JobId,
    pub(crate) cluster: u64,
    pub(crate) keeper: u32,
    pub(crate) description: Description,
    pub(crate) cgroups: Cgroups,
    scratch: PathBuf,
}

/// A keeper that this agent has started or found, and is not yet connected to.
pub(crate) struct KeeperContact {
    pub(crate) record: KeeperRecord,
    directory: PathBuf,
    /// For a new keeper, the connection on which it waits, and the encoded job spec to send there.
    first: Option<(net::UnixStream, Bytes)>,
}

/// Starts the keeper of a job.
pub(crate) fn start(
    mut request: LaunchRequest,
    state_dir: &Path,
    parents: &Cgroups,
    observer: &Observer,
) -> io::Result<KeeperContact> {
    let failed = |error: io::Error| {
        io::Error::other(format!("cannot start a job's keeper in {}: {error}", state_dir.display()))
    };
    let name = format!("job-{}-{:016x}", request.job, request.token);
    let directory = make_jobs_directory(state_dir).map_err(failed)?.join(&name);
    if request.script.predates_upgrade
        && let Some(lockstep) = installed_lockstep()
    {
        request.script.lockstep = lockstep.into();
    }
    let (shim_socket, preload) = observer.shim();
    let spec = JobSpec {
        // The path must be short, since launchers put Unix sockets in this directory.
        scratch: std::env::temp_dir()
            .join(format!("lockstep.{:x}", request.token.swap_bytes() >> 16)),
        cgroups: parents.of_job(
            &format!("lockstep-{}-{name}", std::process::id()),
            request.memory_bytes.is_some(),
        ),
        directory: directory.clone(),
        shim_socket: shim_socket.into(),
        preload: preload.map(Path::to_owned),
        devices: (std::env::vars_os().filter(|(name, _)| names_devices(name)))
            .map(|(name, value)| (OsText(name), OsText(value)))
            .collect(),
        request,
    };
    let contact = spawn(&spec);
    if contact.is_err() {
        let _ = fs::remove_dir_all(&directory);
    }
    contact.map_err(failed)
}

/// The `lockstep` program beside this agent's own, which is of the same release.
fn installed_lockstep() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name("lockstep")).filter(|path| path.is_file())
}

fn make_jobs_directory(state_dir: &Path) -> io::Result<PathBuf> {
    let jobs = state_dir.join(JOBS);
    socket::make_directory(&jobs)?;
    ensure_ours(&jobs)?;
    // A user who could list the directory would learn a job's token, and could create the job's
    // temporary directory first.
    fs::set_permissions(&jobs, fs::Permissions::from_mode(0o711))?;
    Ok(jobs)
}

fn spawn(spec: &JobSpec) -> io::Result<KeeperContact> {
    let JobSpec { request, directory, .. } = spec;
    socket::make_directory(directory)?;
    // The keeper takes its job from the first connection, so keep others out until we have made it.
    fs::set_permissions(directory, fs::Permissions::from_mode(0o700))?;
    let listener = socket::listen(&directory.join(SOCKET))?;
    // If we die from here on, the keeper finds this connection closed, and exits.
    let stream = socket::connect(&directory.join(SOCKET))?;
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;

    // This path works even if an upgrade has replaced the program's file.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("node-agent").args([KEEPER_ARGUMENT, &request.job.to_string()]).current_dir("/");
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let mut keeper = tokio::process::Command::from(command).spawn()?;
    let record = KeeperRecord {
        version: RECORD_VERSION,
        job: request.job,
        cluster: request.cluster,
        keeper: keeper.id().ok_or(io::ErrorKind::NotFound)?,
        description: request.description,
        cgroups: spec.cgroups.clone(),
        scratch: spec.scratch.clone(),
    };
    tokio::spawn(async move { keeper.wait().await });
    fs::write(directory.join(RECORD), serde_json::to_vec(&record)?)?;
    let first = Some((stream, frames::encode(spec)?));
    Ok(KeeperContact { record, directory: directory.clone(), first })
}

/// Finds the keepers that an earlier agent started, and cleans up after those that have died.
pub(crate) fn recover(state_dir: &Path) -> Vec<KeeperContact> {
    let jobs = state_dir.join(JOBS);
    let listing = ensure_ours(&jobs).and_then(|()| fs::read_dir(&jobs));
    let entries = listing.into_iter().flatten().flatten();
    let find = |directory: PathBuf| {
        let record = fs::read(directory.join(RECORD))
            .ok()
            .and_then(|it| serde_json::from_slice::<KeeperRecord>(&it).ok());
        if socket::connect(&directory.join(SOCKET)).is_err_and(|error| means_keeper_is_dead(&error))
        {
            std::thread::spawn(move || clean_up(record.as_ref(), &directory));
            return None;
        }
        if record.is_none() {
            tracing::warn!("cannot read the record in {directory:?}; its job is left to run");
        }
        Some(KeeperContact { record: record?, directory, first: None })
    };
    entries.filter_map(|entry| find(entry.path())).collect()
}

/// Kills a dead keeper's job, and removes its cgroups and files. Blocks until no process is left.
fn clean_up(record: Option<&KeeperRecord>, directory: &Path) {
    if let Some(KeeperRecord { cgroups, scratch, .. }) = record {
        while !cgroups.remove() {
            cgroups.kill();
            std::thread::sleep(REMOVE_INTERVAL);
        }
        files::remove_scratch(scratch);
    }
    let _ = fs::remove_dir_all(directory);
}

impl KeeperContact {
    /// Passes orders to the keeper, and each status to `on_status`. A last `None` means that
    /// the keeper has died and its job has been cleaned up.
    pub(crate) fn attend(
        self,
        on_status: impl Fn(Option<KeeperStatus>) + Send + Sync + 'static,
    ) -> UnboundedSender<KeeperOrder> {
        // Unbounded, since the supervisor must not block; there are a few orders for each job.
        let (orders, inbox) = mpsc::unbounded_channel();
        let Self { record, directory, first } = self;
        tokio::spawn(async move {
            stay_connected(&directory.join(SOCKET), first, inbox, &on_status).await;
            let _ = tokio::task::spawn_blocking(move || clean_up(Some(&record), &directory)).await;
            on_status(None);
        });
        orders
    }
}

/// Reconnects until the keeper is dead. A lost connection is no proof of that, since a keeper hangs
/// up on an agent that is slow to send its first message. A mistake here would kill a healthy job.
async fn stay_connected(
    path: &Path,
    first: Option<(net::UnixStream, Bytes)>,
    mut orders: UnboundedReceiver<KeeperOrder>,
    on_status: &impl Fn(Option<KeeperStatus>),
) {
    if let Some(first) = first {
        let _ = exchange(first, &mut orders, on_status).await;
    }
    let mut next_attempt = Instant::now();
    loop {
        match socket::connect(path).and_then(|it| Ok((it, frames::encode(&KeeperCall::Attend)?))) {
            Err(error) if means_keeper_is_dead(&error) => return,
            Err(_) => {}
            Ok(call) => {
                let _ = exchange(call, &mut orders, on_status).await;
            }
        }
        sleep_until(next_attempt).await;
        next_attempt = Instant::now() + RECONNECT_INTERVAL;
    }
}

/// Whether a failure to connect means that nothing listens, and not that we are short of
/// descriptors or memory.
fn means_keeper_is_dead(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound};
    matches!(error.kind(), ConnectionRefused | NotADirectory | NotFound)
}

async fn exchange(
    (stream, opening): (net::UnixStream, Bytes),
    orders: &mut UnboundedReceiver<KeeperOrder>,
    on_status: &impl Fn(Option<KeeperStatus>),
) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    let (reader, mut writer) = UnixStream::from_std(stream)?.into_split();
    let mut reader = Reader::new(reader, REQUEST_LIMIT);
    writer.write_all(&opening).await?;
    // Send no order before the keeper's first status: it may yet hang up, and the order be lost.
    on_status(Some(reader.next().await?));
    loop {
        tokio::select! {
            status = reader.next() => on_status(Some(status?)),
            Some(order) = orders.recv() => frames::send(&mut writer, &order).await?,
        }
    }
}
