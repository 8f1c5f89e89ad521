//! Runs single commands as root. Builds never run as root, so that they leave no root-owned files.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::OnceLock;

use nix::unistd::geteuid;

use crate::shell::{RunCommand, step};

/// Whether this process is root or can use sudo. The first call may ask for a password.
pub fn is_available(purpose: &str) -> bool {
    static SUDO_WORKS: OnceLock<bool> = OnceLock::new();
    geteuid().is_root()
        || *SUDO_WORKS.get_or_init(|| {
            step(format!("Asking sudo for root, {purpose}"));
            Command::new("sudo").arg("true").run().inspect_err(|why| eprintln!("{why:#}")).is_ok()
        })
}

/// `command` set up to run as root, keeping its directory, its own variables and the caller's
/// search paths.
pub fn elevate(command: Command) -> Command {
    if geteuid().is_root() { command } else { through_sudo(&command) }
}

fn through_sudo(command: &Command) -> Command {
    let assignment = |name: &OsStr, value: &OsStr| [name, value].join(OsStr::new("="));
    let mut sudo = Command::new("sudo");
    sudo.arg("env");
    for name in ["PATH", "LD_LIBRARY_PATH"] {
        sudo.args(std::env::var_os(name).map(|value| assignment(name.as_ref(), &value)));
    }
    sudo.args(command.get_envs().filter_map(|(name, value)| Some(assignment(name, value?))));
    sudo.arg(command.get_program()).args(command.get_args());
    if let Some(directory) = command.get_current_dir() {
        sudo.current_dir(directory);
    }
    sudo
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_set_after_sudo_has_cleared_them() {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", "echo \"$WORDS in $(pwd)\""]).env("WORDS", "a b").current_dir("/");
        let sudo = through_sudo(&command);

        let mut cleared = Command::new("env");
        cleared.arg("-i").args(sudo.get_args()).current_dir(sudo.get_current_dir().unwrap());
        assert_eq!(cleared.read().unwrap(), "a b in /");
    }
}
