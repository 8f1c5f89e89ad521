//! A job's files on a node: those that describe it, and its temporary directory.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{
    DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink,
};
use std::path::{Path, PathBuf};

use lockstep_sys::{host_name, random};
use nix::unistd::geteuid;

use super::environment;
use super::environment::RSH_AGENT_NAME;
use super::job_spec::JobSpec;

pub(super) fn make(JobSpec { request, directory, scratch, .. }: &JobSpec) -> io::Result<()> {
    let failed = |verb: &str, path: &Path, error| {
        io::Error::other(format!("cannot {verb} {path:?}: {error}"))
    };
    let mut files = environment::files(&request.allocation, &host_name()).to_vec();
    if let Some(launch) = &request.script.launch {
        files.push((environment::LAUNCH_FILE, serde_json::to_string(launch)?));
    }
    for (name, text) in files {
        let path = directory.join(name);
        let written = fs::write(&path, text)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)));
        written.map_err(|error| failed("write", &path, error))?;
    }
    symlink(request.script.lockstep.path(), directory.join(RSH_AGENT_NAME))
        .map_err(|error| failed("write in", directory, error))?;
    make_scratch(scratch, request.user.uid).map_err(|error| failed("make", scratch, error))
}

fn make_scratch(path: &Path, uid: u32) -> io::Result<()> {
    // The directory exists already if nodes share `/tmp`. Accept it unless it is a symbolic link or
    // another user's, either of which could be an attack.
    let is_job_directory = |it: fs::Metadata| it.is_dir() && [0, uid].contains(&it.uid());
    match DirBuilder::new().mode(0o700).create(path) {
        Err(_) if fs::symlink_metadata(path).is_ok_and(is_job_directory) => Ok(()),
        made => made.and_then(|()| lchown(path, Some(uid), None)),
    }
}

/// Removes as much as it can of a tree that a user has filled.
///
/// `remove_dir_all` takes a stack frame and a descriptor for each level, and enters mounts. Here
/// each directory is moved to the top before it is emptied: depth then costs nothing, and the
/// kernel refuses to move a mount point.
pub(super) fn remove_scratch(path: &Path) {
    if !fs::remove_dir(path).is_err_and(|error| error.kind() == ErrorKind::DirectoryNotEmpty) {
        return;
    }
    let Ok(top) = open_directory(path) else { return };
    let mut moved = empty_into(&top, &top);
    while let Some(next) = moved.pop() {
        moved.extend(open_directory(&next).iter().flat_map(|it| empty_into(it, &top)));
        let _ = fs::remove_dir(next);
    }
    let _ = fs::remove_dir(path);
}

fn open_directory(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)
}

/// Removes a directory's files, and moves its directories to `top`. Returns their new paths.
fn empty_into(directory: &File, top: &File) -> Vec<PathBuf> {
    // Paths go through the descriptors, so that the user cannot swap in a symbolic link.
    let path_of = |file: &File| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let entries = fs::read_dir(path_of(directory)).into_iter().flatten().flatten();
    let is_directory = |error: io::Error| error.kind() == ErrorKind::IsADirectory;
    let children: Vec<PathBuf> = (entries.map(|entry| entry.path()))
        .filter(|path| fs::remove_file(path).is_err_and(is_directory))
        .collect();
    let hoist = |child: PathBuf| {
        // Only root can move and empty a directory that is read-only.
        if !geteuid().is_root() {
            let _ = fs::set_permissions(&child, Permissions::from_mode(0o700));
        }
        let place = path_of(top).join(format!("{:x}", random()));
        fs::rename(child, &place).ok().map(|()| place)
    };
    children.into_iter().filter_map(hoist).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_neither_taken_for_the_temporary_directory_nor_followed() {
        let root = tempfile::tempdir().unwrap();
        let [kept, link, scratch] = ["kept", "link", "scratch"].map(|it| root.path().join(it));
        fs::create_dir(&kept).unwrap();
        fs::write(kept.join("file"), "").unwrap();
        symlink(&kept, &link).unwrap();
        assert!(make_scratch(&link, geteuid().as_raw()).is_err());
        remove_scratch(&link);

        make_scratch(&scratch, geteuid().as_raw()).unwrap();
        fs::create_dir_all(scratch.join("a/b")).unwrap();
        symlink(&kept, scratch.join("a/b/link")).unwrap();
        fs::set_permissions(scratch.join("a/b"), Permissions::from_mode(0o500)).unwrap();
        remove_scratch(&scratch);
        assert!(!scratch.exists() && kept.join("file").exists());
    }
}
