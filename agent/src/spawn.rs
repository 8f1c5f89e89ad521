//! Starts a child job's command, and waits for it to exit.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use lockstep_model::{Description, Exit, JobId};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::SigSet;

use crate::sudo::Caller;

/// Our original limit on open files, which jobs inherit. Force it before the observer raises ours.
pub(crate) static FILE_LIMIT: LazyLock<nix::Result<(rlim_t, rlim_t)>> =
    LazyLock::new(|| getrlimit(Resource::RLIMIT_NOFILE));

/// A command to start as a child of the agent, in the agent's directory and environment.
#[derive(Clone, Debug)]
pub struct SpawnRequest {
    /// The job's id.
    pub job: JobId,
    /// The program, looked up in `PATH`.
    pub program: OsString,
    /// The program's arguments.
    pub args: Vec<OsString>,
    /// Variables to add to its environment.
    pub variables: Vec<(OsString, OsString)>,
    /// Whether the job reads the agent's standard input, and not `/dev/null`.
    pub stdin: bool,
    /// The job's description from the user's flags, which nothing overrides.
    pub flagged: Description,
    /// The job's description from its environment. Its ranks' environment can override this.
    pub inherited: Description,
}

/// The cgroup and session in which a job's command starts.
pub(crate) enum ChildPlacement {
    /// In our cgroup and process group, so that the terminal treats it as if it were run directly.
    Here,
    /// In our process group, but in the cgroup that has this `cgroup.procs`.
    Cgroup(File),
    /// In a new session, for jobs that are stopped by signals. If such a job stayed in our group,
    /// our death could orphan the group while it has stopped members, and the kernel would then
    /// send `SIGHUP` to all of them.
    OwnSession,
}

/// Why a job's command did not start.
#[derive(Debug)]
pub struct LaunchError {
    /// The exit code that a shell would give: 127 if the program is missing, else 126.
    pub exit_code: u8,
    /// The message for the user.
    pub reason: String,
}

/// Starts a job with our stdio and an empty signal mask. With a `caller`, the job runs as that user;
/// the caller's variables take effect only at the `exec`, after root's privileges are dropped.
pub(crate) fn spawn(
    request: &SpawnRequest,
    environment: Vec<(OsString, OsString)>,
    placement: ChildPlacement,
    caller: Option<&Caller>,
) -> Result<Child, LaunchError> {
    let mut command = Command::new(&request.program);
    if let Some(caller) = caller {
        command.env_clear().envs(&caller.environment);
    }
    command.args(&request.args).envs(request.variables.iter().cloned()).envs(environment);
    if !request.stdin {
        command.stdin(Stdio::null());
    }
    let (file_limit, caller) = (*FILE_LIMIT, caller.cloned());
    let prepare = move || {
        if let Ok((soft, hard)) = file_limit {
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        }
        match &placement {
            ChildPlacement::Here => {}
            // The job runs even if this fails. The freezer checks the cgroup before it freezes.
            ChildPlacement::Cgroup(procs) => {
                let _ = nix::unistd::write(procs, b"0");
            }
            ChildPlacement::OwnSession => {
                nix::unistd::setsid()?;
            }
        }
        if let Some(caller) = &caller {
            caller.switch_user()?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls, so it is safe between `fork` and `exec`.
    unsafe { command.pre_exec(prepare) };
    command.spawn().map_err(|error| explain(Path::new(&request.program), &error))
}

/// Words a failed `exec` as a shell would.
pub fn explain(program: &Path, error: &io::Error) -> LaunchError {
    let is_path = program.as_os_str().as_encoded_bytes().contains(&b'/');
    let (exit_code, cause) = match error.kind() {
        ErrorKind::NotFound if !is_path => (127, "command not found".into()),
        ErrorKind::NotFound if program.exists() => (127, "its interpreter was not found".into()),
        ErrorKind::NotFound => (127, "not found".into()),
        ErrorKind::PermissionDenied if is_path && program.is_dir() => {
            (126, "it is a directory".into())
        }
        ErrorKind::PermissionDenied => (126, "permission denied; is it executable?".into()),
        _ => (126, error.to_string()),
    };
    LaunchError { exit_code, reason: format!("cannot run {program:?}: {cause}") }
}

/// Blocks until a child exits. The child is not reaped, so its pid cannot be reused yet.
pub(crate) fn wait_for_exit(child: u32) -> io::Result<Exit> {
    // `nix` has this call too, but fails on a death by a real-time signal.
    // SAFETY: all zeros is a valid `siginfo_t`.
    let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: `info` is valid for writing.
    while unsafe { libc::waitid(libc::P_PID, child, &mut info, libc::WEXITED | libc::WNOWAIT) } != 0
    {
        let error = io::Error::last_os_error();
        if error.kind() != ErrorKind::Interrupted {
            return Err(error);
        }
    }
    // SAFETY: a successful `waitid` fills in the status.
    let status = unsafe { info.si_status() } as u8;
    Ok(if info.si_code == libc::CLD_EXITED { Exit::Code(status) } else { Exit::Signal(status) })
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;

    use super::*;

    fn run(program: &str, args: &[&str]) -> Result<Exit, LaunchError> {
        let args = args.iter().map(OsString::from).collect();
        let (program, (flagged, inherited)) = (program.into(), Default::default());
        let request = SpawnRequest {
            job: JobId(1),
            program,
            args,
            variables: Vec::new(),
            stdin: false,
            flagged,
            inherited,
        };
        let mut child = spawn(&request, Vec::new(), ChildPlacement::Here, None)?;
        let exit = wait_for_exit(child.id()).unwrap();
        child.wait().unwrap();
        Ok(exit)
    }

    #[test]
    fn exit_codes_are_a_shells() {
        assert_eq!(run("sh", &["-c", "exit 7"]).unwrap(), Exit::Code(7));
        assert_eq!(run("sh", &["-c", "kill -TERM $$"]).unwrap().code(), 143);
        assert_eq!(run("sh", &["-c", "kill -40 $$"]).unwrap().code(), 168);
        assert_eq!(run("no-such-program", &[]).unwrap_err().exit_code, 127);
        assert_eq!(run("/etc/passwd", &[]).unwrap_err().exit_code, 126);
        assert_eq!(run("/etc", &[]).unwrap_err().reason, r#"cannot run "/etc": it is a directory"#);
    }

    #[test]
    fn a_job_does_not_inherit_blocked_signals() {
        SigSet::from(Signal::SIGUSR1).thread_block().unwrap();
        let exit = run("grep", &["-q", "^SigBlk:.0*$", "/proc/self/status"]);
        assert_eq!(exit.unwrap(), Exit::Code(0));
    }
}
