//! Runs jobs as the user who typed `sudo lockstep ...`, with the environment that sudo removed.
//!
//! That environment is read from sudo's own `/proc/PID/environ`, which keeps even the variables that
//! the loader hides from a set-id program. It is passed to the user's job, and never used by us.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{env, fs};

use lockstep_sys::os;
use lockstep_sys::process::{Variables, stat_of};
use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, rlim_t, setrlimit};
use nix::sys::stat::{Mode, fstat, umask};
use nix::unistd::{self, Gid, Uid, User};
use procfs::process::{LimitValue, Process, Stat};

type EnvironmentMap = BTreeMap<OsString, OsString>;

/// The user who called sudo.
#[derive(Clone, Debug)]
pub struct Caller {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
    umask: Option<Mode>,
    /// The soft and hard resource limits to restore.
    limits: Vec<(Resource, [rlim_t; 2])>,
    /// The variables that the jobs get.
    pub environment: EnvironmentMap,
    /// Whether no sudo process was left to read, so that `environment` is sudo's cleaned one.
    pub has_lost_environment: bool,
}

impl Caller {
    /// `None` unless we are root because an ordinary user gave sudo a command that names this
    /// program. In a shell or a script that sudo started, every command is root's.
    pub fn of_this_process() -> Option<Self> {
        let id = |name| env::var(name).ok()?.parse::<u32>().ok();
        let uid = id("SUDO_UID").filter(|&uid| uid != 0 && unistd::geteuid().is_root())?;
        let own_name = env::args_os().next()?;
        if env::var_os("SUDO_COMMAND").is_some_and(|command| !names_program(&command, &own_name)) {
            return None;
        }
        let (sudo, shell) = sudo_and_its_parent().unzip();
        // Trust the groups and limits of sudo's parent only if it runs entirely as the caller.
        let shell = shell.and_then(|stat| os::status(stat.pid.cast_unsigned()));
        let shell = shell.filter(|it| [it.ruid, it.euid, it.suid] == [uid; 3]);
        let user = User::from_uid(uid.into()).ok().flatten();
        let gid = id("SUDO_GID").map(Gid::from_raw).or(user.as_ref().map(|user| user.gid))?;
        let listed = || unistd::getgrouplist(&CString::new(&*user.as_ref()?.name).ok()?, gid).ok();
        let held = shell.as_ref().map(|it| it.groups.iter().map(|&id| Gid::from_raw(id)).collect());
        let original = sudo.as_ref().and_then(environment_before);
        let caller = Self {
            uid: uid.into(),
            gid,
            groups: held.or_else(listed).unwrap_or_else(|| vec![gid]),
            umask: shell.as_ref().and_then(|it| it.umask).map(Mode::from_bits_truncate),
            limits: shell.iter().flat_map(|it| higher_limits(it.pid)).collect(),
            has_lost_environment: original.is_none(),
            environment: original.unwrap_or_else(|| environment_after(user.as_ref())),
        };
        if let Some(sudo) = sudo {
            caller.take_new_terminal(&sudo);
        }
        Some(caller)
    }

