//! The scheduler's account of one thread, from a file that is kept open.

use std::fs::File;
use std::os::unix::fs::FileExt;

pub(crate) struct Scheduling {
    pub running_ns: u64,
    pub queued_ns: u64,
    /// How many times it has been given a CPU.
    pub dispatches: u64,
}

pub(crate) struct Statistics(Option<File>);

impl Statistics {
    pub fn open(pid: u32, tid: u32) -> Self {
        Self(File::open(format!("/proc/{pid}/task/{tid}/schedstat")).ok())
    }

    /// `None` if the thread has gone, or the kernel keeps no such account.
    pub fn read(&self) -> Option<Scheduling> {
        let mut text = [0; 80];
        let length = self.0.as_ref()?.read_at(&mut text, 0).ok()?;
        let mut fields = str::from_utf8(&text[..length]).ok()?.split_whitespace();
        let mut field = || fields.next()?.parse().ok();
        let scheduling =
            Scheduling { running_ns: field()?, queued_ns: field()?, dispatches: field()? };
        (scheduling.running_ns > 0).then_some(scheduling)
    }
}
