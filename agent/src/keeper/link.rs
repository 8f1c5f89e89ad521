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
use super::job_spec::Duty;
use super::messages::{Call, KEEPER_ARGUMENT, Order, SOCKET, Status};

const JOBS: &str = "jobs";
const RECORD: &str = "record.json";
const RECORD_VERSION: u32 = 1;
const CLEAR_EVERY: Duration = Duration::from_millis(50);
const CALL_EVERY: Duration = Duration::from_millis(200);

/// What the next agent needs to know of a job, and what must be cleared away if its keeper dies.
/// That agent may be of another release, so fields are only ever added, with defaults.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub(crate) job: JobId,
    pub(crate) cluster: u64,
    pub(crate) keeper: u32,
    pub(crate) description: Description,
    pub(crate) cgroups: Cgroups,
    scratch: PathBuf,
}

/// A keeper that has not yet been spoken to.
pub(crate) struct Contact {
    pub(crate) record: Record,
    directory: PathBuf,
    /// For a new keeper, the connection on which it waits, and its duty.
    first: Option<(net::UnixStream, Bytes)>,
}

/// Starts the keeper of a job.
pub(crate) fn start(
    mut grant: LaunchRequest,
    state_dir: &Path,
    parents: &Cgroups,
    observer: &Observer,
) -> io::Result<Contact> {
    let failed = |error: io::Error| {
        io::Error::other(format!("cannot start a job's keeper in {}: {error}", state_dir.display()))
    };
    let name = format!("job-{}-{:016x}", grant.job, grant.token);
    let directory = make_jobs_directory(state_dir).map_err(failed)?.join(&name);
    if grant.script.predates_upgrade
        && let Some(lockstep) = installed_lockstep()
    {
        grant.script.lockstep = lockstep.into();
    }
    let (shim_socket, preload) = observer.shim();
    let duty = Duty {
        // Short, since launchers put sockets in it.
        scratch: std::env::temp_dir()
            .join(format!("lockstep.{:x}", grant.token.swap_bytes() >> 16)),
        cgroups: parents.of_job(
            &format!("lockstep-{}-{name}", std::process::id()),
            grant.memory_bytes.is_some(),
        ),
        directory: directory.clone(),
        shim_socket: shim_socket.into(),
        preload: preload.map(Path::to_owned),
        devices: (std::env::vars_os().filter(|(name, _)| names_devices(name)))
            .map(|(name, value)| (OsText(name), OsText(value)))
            .collect(),
        grant,
    };
    spawn(&duty).inspect_err(|_| _ = fs::remove_dir_all(&directory)).map_err(failed)
}

/// The `lockstep` program beside this agent's own, which is of the same release.
fn installed_lockstep() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name("lockstep")).filter(|path| path.is_file())
}

fn make_jobs_directory(state_dir: &Path) -> io::Result<PathBuf> {
    let jobs = state_dir.join(JOBS);
    socket::make_directory(&jobs)?;
    ensure_ours(&jobs)?;
    // Whoever could list it would learn a job's token, and could take its temporary directory first.
    fs::set_permissions(&jobs, fs::Permissions::from_mode(0o711))?;
    Ok(jobs)
}

fn spawn(duty: &Duty) -> io::Result<Contact> {
    let Duty { grant, directory, .. } = duty;
    socket::make_directory(directory)?;
    // Nobody can connect before we have.
    fs::set_permissions(directory, fs::Permissions::from_mode(0o700))?;
    let listener = socket::listen(&directory.join(SOCKET))?;
    // If we die from here on, the keeper finds this connection closed, and goes.
    let stream = socket::connect(&directory.join(SOCKET))?;
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;

    // This path works even if our file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("node-agent").args([KEEPER_ARGUMENT, &grant.job.to_string()]).current_dir("/");
    command.stdin(OwnedFd::from(listener)).stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
    let mut keeper = tokio::process::Command::from(command).spawn()?;
    let record = Record {
        version: RECORD_VERSION,
        job: grant.job,
        cluster: grant.cluster,
        keeper: keeper.id().ok_or(io::ErrorKind::NotFound)?,
        description: grant.description,
        cgroups: duty.cgroups.clone(),
        scratch: duty.scratch.clone(),
    };
    tokio::spawn(async move { keeper.wait().await });
    fs::write(directory.join(RECORD), serde_json::to_vec(&record)?)?;
    let first = Some((stream, frames::encode(duty)?));
    Ok(Contact { record, directory: directory.clone(), first })
}

