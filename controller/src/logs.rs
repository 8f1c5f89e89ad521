//! Copies a job's output files to our own output. They are read with the caller's rights.
//!
//! When root reads a user's job, that user has chosen the paths and the text, so neither is trusted.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anstream::StripStream;
use anyhow::{Context, Result, bail};
use lockstep_model::{JobId, JobInfo, JobState, Request};
use lockstep_text::terminal::say;
use nix::unistd::geteuid;

use crate::client::Client;

const POLL: Duration = Duration::from_millis(200);

/// Prints what the job has written so far, or with `follow` all that it writes until it ends.
pub fn print(client: &Client, id: JobId, follow: bool) -> Result<()> {
    let mut job = client.job(Request::Job(id))?;
    let logs = job.detail.clone().and_then(|detail| detail.logs);
    let logs = logs
        .with_context(|| format!("job {} was not submitted, so its output is not kept", job.id))?;
    let other_user = Some(job.uid).filter(|&uid| uid != geteuid().as_raw());
    let sink = |is_terminal: bool, stream: Box<dyn Write>| -> Box<dyn Write> {
        if is_terminal && other_user.is_some() {
            Box::new(StripStream::new(stream))
        } else {
            stream
        }
    };
    let output = sink(io::stdout().is_terminal(), Box::new(io::stdout()));
    let mut sources = vec![(logs.output.path(), 0, output)];
    if let Some(path) = logs.error.as_ref().filter(|&path| *path != logs.output) {
        sources.push((path.path(), 0, sink(io::stderr().is_terminal(), Box::new(io::stderr()))));
    }
    loop {
        let is_last = job.state.is_final() || !follow;
        for (path, offset, to) in sources.iter_mut().filter(|_| has_written(&job)) {
            match open(path, other_user).and_then(|file| copy(file, offset, to)) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                    return Ok(());
                }
                // A shared file system can be slow to show a new file.
                Err(error) if error.kind() == ErrorKind::NotFound && !job.state.is_final() => {}
                Err(error) => bail!(
                    "cannot read {}, which {} wrote: {error}",
                    path.display(),
                    job.nodes.first().map_or("the job", |it| it)
                ),
            }
        }
        if is_last {
            if !has_written(&job) {
                say(format_args!("job {} is {}, and has no output", job.id, job.state.name()));
            }
            return Ok(());
        }
        std::thread::sleep(POLL);
        job = client.follow(Request::Job, id)?;
    }
}

/// Whether the job has ever run. Until it has, a file at its output path is an earlier job's.
fn has_written(job: &JobInfo) -> bool {
    job.attempts > u32::from(job.state == JobState::Starting && job.started_at.is_some())
}

/// Opens an ordinary file of `owner`'s. Every poll opens it anew, since only then does NFS show
/// what another machine has appended.
fn open(path: &Path, owner: Option<u32>) -> io::Result<File> {
    // `O_PATH` first, because really opening a pipe can block, and opening a device can act on it.
    let held = File::options().read(true).custom_flags(nix::libc::O_PATH).open(path)?;
    let found = held.metadata()?;
    if !found.is_file() {
        Err(io::Error::other("it is not an ordinary file"))
    } else if owner.is_some_and(|uid| uid != found.uid()) {
        Err(io::Error::other("it does not belong to the job's user"))
    } else {
        File::open(format!("/proc/self/fd/{}", held.as_raw_fd()))
    }
}

fn copy(mut file: File, offset: &mut u64, to: &mut dyn Write) -> io::Result<()> {
    let length = file.metadata()?.len();
    *offset = file.seek(SeekFrom::Start(if length < *offset { 0 } else { *offset }))?;
    *offset += io::copy(&mut file.take(length - *offset), to)?;
    to.flush()
}
