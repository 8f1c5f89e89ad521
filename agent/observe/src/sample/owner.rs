//! Tells MPI's files from the program's, by why each was loaded.
//!
//! MPI's transports are many, and change with every release, so no list of names would do.

use std::collections::{BTreeSet, HashMap};

use crate::binary::Dependencies;

/// Who needs a file of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CodeOwner {
    Program,
    Mpi,
    /// Both do, as with libc.
    Shared,
    /// Someone loaded the file with `dlopen`, and nothing in it says who.
    Unlinked,
}

/// What a file is by its own contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileRole {
    /// The executable, or a library that calls MPI for it.
    Program,
    /// The MPI library, or one of its language bindings.
    Mpi,
    /// A library that calls `dlopen`.
    PluginHost,
    Other,
}

pub(super) struct LinkedFile<'a> {
    pub name: &'a str,
    pub role: FileRole,
    pub dependencies: &'a Dependencies,
}

/// The owner of each file.
///
/// The program owns what it needs other than through MPI. MPI owns what it needs, and the plug-ins
/// of its own libraries: a plug-in is linked to the library that loads it.
pub(super) fn owners(files: &[LinkedFile]) -> Vec<CodeOwner> {
    let mut by_name = HashMap::new();
    for (index, file) in files.iter().enumerate() {
        for name in file.dependencies.soname.as_deref().into_iter().chain([file.name]) {
            by_name.entry(name).or_insert(index);
        }
    }
    let find = |name: &String| by_name.get(name.as_str()).copied();
    let needs: Vec<Vec<usize>> =
        files.iter().map(|it| it.dependencies.needed.iter().filter_map(find).collect()).collect();
    let with_role = |role| (0..files.len()).filter(move |&index| files[index].role == role);
    // Adds the roots and all that they need, but never enters MPI from outside.
    let add = |set: &mut BTreeSet<usize>, mut roots: Vec<usize>| {
        while let Some(index) = roots.pop() {
            if set.insert(index) {
                roots.extend(needs[index].iter().filter(|&&it| files[it].role != FileRole::Mpi));
            }
        }
    };

    let (mut programs, mut mpis) = (BTreeSet::new(), BTreeSet::new());
    add(&mut programs, with_role(FileRole::Program).collect());
    let mut roots: Vec<usize> = with_role(FileRole::Mpi).collect();
    while !roots.is_empty() {
        add(&mut mpis, roots);
        let is_host = |index: &usize| {
            files[*index].role == FileRole::PluginHost
                && mpis.contains(index)
                && !programs.contains(index)
        };
        let unowned = (0..files.len()).filter(|it| !mpis.contains(it) && !programs.contains(it));
        roots = unowned.filter(|&index| needs[index].iter().any(is_host)).collect();
    }
    let owner = |index| match (programs.contains(&index), mpis.contains(&index)) {
        (true, true) => CodeOwner::Shared,
        (true, false) => CodeOwner::Program,
        (false, true) => CodeOwner::Mpi,
        (false, false) => CodeOwner::Unlinked,
    };
    (0..files.len()).map(owner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transport_belongs_to_mpi_whatever_its_name() {
        use CodeOwner::{Mpi, Program, Shared, Unlinked};
        let table = [
            ("app", FileRole::Program, "libmpi libblas libc", Program),
            ("libblas", FileRole::Other, "libc", Program),
            ("libc", FileRole::PluginHost, "", Shared),
            ("libmpi", FileRole::Mpi, "libcore libz libc", Mpi),
            ("libcore", FileRole::PluginHost, "libc", Mpi),
            ("libz", FileRole::Other, "libc", Mpi),
            ("network_plugin", FileRole::Other, "libcore libnetwork", Mpi),
            ("libnetwork", FileRole::PluginHost, "libc", Mpi),
            ("card_driver", FileRole::Other, "libnetwork", Mpi),
            ("python_zlib", FileRole::Other, "libz libc", Unlinked),
            ("overlinked_module", FileRole::Other, "libmpi libc", Unlinked),
        ];
        let dependencies = table.map(|(_, _, needed, _)| Dependencies {
            soname: None,
            needed: needed.split_whitespace().map(String::from).collect(),
        });
        let files: Vec<_> = (table.iter().zip(&dependencies))
            .map(|(&(name, role, ..), dependencies)| LinkedFile { name, role, dependencies })
            .collect();
        assert_eq!(owners(&files), table.map(|(.., owner)| owner));
    }
}
