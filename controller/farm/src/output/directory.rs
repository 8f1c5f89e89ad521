//! The output directory, which has MPIScheduler's layout, and the locks on it.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

/// How long a farm that was just killed may take to release its lock.
const FARM_EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the workers of a killed farm may take to end its tasks.
const WORKER_EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// The suffixes of a task's log files: standard output, then standard error.
const LOG_SUFFIXES: [&str; 2] = ["_out.txt", "_err.txt"];

/// The output directory. Its path is absolute, and the same on every node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outdir(PathBuf);

impl Outdir {
    pub fn create(path: &Path) -> Result<Self> {
        let create = || {
            let outdir = Self(std::path::absolute(path)?);
            fs::create_dir_all(outdir.running())?;
            fs::create_dir_all(outdir.join("per_job_logs"))?;
            io::Result::Ok(outdir)
        };
        create().with_context(|| format!("cannot use {} as the output directory", path.display()))
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn running(&self) -> PathBuf {
        self.join("running_jobs")
    }

    pub fn logs(&self, id: &str) -> [PathBuf; 2] {
        LOG_SUFFIXES.map(|suffix| self.join(&format!("per_job_logs/{id}{suffix}")))
    }

    /// Renames the logs of a task's earlier run to `ID_out.txt.1` and so on, unless they are empty.
    pub fn set_logs_aside(&self, id: &str) -> Result<()> {
        let logs = self.logs(id);
        if !logs.iter().any(|log| fs::metadata(log).is_ok_and(|it| it.is_file() && it.len() > 0)) {
            return Ok(());
        }
        let numbered = |run: u32| logs.clone().map(|log| log.with_added_extension(run.to_string()));
        let free = (1..).map(numbered).find(|paths| !paths.iter().any(|path| path.exists()));
        for (log, aside) in logs.iter().zip(free.iter().flatten()).filter(|(log, _)| log.is_file())
        {
            fs::rename(log, aside).with_context(|| cannot_write(aside))?;
        }
        Ok(())
    }

    pub fn running_logs(&self, id: &str) -> [PathBuf; 2] {
        LOG_SUFFIXES.map(|suffix| self.running().join(format!("{id}{suffix}")))
    }

    /// The path of a temporary file in `running_jobs`. It cannot collide with a task's files,
    /// because no task id starts with `#`.
    pub fn scratch(&self, name: impl std::fmt::Display) -> PathBuf {
        self.running().join(format!("#{name}"))
    }

    /// Locks the directory against other farms until the returned file is dropped. Waits for the
    /// workers of a killed farm, and removes the files that they left.
    pub fn claim(&self) -> Result<File> {
        let path = self.join(".lock");
        let lock = File::create(&path).with_context(|| cannot_write(&path))?;
        ensure!(
            lock_within(&lock, FARM_EXIT_TIMEOUT),
            "another farm is running in {}",
            self.0.display()
        );
        ensure!(
            lock_within(&File::open(self.running())?, WORKER_EXIT_TIMEOUT),
            "tasks of an earlier farm are still running in {}",
            self.0.display()
        );
        for entry in fs::read_dir(self.running())? {
            let path = entry?.path();
            fs::remove_file(&path).with_context(|| cannot_write(&path))?;
        }
        Ok(lock)
    }

    /// Takes a worker's shared lock, which makes the next farm wait until the returned file is
    /// dropped.
    pub fn share(&self) -> Result<File> {
        let directory = File::open(self.running()).with_context(|| {
            format!("its worker cannot open the output directory {}", self.0.display())
        })?;
        // Carry on if locking fails: some cluster file systems have no `flock`.
        let _ = directory.try_lock_shared();
        Ok(directory)
    }
}

fn lock_within(file: &File, timeout: Duration) -> bool {
    let deadline = Instant::now() + timeout;
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() > deadline {
            return false;
        }
        sleep(Duration::from_millis(10));
    }
    true
}

/// Opens a task's log for appending, so that its ranks do not overwrite each other. A retry starts
/// with a line that numbers the attempt.
pub fn open_log(path: &Path, attempt: u32) -> Result<File> {
    let open = || {
        let mut file = File::options().append(true).create(true).open(path)?;
        if attempt > 1 {
            writeln!(file, "lockstep: attempt {attempt}")?;
        }
        io::Result::Ok(file)
    };
    open().with_context(|| cannot_write(path))
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Replaces a file atomically: a reader, or the run after a kill, finds either the old contents or
/// all of the new.
pub fn replace(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let draft = path.with_added_extension("new");
    let write = || {
        let mut file = BufWriter::new(File::create(&draft)?);
        fill(&mut file)?;
        file.flush()?;
        fs::rename(&draft, path)
    };
    let written = write();
    if written.is_err() {
        let _ = fs::remove_file(&draft);
    }
    written.with_context(|| cannot_write(path))
}