/// Finds the keepers that an earlier agent started, and clears up after those that have died.
pub(crate) fn recover(state_dir: &Path) -> Vec<Contact> {
    let jobs = state_dir.join(JOBS);
    let listing = ensure_ours(&jobs).and_then(|()| fs::read_dir(&jobs));
    let entries = listing.into_iter().flatten().flatten();
    let find = |directory: PathBuf| {
        let record = fs::read(directory.join(RECORD))
            .ok()
            .and_then(|it| serde_json::from_slice::<Record>(&it).ok());
        if socket::connect(&directory.join(SOCKET)).is_err_and(|error| shows_death(&error)) {
            std::thread::spawn(move || clear_away(record.as_ref(), &directory));
            return None;
        }
        if record.is_none() {
            tracing::warn!("cannot read the record in {directory:?}; its job is left to run");
        }
        Some(Contact { record: record?, directory, first: None })
    };
    entries.filter_map(|entry| find(entry.path())).collect()
}

/// Returns once no process of the job is left.
fn clear_away(record: Option<&Record>, directory: &Path) {
    if let Some(Record { cgroups, scratch, .. }) = record {
        while !cgroups.remove() {
            cgroups.kill();
            std::thread::sleep(CLEAR_EVERY);
        }
        files::remove_scratch(scratch);
    }
    let _ = fs::remove_dir_all(directory);
}

impl Contact {
    /// Passes orders to the keeper, and each status to `hear`. The last is `None`: it has gone.
    pub(crate) fn attend(
        self,
        hear: impl Fn(Option<Status>) + Send + Sync + 'static,
    ) -> UnboundedSender<Order> {
        // Unbounded, since the supervisor must not block; there are a few orders for each job.
        let (orders, inbox) = mpsc::unbounded_channel();
        let Self { record, directory, first } = self;
        tokio::spawn(async move {
            stay_in_touch(&directory.join(SOCKET), first, inbox, &hear).await;
            let _ =
                tokio::task::spawn_blocking(move || clear_away(Some(&record), &directory)).await;
            hear(None);
        });
        orders
    }
}

/// Returns once the keeper is dead. A lost connection is no proof of that: a keeper hangs up on an
/// agent that is slow to speak, and what follows its death is the killing of its job.
async fn stay_in_touch(
    path: &Path,
    first: Option<(net::UnixStream, Bytes)>,
    mut orders: UnboundedReceiver<Order>,
    hear: &impl Fn(Option<Status>),
) {
    if let Some(first) = first {
        let _ = converse(first, &mut orders, hear).await;
    }
    let mut next_call = Instant::now();
    loop {
        match socket::connect(path).and_then(|it| Ok((it, frames::encode(&Call::Attend)?))) {
            Err(error) if shows_death(&error) => return,
            Err(_) => {}
            Ok(call) => _ = converse(call, &mut orders, hear).await,
        }
        sleep_until(next_call).await;
        next_call = Instant::now() + CALL_EVERY;
    }
}

/// Whether a failure to connect means that nobody listens, and not that we lack something.
fn shows_death(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound};
    matches!(error.kind(), ConnectionRefused | NotADirectory | NotFound)
}

async fn converse(
    (stream, opening): (net::UnixStream, Bytes),
    orders: &mut UnboundedReceiver<Order>,
    hear: &impl Fn(Option<Status>),
) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    let (reader, mut writer) = UnixStream::from_std(stream)?.into_split();
    let mut reader = Reader::new(reader, REQUEST_LIMIT);
    writer.write_all(&opening).await?;
    // Until it has answered, an order could be lost.
    hear(Some(reader.next().await?));
    loop {
        tokio::select! {
            status = reader.next() => hear(Some(status?)),
            Some(order) = orders.recv() => frames::send(&mut writer, &order).await?,
        }
    }
}
