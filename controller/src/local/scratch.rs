//! A temporary directory for each job of a `corun`. Launchers that start together race to make a
//! shared one.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use lockstep_launcher::job_environment::SCRATCH;
use tempfile::TempDir;

/// Dropping it removes what the launchers have left. A file of the job's own keeps the directory.
pub struct JobScratch {
    directory: PathBuf,
    launchers: Option<TempDir>,
    /// A user who sets `TMPDIR` may look for the jobs' files there afterwards.
    keeps_tmpdir: bool,
}

impl JobScratch {
    /// Makes the directory in the user's `TMPDIR`.
    pub fn new(tmpdir: Option<&Path>) -> io::Result<Self> {
        let mut private = tempfile::Builder::new();
        private.prefix("job-").permissions(fs::Permissions::from_mode(0o700));
        let directory = private.tempdir_in(tmpdir.unwrap_or("/tmp".as_ref()))?;
        let launchers = Some(TempDir::with_prefix_in("", &directory)?);
        Ok(Self { directory: directory.keep(), launchers, keeps_tmpdir: tmpdir.is_some() })
    }

    pub fn variables(&self) -> Vec<(OsString, OsString)> {
        let for_launchers =
            self.launchers.iter().flat_map(|it| SCRATCH.map(|name| (name, it.path())));
        let for_all = (!self.keeps_tmpdir).then_some(("TMPDIR", &*self.directory));
        for_launchers.chain(for_all).map(|(name, path)| (name.into(), path.into())).collect()
    }
}

impl Drop for JobScratch {
    fn drop(&mut self) {
        self.launchers = None;
        let _ = fs::remove_dir(&self.directory);
    }
}
