//! Generates man pages and shell completions from a program's clap definition, and checks the
//! documentation's example commands against that definition.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs, io};

use clap::Command;
use clap_complete::Shell;
use lockstep_config::choosing_flags;

/// A program that is given this argument and a `share` directory should call [`write()`].
pub const ARGUMENT: &str = "--write-manuals";

/// A program that is given this argument first should call [`check`].
pub const CHECK_ARGUMENT: &str = "--check-usage";

/// Parses `words` as the program's command line, and runs nothing. Exits if they are not valid.
pub fn check(command: Command, words: impl IntoIterator<Item = OsString>) -> ExitCode {
    command.args(choosing_flags()).get_matches_from(words);
    ExitCode::SUCCESS
}

/// Writes the man pages and completions below the directory given as the process's second argument.
pub fn write(command: Command) -> ExitCode {
    let share = env::args_os().nth(2).ok_or(io::Error::other("no directory is named"));
    match share.and_then(|share| write_in(command.args(choosing_flags()), share.as_ref())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("cannot write the manuals: {error}");
            ExitCode::FAILURE
        }
    }
}

fn write_in(command: Command, share: &Path) -> io::Result<()> {
    let directory = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(command.clone(), directory("man/man1")?)?;
    let name = command.get_name();
    for (shell, place, file) in [
        (Shell::Bash, "bash-completion/completions", name.into()),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
        (Shell::Zsh, "zsh/site-functions", format!("_{name}")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command.clone(), name, &mut script);
        fs::write(directory(place)?.join(file), script)?;
    }
    Ok(())
}
