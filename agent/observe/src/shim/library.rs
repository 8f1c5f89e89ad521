//! Finds the PMPI library's file, or unpacks the copy that is embedded in this program.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, process};

use lockstep_abi::shim::FILE_NAME;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;

/// The embedded copy of the library. It is empty in a debug build; see `build.rs`.
const EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pmpi.so"));

/// The path to put in `LD_PRELOAD`: the library beside this program, or where a package installs
/// it, or else an unpacked copy.
pub fn locate() -> io::Result<PathBuf> {
    let program = env::current_exe()?;
    let directory = program.parent().unwrap_or(Path::new("/"));
    let places = [directory.join(FILE_NAME), directory.join("../lib/lockstep").join(FILE_NAME)];
    let installed = match places.into_iter().find_map(|path| path.canonicalize().ok()) {
        Some(path) => preloadable(path),
        None => Err(io::Error::other(format!("{FILE_NAME} is not in {}", directory.display()))),
    };
    if EMBEDDED.is_empty() {
        return installed;
    }
    installed.or_else(|_| unpack_in_any(EMBEDDED, &caches()))
}

fn preloadable(path: PathBuf) -> io::Result<PathBuf> {
    if path.to_string_lossy().contains([' ', ':']) {
        let path = path.display();
        return Err(io::Error::other(format!(
            "LD_PRELOAD cannot name {path}: it has a space or a colon"
        )));
    }
    Ok(path)
}

/// The directories to unpack in, best first. A user's home comes first, since ranks on other
/// machines can often see it. Root's home comes last, since the users whose jobs root runs cannot
/// read it.
fn caches() -> Vec<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let cache = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    let temporary = env::temp_dir().join(format!("lockstep-{}", geteuid()));
    let mut caches = Vec::from_iter(cache.map(|cache| cache.join("lockstep")));
    caches.insert(if geteuid().is_root() { 0 } else { caches.len() }, temporary);
    caches
}

fn unpack_in_any(library: &[u8], caches: &[PathBuf]) -> io::Result<PathBuf> {
    let mut causes = Vec::new();
    for cache in caches {
        match unpack(library, cache) {
            Ok(path) => return Ok(path),
            Err(error) => causes.push(format!("in {}: {error}", cache.display())),
        }
    }
    Err(io::Error::other(format!("cannot unpack {FILE_NAME} {}", causes.join("; nor "))))
}

/// Each build gets its own directory, so an upgrade never changes a running job's library.
fn unpack(library: &[u8], cache: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    let directory = cache.join(format!("pmpi-{:016x}", hasher.finish()));
    // Check before creating the directory too, so that root under `sudo -E` creates nothing in a
    // user's home.
    directory.ancestors().find(|it| it.exists()).map(trusted).transpose()?;
    DirBuilder::new().recursive(true).mode(0o755).create(&directory)?;
    let directory = trusted(&directory)?;
    if statvfs(&directory)?.flags().contains(FsFlags::ST_NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }

    let path = preloadable(directory.join(FILE_NAME))?;
    if !fs::read(&path).is_ok_and(|found| found == library) {
        let draft = directory.join(format!(
            "draft-{}-{}",
            process::id(),
            lockstep_sys::clock::monotonic_ns()
        ));
        let mut file = File::options().write(true).create_new(true).mode(0o644).open(&draft)?;
        let written = file.write_all(library).and_then(|()| file.sync_all());
        written.and_then(|()| fs::rename(&draft, &path)).inspect_err(|_| {
            let _ = fs::remove_file(&draft);
        })?;
    }
    if geteuid().is_root() {
        // Other users' ranks must be able to load the file, whatever root's umask is.
        for open in path.ancestors().take(3) {
            fs::set_permissions(open, fs::Permissions::from_mode(0o755))?;
        }
    }
    Ok(path)
}

/// The directory's real path. Fails if another user could replace something on that path, and so
/// make this user run their code.
fn trusted(directory: &Path) -> io::Result<PathBuf> {
    let real = directory.canonicalize()?;
    for step in real.ancestors() {
        let metadata = step.metadata()?;
        let is_ours = [0, geteuid().as_raw()].contains(&metadata.uid());
        let is_open = metadata.mode() & 0o022 != 0 && metadata.mode() & libc::S_ISVTX == 0;
        if !is_ours || is_open {
            return Err(io::Error::other(format!("other users can change {}", step.display())));
        }
    }
    Ok(real)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn directory(parent: &Path, name: &str, mode: u32) -> PathBuf {
        let path = parent.join(name);
        fs::create_dir(&path).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        path
    }

    #[test]
    fn a_damaged_copy_is_replaced_and_another_build_is_left_alone() {
        let scratch = tempfile::tempdir().unwrap();
        let cache = directory(scratch.path(), "home", 0o700).join("cache");
        let old = unpack(b"old", &cache).unwrap();
        let new = unpack(b"new", &cache).unwrap();
        fs::write(&new, "torn").unwrap();
        assert_eq!(unpack(b"new", &cache).unwrap(), new);
        assert_eq!([old, new].map(|path| fs::read(path).unwrap()), [b"old", b"new"]);
    }

    #[test]
    fn an_unfit_directory_is_passed_over_with_its_reason() {
        let scratch = tempfile::tempdir().unwrap();
        let caches = [("open", 0o777), ("a space", 0o700), ("good", 0o700)]
            .map(|(name, mode)| directory(scratch.path(), name, mode).join("cache"));
        let error = unpack_in_any(b"x", &caches[..2]).unwrap_err().to_string();
        assert!(
            error.contains("other users can change") && error.contains("a space or"),
            "{error}"
        );
        assert!(!caches[0].exists());
        assert!(unpack_in_any(b"x", &caches).unwrap().to_string_lossy().contains("/good/"));
    }
}
