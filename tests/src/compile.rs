//! Builds the test programs on demand, and keeps them between runs.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::unistd::{AccessFlags, access};

use crate::command::Cmd;
use crate::host;
use crate::rig::Rig;

/// The path of a file in `tests/programs`.
fn source_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(name)
}

/// The cache of built programs. It is beside the test binary, which is `PROFILE/deps/e2e-HASH`.
fn cache_dir() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("../test-programs"))
}

impl Rig {
    /// Copies a file from `tests/programs` into the scratch directory.
    pub fn copy_source(&self, name: &str) -> Result<String> {
        fs::copy(source_path(name), self.path(name))?;
        Ok(name.into())
    }

    /// Builds a file from `tests/programs` into the scratch directory, and returns its path.
    pub fn compile(&self, compiler: Cmd, source: &str, flags: &[&str]) -> Result<String> {
        let stem = source.split('.').next().unwrap_or(source);
        let command = compiler.arg("-O1").arg(source_path(source).display()).args(flags);
        let key = format!("{stem}-{:016x}", fingerprint(&command, source)?);
        let built = self.path(&key).join(stem);
        if !built.exists() {
            fs::create_dir_all(self.path(&key))?;
            let cached = cache_dir()?.join(key);
            if fs::copy(&cached, &built).is_err() {
                self.run(&command.arg("-o").arg(built.display()))?.succeeded()?;
                keep(&built, &cached)?;
            }
        }
        Ok(built.display().to_string())
    }

    /// Builds a program that does not use MPI.
    pub fn compile_plain(&self, source: &str, flags: &[&str]) -> Result<String> {
        host::need_program("cc")?;
        self.compile(crate::cmd!["cc"], source, flags)
    }
}

/// The cache key of a build: a hash of the source, the command and the compiler's modification
/// time.
fn fingerprint(command: &Cmd, source: &str) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    (command, fs::read(source_path(source))?, fs::read(source_path("ledger.h"))?).hash(&mut hasher);
    if let Some(compiler) = command.0.iter().find(|word| word.starts_with('/')) {
        fs::metadata(compiler)?.mtime().hash(&mut hasher);
    }
    Ok(hasher.finish())
}

/// Caches a built program, unless the build directory is read-only, as it is in a virtual machine.
fn keep(built: &Path, cached: &Path) -> Result<()> {
    let dir = cache_dir()?;
    if fs::create_dir_all(&dir).is_ok() && access(&dir, AccessFlags::W_OK).is_ok() {
        let draft = cached.with_extension(std::process::id().to_string());
        fs::copy(built, &draft)?;
        fs::rename(draft, cached)?;
    }
    Ok(())
}
