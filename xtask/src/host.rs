//! Where things are on this machine.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};

/// The root of the checkout.
pub fn repository() -> PathBuf {
    // Prefer the value at run time, which stays right when a checkout is moved along with its
    // build.
    let xtask = env::var_os("CARGO_MANIFEST_DIR");
    let mut root = PathBuf::from(xtask.unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into()));
    root.pop();
    root
}

/// The user's home directory.
pub fn home() -> Result<PathBuf> {
    env::home_dir().context("cannot find the home directory: set HOME")
}

/// The user's cache of tools and downloads, which all checkouts share.
pub fn cache() -> Result<PathBuf> {
    let base = match env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(base) if base.is_absolute() => base,
        _ => home()?.join(".cache"),
    };
    let cache = base.join("lockstep");
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    Ok(cache)
}

/// Finds a program on `PATH`.
pub fn which(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    env::split_paths(&path).map(|directory| directory.join(program)).find(|file| file.is_file())
}

/// A directory in the cache. On first use `fill` creates its contents, which appear atomically.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let directory = cache()?.join(name);
    if !directory.exists() {
        let draft = tempfile::tempdir_in(cache()?)?;
        fill(draft.path())?;
        // Another checkout may have created the directory meanwhile.
        if let Err(error) = fs::rename(&draft, &directory)
            && !directory.exists()
        {
            return Err(error).with_context(|| format!("cannot create {}", directory.display()));
        }
    }
    Ok(directory)
}
