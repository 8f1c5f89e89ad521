//! Starting a job's first process, and waiting for its end.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use lockstep_model::{Exit, Launch};
use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::signal::SigSet;

use crate::Caller;

/// The limit on open files that jobs get. Force it before the observer raises ours.
pub(crate) static FILE_LIMIT: LazyLock<nix::Result<(rlim_t, rlim_t)>> =
    LazyLock::new(|| getrlimit(Resource::RLIMIT_NOFILE));

/// Where a job's first process goes.
pub(crate) enum Placement {
    /// It stays where we are, in our process group, so the terminal treats it as if run directly.
    Here,
    /// The same, but in the cgroup with this `cgroup.procs`.
    Cgroup(File),
    /// For jobs that signals will stop. In our group, our death could orphan the group while it has
    /// stopped members, and the kernel would hang them all up.
    OwnSession,
}

/// Why a job did not start.
#[derive(Debug)]
pub(crate) struct LaunchError {
    pub(crate) exit_code: u8,
    pub(crate) reason: String,
}

/// Starts a job with our stdio, and with none of our signal handling. With a `caller` it is theirs:
/// their variables take effect only at the `exec`, when nothing of root is left.
pub(crate) fn spawn(
    launch: &Launch,
    environment: Vec<(OsString, OsString)>,
    placement: Placement,
    caller: Option<&Caller>,
) -> Result<Child, LaunchError> {
    let mut command = Command::new(&launch.program);
    if let Some(caller) = caller {
        command.env_clear().envs(&caller.environment);
    }
    command.args(&launch.args).envs(environment);
    if !launch.stdin {
        command.stdin(Stdio::null());
    }
    let (file_limit, caller) = (*FILE_LIMIT, caller.cloned());
    let prepare = move || {
        if let Ok((soft, hard)) = file_limit {
            setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
        }
        match &placement {
            Placement::Here => {}
            // The job runs even if this fails. That is noticed before anything is frozen.
            Placement::Cgroup(procs) => _ = nix::unistd::write(procs, b"0"),
            Placement::OwnSession => _ = nix::unistd::setsid()?,
        }
        if let Some(caller) = &caller {
            caller.become_them()?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(prepare) };
    command.spawn().map_err(|error| explain(Path::new(&launch.program), &error))
}

pub(crate) fn explain(program: &Path, error: &io::Error) -> LaunchError {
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

/// Blocks until a child ends. It is not reaped, so its id stays its own.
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

/// Whether a process with this name starts ranks. Those take badly to being stopped.
pub(crate) fn is_launcher(name: &str) -> bool {
    const LAUNCHERS: [&str; 11] = [
        "mpirun",
        "mpiexec",
        "orterun",
        "orted",
        "prterun",
        "prte",
        "prted",
        "hydra_pmi_proxy",
        "oshrun",
        "srun",
        "aprun",
    ];
    // Distributions add a suffix, as in `mpirun.openmpi`.
    name.split('.').next().is_some_and(|stem| LAUNCHERS.contains(&stem))
}

#[cfg(test)]
mod tests {
    use lockstep_model::JobId;
    use nix::sys::signal::Signal;

    use super::*;

    fn run(program: &str, args: &[&str]) -> Result<Exit, LaunchError> {
        let args = args.iter().map(OsString::from).collect();
        let (program, (flagged, inherited)) = (program.into(), Default::default());
        let launch = Launch { job: JobId(1), program, args, stdin: false, flagged, inherited };
        let mut child = spawn(&launch, Vec::new(), Placement::Here, None)?;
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

    #[test]
    fn launchers_are_known_with_a_suffix_too() {
        assert!(is_launcher("mpirun.openmpi") && is_launcher("hydra_pmi_proxy"));
        assert!(!is_launcher("mpirunner") && !is_launcher("lmp"));
    }
}
