//! The scheduler's statistics for one thread, from `/proc/PID/task/TID/schedstat`.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// A thread's totals since it started. They can lag by up to one scheduler tick.
pub struct Schedstat {
    /// Time on a CPU.
    pub running_ns: u64,
    /// Time in the run queue: the thread could run and had no CPU.
    pub queued_ns: u64,
    /// How many times the thread has been given a CPU.
    pub dispatches: u64,
}

/// A thread's file, kept open so that each reading takes one system call.
pub struct SchedstatFile(Option<File>);

impl SchedstatFile {
    /// If the file cannot be opened, every reading is `None`.
    pub fn open(pid: u32, tid: u32) -> Self {
        Self(File::open(format!("/proc/{pid}/task/{tid}/schedstat")).ok())
    }

    /// `None` if the thread has exited, or the kernel keeps no such statistics.
    pub fn read(&self) -> Option<Schedstat> {
        let mut text = [0; 80];
        let length = self.0.as_ref()?.read_at(&mut text, 0).ok()?;
        let mut fields = str::from_utf8(&text[..length]).ok()?.split_whitespace();
        let mut field = || fields.next()?.parse().ok();
        let stat = Schedstat { running_ns: field()?, queued_ns: field()?, dispatches: field()? };
        (stat.running_ns > 0).then_some(stat)
    }
}
