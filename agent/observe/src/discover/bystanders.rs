//! Finds the processes that a link for all of a library's processes would trap, and must not.

use std::fs;

use lockstep_abi::shim;
use lockstep_sys::process::has_traced_thread;

use super::ownership::Ownership;
use super::scan::OwnedProcess;
use crate::binary::FileVersion;
use crate::binary::mapping::Mapping;

/// Why a process that maps the library must have no probes. The more pressing reason is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Bystander {
    /// It is not ours, has opted out, or counts its own calls.
    Unprobed,
    /// A debugger would mistake the probes for the library's code.
    Traced,
}

/// The most pressing reason among the processes `pids`, or among all if that is `None`.
///
/// A file has another device number in each overlay mount, and is still one file to uprobes. So any
/// file with the library's inode number counts as the library.
pub(crate) fn find_bystander(
    pids: Option<Vec<u32>>,
    (inode, version): (u64, FileVersion),
    ownership: &Ownership,
) -> Option<Bystander> {
    let all = || {
        let processes = procfs::process::all_processes().into_iter().flatten().flatten();
        processes.map(|process| process.pid.cast_unsigned()).collect()
    };
    let reason = |pid: u32| {
        let mappings = Mapping::all(pid).ok()?;
        let library = mappings.iter().find(|mapping| mapping.file.1 == inode)?;
        if has_traced_thread(pid) {
            return Some(Bystander::Traced);
        }
        // A mapping that has gone since the list was read was the loader's first, rough one.
        let is_other_file =
            || fs::metadata(library.path(pid)).is_ok_and(|it| FileVersion::of(&it) != version);
        let is_unprobed = OwnedProcess::of(pid, ownership).is_none_or(|owned| owned.opts_out)
            || mappings.iter().any(|mapping| mapping.name.starts_with(shim::FILE_NAME))
            || is_other_file();
        // A process that has just exited looks like one that is not ours.
        let is_alive = || Mapping::all(pid).is_ok_and(|mappings| !mappings.is_empty());
        (is_unprobed && is_alive()).then_some(Bystander::Unprobed)
    };
    pids.unwrap_or_else(all).into_iter().filter_map(reason).max()
}
