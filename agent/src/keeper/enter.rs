//! The `enter` process, which joins a job's cgroups, becomes the job's user and executes a command.
//!
//! The user's paths are opened only here, as the user. So a hung file server blocks only this
//! process, and never the keeper or the agent.

use std::convert::Infallible;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use lockstep_model::{LaunchRequest, Logs, OsText, User};
use lockstep_sys::affinity;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, dup2_stderr, dup2_stdout, geteuid, setgid, setgroups, setuid};

use super::environment;
use super::job_spec::JobSpec;
use crate::spawn::{LaunchError, explain};

/// The `enter` process's `main`. It takes the file with the job spec, and optionally a shell line
/// to run in place of the job's command. It returns only if it fails.
pub fn enter(mut arguments: impl Iterator<Item = OsString>) -> ExitCode {
    // The keeper reads errors from our standard error. Keep a copy, since the job's log replaces it.
    let keeper = io::stderr().as_fd().try_clone_to_owned().map(File::from);
    let mut has_logs = false;
    let Err(failure) = run(&arguments.next().unwrap_or_default(), arguments.next(), &mut has_logs);
    let _ = keeper.and_then(|mut keeper| writeln!(keeper, "{}", failure.reason));
    if has_logs {
        let _ = writeln!(io::stderr(), "lockstep: {}", failure.reason);
    }
    ExitCode::from(failure.exit_code)
}

fn run(
    spec: &OsString,
    line: Option<OsString>,
    has_logs: &mut bool,
) -> Result<Infallible, LaunchError> {
    let read = || -> io::Result<JobSpec> { Ok(serde_json::from_slice(&std::fs::read(spec)?)?) };
    let spec = read().map_err(cannot("read the job spec from the keeper"))?;
    let LaunchRequest { user, script, logs, .. } = &spec.request;
    confine(&spec).map_err(cannot("confine the job"))?;
    become_user(user).map_err(cannot(format!("become user {}", user.uid)))?;
    umask(Mode::from_bits_truncate(script.umask));
    if let Some(logs) = logs.as_ref().filter(|_| line.is_none()) {
        open_logs(logs, spec.request.is_repeat)?;
        *has_logs = true;
    }
    let directory = script.directory.path();
    std::env::set_current_dir(directory)
        .map_err(cannot(format!("enter {}", directory.display())))?;

    let words = match line {
        Some(line) => vec!["/bin/sh".into(), "-c".into(), line],
        None => environment::command(&spec),
    };
    let program = words.first().map_or(Path::new(""), Path::new);
    let mut command = Command::new(program);
    command.args(words.iter().skip(1));
    Err(explain(program, &command.env_clear().envs(environment::variables(&spec)).exec()))
}

fn cannot(what: impl std::fmt::Display) -> impl FnOnce(io::Error) -> LaunchError {
    move |error| LaunchError { exit_code: 126, reason: format!("cannot {what}: {error}") }
}

fn confine(JobSpec { request, cgroups, .. }: &JobSpec) -> io::Result<()> {
    cgroups.enter()?;
    affinity::set(0, &request.cpus())?;
    let limits = &request.script.limits;
    for (resource, soft) in [
        (Resource::RLIMIT_STACK, limits.stack_bytes),
        (Resource::RLIMIT_NOFILE, limits.open_files),
        (Resource::RLIMIT_CORE, limits.core_bytes),
    ] {
        let (inherited, hard) = getrlimit(resource)?;
        setrlimit(resource, soft.unwrap_or(inherited).min(hard), hard)?;
    }
    // A daemon may be shielded from the out-of-memory killer, and its jobs must not be.
    let _ = std::fs::write("/proc/self/oom_score_adj", "0");
    give_up_priority();
    for each in Signal::iterator() {
        // SAFETY: no handler is installed.
        let _ = unsafe { signal(each, SigHandler::SigDfl) };
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// An agent may be given a high priority, and its jobs must not have it.
fn give_up_priority() {
    // SAFETY: the parameter is valid for reading, and 0 means this process.
    unsafe {
        if [libc::SCHED_FIFO, libc::SCHED_RR].contains(&libc::sched_getscheduler(0)) {
            libc::sched_setscheduler(
                0,
                libc::SCHED_OTHER,
                &libc::sched_param { sched_priority: 0 },
            );
        }
        if libc::getpriority(libc::PRIO_PROCESS, 0) < 0 {
            libc::setpriority(libc::PRIO_PROCESS, 0, 0);
        }
    }
}

fn become_user(user: &User) -> io::Result<()> {
    if !geteuid().is_root() && geteuid().as_raw() == user.uid {
        return Ok(());
    }
    let groups: Vec<Gid> = user.groups.iter().copied().map(Gid::from_raw).collect();
    setgroups(&groups)?;
    setgid(Gid::from_raw(user.gid))?;
    // The agent's session keyring would open root's keys to the job, and its own to other jobs.
    let has_own_keyring = keyctl(libc::KEYCTL_JOIN_SESSION_KEYRING, 0, 0);
    setuid(Uid::from_raw(user.uid))?;
    if has_own_keyring {
        keyctl(libc::KEYCTL_LINK, libc::KEY_SPEC_USER_KEYRING, libc::KEY_SPEC_SESSION_KEYRING);
    }
    Ok(())
}

/// Returns whether the call worked. A kernel or a container may have no keyrings.
fn keyctl(operation: u32, first: i32, second: i32) -> bool {
    let [first, second] = [first, second].map(libc::c_long::from);
    // SAFETY: our two operations take integers, or a null pointer.
    unsafe { libc::syscall(libc::SYS_keyctl, operation, first, second) >= 0 }
}

fn open_logs(logs: &Logs, is_repeat: bool) -> Result<(), LaunchError> {
    let open = |path: &OsText| {
        let mode = if logs.private { 0o600 } else { 0o666 };
        let file = File::options().append(true).create(true).mode(mode).open(path.path());
        let file = file.map_err(cannot(format!("write {}", path.path().display())))?;
        if !is_repeat {
            // Truncation fails on a device such as `/dev/null`, which is harmless.
            let _ = file.set_len(0);
        }
        Ok(file)
    };
    let output = open(&logs.output)?;
    let error = logs.error.as_ref().map(open).transpose()?;
    let redirected =
        dup2_stdout(&output).and_then(|()| dup2_stderr(error.as_ref().unwrap_or(&output)));
    redirected.map_err(io::Error::from).map_err(cannot("redirect the job's output"))
}