    /// Gives the caller the pseudo-terminal that sudo made. While root owns it, the job cannot open
    /// `/dev/stderr`.
    fn take_new_terminal(&self, sudo: &Stat) {
        let own = stat_of(std::process::id().cast_signed()).map(|stat| stat.tty_nr);
        let Some(new) = own.filter(|&own| own != sudo.tty_nr) else { return };
        for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
            if stream.is_terminal() && fstat(stream).is_ok_and(|it| it.st_rdev == new as u64) {
                // If this fails, the descriptors that the job inherits still work.
                let _ = unistd::fchown(stream, Some(self.uid), None);
            }
        }
    }

    /// Drops root for good, and becomes the caller. Makes only system calls, so it is safe after `fork`.
    pub(crate) fn switch_user(&self) -> io::Result<()> {
        for &(resource, [soft, hard]) in &self.limits {
            // A container can forbid raising a hard limit.
            let _ = setrlimit(resource, soft, hard);
        }
        if let Some(mask) = self.umask {
            umask(mask);
        }
        unistd::setgroups(&self.groups)?;
        unistd::setgid(self.gid)?;
        Ok(unistd::setuid(self.uid)?)
    }

    /// Runs `work` on a thread that opens and creates files as the caller.
    pub fn with_their_files<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let as_caller = || {
            // SAFETY: the list outlives the call. libc's wrapper would change every thread.
            let status = unsafe {
                libc::syscall(libc::SYS_setgroups, self.groups.len(), self.groups.as_ptr())
            };
            Errno::result(status)?;
            unistd::setfsgid(self.gid);
            unistd::setfsuid(self.uid);
            if let Some(mask) = self.umask {
                // All threads share one umask, so detach this thread's first.
                nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS)?;
                umask(mask);
            }
            Ok(work())
        };
        let outcome = std::thread::scope(|scope| scope.spawn(as_caller).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// Whether a word of sudo's command is this program.
fn names_program(command: &OsStr, program: &OsStr) -> bool {
    let mut words = command.as_bytes().split(u8::is_ascii_whitespace);
    words.any(|word| {
        let name = Path::new(OsStr::from_bytes(word)).file_name();
        !word.contains(&b'=') && name == Path::new(program).file_name()
    })
}

/// Finds our sudo ancestor and its parent. With a pseudo-terminal, sudo is two processes, and this
/// returns the older.
fn sudo_and_its_parent() -> Option<(Stat, Stat)> {
    let is_sudo = |stat: &Stat| ["sudo", "sudo-rs"].contains(&&*stat.comm);
    let own = stat_of(std::process::id().cast_signed());
    let ancestors = std::iter::successors(own, |child| stat_of(child.ppid));
    let sudo = ancestors.skip_while(|stat| !is_sudo(stat)).take_while(is_sudo).last()?;
    stat_of(sudo.ppid).map(|parent| (sudo, parent))
}

/// The environment that sudo was started with, plus any `NAME=VALUE` on sudo's command line.
fn environment_before(sudo: &Stat) -> Option<EnvironmentMap> {
    let mut environment: EnvironmentMap = Variables::of(sudo.pid.cast_unsigned()).all().collect();
    let line = fs::read(format!("/proc/{}/cmdline", sudo.pid)).ok()?;
    let is_set_there = |(name, _): &(OsString, OsString)| {
        let mut words = line.split(|&byte| byte == 0 || byte == b' ');
        let own_name = env::args_os().next().unwrap_or_default();
        let mut before_us =
            words.by_ref().take_while(|it| !names_program(OsStr::from_bytes(it), &own_name));
        before_us
            .any(|word| word.strip_prefix(name.as_bytes()).is_some_and(|it| it.starts_with(b"=")))
    };
    let is_readable = !environment.is_empty();
    environment.extend(env::vars_os().filter(is_set_there));
    is_readable.then_some(environment)
}

/// Our own environment, with the caller's name and home directory in place of root's.
fn environment_after(user: Option<&User>) -> EnvironmentMap {
    let is_kept = |name: &OsString| !name.as_bytes().starts_with(b"SUDO_") && name != "MAIL";
    let mut environment: EnvironmentMap =
        env::vars_os().filter(|(name, _)| is_kept(name)).collect();
    if let Some(User { name, dir, .. }) = user {
        environment.insert("HOME".into(), dir.into());
        environment.extend(["USER", "LOGNAME"].map(|variable| (variable.into(), name.into())));
    }
    environment
}

/// The resource limits that matter to MPI programs and are higher for `pid` than for us. Sudo
/// lowers them through `pam_limits`.
fn higher_limits(pid: i32) -> Vec<(Resource, [rlim_t; 2])> {
    let Ok(limits) = Process::new(pid).and_then(|it| it.limits()) else { return Vec::new() };
    let number = |value| if let LimitValue::Value(it) = value { it } else { RLIM_INFINITY };
    let theirs = [
        (Resource::RLIMIT_STACK, limits.max_stack_size),
        (Resource::RLIMIT_MEMLOCK, limits.max_locked_memory),
        (Resource::RLIMIT_NOFILE, limits.max_open_files),
        (Resource::RLIMIT_CORE, limits.max_core_file_size),
    ];
    (theirs.into_iter())
        .map(|(resource, it)| (resource, [it.soft_limit, it.hard_limit].map(number)))
        .filter(|&(resource, [soft, _])| getrlimit(resource).is_ok_and(|(ours, _)| soft > ours))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_or_a_script_under_sudo_is_roots_own() {
        let is_ours = |command: &str| names_program(command.as_ref(), "./lockstep".as_ref());
        assert!(is_ours("/usr/bin/lockstep run app") && is_ours("/bin/timeout 9 lockstep run app"));
        assert!(!is_ours("/bin/bash") && !is_ours("/bin/env DIR=/opt/lockstep ./lockstep.sh"));
    }
}
