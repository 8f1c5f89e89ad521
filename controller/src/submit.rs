//! What a submitted job takes from the process that submits it: its environment and limits, and the
//! place for its output.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use lockstep_model::{Limits, Logs, OsText, RankLaunch, Script};
use lockstep_text::terminal::say;
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, access};

/// Where the output of a job in `directory` goes, given the user's `-o` and `-e` patterns.
pub fn logs(directory: &Path, output: Option<&Path>, error: Option<&Path>) -> Result<Logs> {
    let base = literal_pattern(directory);
    let path = match output {
        Some(pattern) => base.join(pattern),
        None if access(directory, AccessFlags::W_OK).is_ok() => base.join("lockstep-%j.out"),
        None => {
            // A random name, so that no other user can put a symbolic link there first.
            let made = tempfile::Builder::new().prefix("lockstep-").suffix(".out").tempfile();
            let path = made
                .and_then(|file| Ok(file.keep()?.1))
                .context("cannot make a file for the output; give -o FILE")?;
            say(format_args!(
                "you cannot write in {}, so the output goes to {}",
                directory.display(),
                path.display()
            ));
            literal_pattern(&path)
        }
    };
    let error = error.map(|pattern| base.join(pattern).into());
    Ok(Logs { output: path.into(), error, private: output.is_none() })
}

/// Doubles each `%`, so that a `%j` in the path is not expanded to the job id.
fn literal_pattern(path: &Path) -> PathBuf {
    let parts: Vec<_> = path.as_os_str().as_encoded_bytes().split(|&byte| byte == b'%').collect();
    OsString::from_vec(parts.join(&b"%%"[..])).into()
}

/// The script that runs `command` in `directory`, with this process's variables, umask and limits.
pub fn script(
    command: &[OsString],
    directory: &Path,
    launch: Option<RankLaunch>,
) -> Result<Script> {
    let lockstep = std::env::current_exe().context("cannot tell where this program is")?;
    // The umask can be read only by setting it.
    let mask = umask(Mode::S_IRWXO);
    umask(mask);
    let soft = |resource| getrlimit(resource).ok().map(|(soft, _)| soft);
    let inherited = std::env::vars_os().filter(|(name, _)| name != "PWD");
    let environment = inherited.chain([("PWD".into(), directory.into())]);
    Ok(Script {
        command: command.iter().cloned().map(OsText).collect(),
        directory: directory.into(),
        environment: environment.map(|(name, value)| (OsText(name), OsText(value))).collect(),
        umask: mask.bits(),
        limits: Limits {
            stack_bytes: soft(Resource::RLIMIT_STACK),
            open_files: soft(Resource::RLIMIT_NOFILE),
            core_bytes: soft(Resource::RLIMIT_CORE),
        },
        lockstep: lockstep.into(),
        predates_upgrade: false,
        launch,
    })
}
