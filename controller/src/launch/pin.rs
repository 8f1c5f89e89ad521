//! The wrapper that `mpirun` starts for each rank of a submitted job.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use lockstep_launcher::variables::NO_BINDING;
use lockstep_launcher::{CoreTable, RankIdentity, pin_rank};
use lockstep_model::{Allocation, Core};
use lockstep_text::terminal::say;

use super::job;

/// The hidden command of `lockstep` that calls [`pin`].
pub const PIN_COMMAND: &str = "pin";
/// A shell's exit code for a program that it cannot find.
pub const NOT_FOUND: u8 = 127;

/// The wrapper's command line, up to the program.
pub fn wrapper(table: Option<&CoreTable>) -> Result<Vec<OsString>> {
    let mut words = vec![std::env::current_exe()?.into(), PIN_COMMAND.into()];
    let arguments = table.into_iter().flat_map(CoreTable::to_arguments);
    words.extend(arguments.map(|part| format!("--cores={part}").into()));
    words.push("--".into());
    Ok(words)
}

/// Pins this rank to its cores, and executes `command`. It returns only if that fails.
pub fn pin(table: Option<&CoreTable>, command: &[OsString]) -> Result<ExitCode> {
    let allocation = job::allocation()?;
    if let Some(identity) = RankIdentity::own()
        && let Some(cores) = cores_of(identity, table, &allocation)
    {
        let cpus: Vec<usize> = cores.iter().flat_map(|core| &core.cpus).copied().collect();
        if let Err(warning) = pin_rank(identity.rank as usize, &cpus) {
            say(warning);
        }
    }
    let error = Command::new(&command[0]).args(&command[1..]).envs(NO_BINDING).exec();
    say(format_args!("cannot run {:?}: {error}", command[0]));
    Ok(NOT_FOUND.into())
}

/// A rank's cores: those in the table, or without a table the next ones of its node. `None` leaves
/// the rank with all the job's cores on this node.
fn cores_of<'a>(
    identity: RankIdentity,
    table: Option<&CoreTable>,
    allocation: &'a Allocation,
) -> Option<&'a [Core]> {
    let own = &allocation.shares.first()?.cores;
    match table {
        Some(table) => own.get(table.0.get(identity.rank as usize)?.clone()),
        None => {
            own.chunks(allocation.cores_per_rank.max(1) as usize).nth(identity.local_rank? as usize)
        }
    }
}
