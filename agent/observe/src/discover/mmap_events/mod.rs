//! Reads the kernel's perf records of every executable mapping, `exec`, `fork` and exit on the
//! machine.
//!
//! These records cover `exec`, `dlopen` and containers alike, and need neither tracefs nor a probe
//! in any process.

mod batch;
mod event;
mod pacing;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};
use std::{fs, io};

use bytes::{Buf, TryGetError};
use lockstep_sys::perf::{PerfRing, PerfTarget};
use perf_event_open_sys::bindings as sys;

pub(crate) use self::event::{FileId, MmapEvent};
pub(crate) use self::pacing::{MAX_MMAP_PAUSE, MmapPacer};
use crate::binary::mapping::is_mpi_plugin;

const RING_BYTES: usize = 128 << 10;
/// A file can be rewritten in place, so an unrelated file is checked again after this long.
const FORGET_AFTER: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 1 << 16;

/// The records of one CPU.
///
/// A ring's watermark cannot be changed, so there are two rings. The kernel wakes nobody for a
/// record that does not fit, and so a wake-up ring that is left full is silent.
pub(crate) struct MmapRing {
    /// Becomes readable each time that half of it has been written.
    records: PerfRing,
    /// One page that becomes readable at every record. What it holds is never parsed.
    wakeups: PerfRing,
}

impl MmapRing {
    fn open(cpu: u32) -> io::Result<Self> {
        let mut attributes = sys::perf_event_attr {
            type_: sys::PERF_TYPE_SOFTWARE,
            config: sys::PERF_COUNT_SW_DUMMY.into(),
            ..Default::default()
        };
        attributes.set_mmap(1);
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = 1;
        // The kernel writes to the newer event first, so a record is there before its wake-up.
        let wakeups =
            PerfRing::open(attributes, PerfTarget::Cpu(cpu), procfs::page_size() as usize)?;

        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        // Each record ends with its time, on a clock that all CPUs share.
        attributes.set_sample_id_all(1);
        attributes.sample_type = sys::PERF_SAMPLE_TIME.into();
        attributes.set_use_clockid(1);
        attributes.clockid = libc::CLOCK_MONOTONIC;
        attributes.__bindgen_anon_2.wakeup_watermark = RING_BYTES as u32 / 2;
        Ok(Self { records: PerfRing::open(attributes, PerfTarget::Cpu(cpu), RING_BYTES)?, wakeups })
    }

    /// A descriptor that becomes readable when the records must be read, or some would be lost.
    pub fn half_full_fd(&self) -> BorrowedFd<'_> {
        self.records.as_fd()
    }

    /// A descriptor that becomes readable at each of the first few dozen records after
    /// [`Self::rearm`].
    pub fn wakeup_fd(&self) -> BorrowedFd<'_> {
        self.wakeups.as_fd()
    }

    pub fn rearm(&mut self) {
        self.wakeups.drain(|_, _, _| {});
    }

    pub fn has_records(&self) -> bool {
        !self.records.is_empty()
    }
}

/// Opens the rings of each online CPU.
pub(crate) fn open_mmap_rings() -> io::Result<Vec<MmapRing>> {
    aya::util::online_cpus().map_err(|(_, error)| error)?.into_iter().map(MmapRing::open).collect()
}

/// Differs from an earlier one if a CPU has gone offline or come online, even if it is back as it was.
#[derive(PartialEq, Eq)]
pub(crate) struct OnlineCpus(Vec<(u32, Option<u64>)>);

impl OnlineCpus {
    pub fn now() -> Self {
        // The kernel makes this directory, with a new inode, each time that the CPU comes online.
        let inode = |cpu: u32| {
            fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology"))
                .ok()
                .map(|it| it.ino())
        };
        let cpus = aya::util::online_cpus().unwrap_or_default();
        Self(cpus.into_iter().map(|cpu| (cpu, inode(cpu))).collect())
    }
}

/// Consumes all CPUs' records, and returns their events in batches, oldest first. The order matters
/// because a process is often forked on one CPU and runs on another.
pub(crate) fn read_mmap_events(rings: &mut [MmapRing]) -> Vec<Vec<MmapEvent>> {
    let mut events = Vec::new();
    for ring in rings {
        ring.records.drain(|kind, misc, record| {
            if let Some((body, &time)) = record.split_last_chunk()
                && let Ok(Some(event)) = parse(kind, misc, body)
            {
                events.push((u64::from_ne_bytes(time), event));
            }
        });
    }
    events.sort_by_key(|&(time, _)| time);
    batch::batches(events.into_iter().map(|(_, event)| event).collect())
}

/// Parses one record. The layouts are in `perf_event_open(2)`.
fn parse(kind: u32, misc: u16, mut body: &[u8]) -> Result<Option<MmapEvent>, TryGetError> {
    let [pid, second] = [body.try_get_u32_ne()?, body.try_get_u32_ne()?];
    Ok(match kind {
        sys::PERF_RECORD_LOST => Some(MmapEvent::Lost(body.try_get_u64_ne()?)),
        // The kernel reports process id 0 for any process outside our PID namespace.
        _ if pid == 0 => None,
        sys::PERF_RECORD_MMAP2 => {
            let mut word = || body.try_get_u64_ne();
            let [address, length, _offset] = [word()?, word()?, word()?];
            let file = [word()?, word()?, word()?];
            let _protection_and_flags = word()?;
            let path = body.split(|&byte| byte == 0).next().unwrap_or_default();
            let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            let addresses = address..address.saturating_add(length);
            (file[1] != 0 && !is_mpi_plugin(name)).then_some(MmapEvent::Mapped {
                pid,
                addresses,
                file,
            })
        }
        sys::PERF_RECORD_COMM if u32::from(misc) & sys::PERF_RECORD_MISC_COMM_EXEC != 0 => {
            Some(MmapEvent::Executed { pid })
        }
        sys::PERF_RECORD_FORK if pid != second => {
            Some(MmapEvent::Forked { parent: second, child: pid })
        }
        sys::PERF_RECORD_EXIT if body.try_get_u32_ne()? == pid => Some(MmapEvent::Exited { pid }),
        _ => None,
    })
}

/// Files that are known to have nothing to do with MPI, so that mapping them causes no scan.
#[derive(Default)]
pub(crate) struct UnrelatedFiles(HashMap<FileId, Instant>);

impl UnrelatedFiles {
    pub fn contains(&self, file: &FileId) -> bool {
        self.0.get(file).is_some_and(|seen| seen.elapsed() < FORGET_AFTER)
    }

    pub fn insert(&mut self, file: FileId) {
        if self.0.len() >= MAX_REMEMBERED {
            self.0.clear();
        }
        self.0.insert(file, Instant::now());
    }
}
