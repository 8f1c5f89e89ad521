//! Reads the kernel's perf records of every executable mapping, `exec`, `fork` and exit on the
//! machine.
//!
//! These records cover `exec`, `dlopen` and containers alike, and need neither tracefs nor a probe
//! in any process.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::{Buf, TryGetError};
use lockstep_sys::perf::{PerfRing, PerfTarget};
use perf_event_open_sys::bindings as sys;

use crate::binary::mapping::is_mpi_plugin;

const RING_BYTES: usize = 128 << 10;
/// A file can be rewritten in place, so an unrelated file is checked again after this long.
const FORGET_AFTER: Duration = Duration::from_secs(60);
const MAX_REMEMBERED: usize = 1 << 16;

/// A file as `PERF_RECORD_MMAP2` names it: device, inode and the inode's generation.
pub(crate) type FileId = [u64; 3];

#[derive(Debug, PartialEq)]
pub(crate) enum MmapEvent {
    Mapped { pid: u32, addresses: Range<u64>, file: FileId },
    Executed { pid: u32 },
    Forked { parent: u32, child: u32 },
    Exited { pid: u32 },
    Lost(u64),
}

/// Opens a ring for each online CPU. Each is readable as soon as it holds one record.
pub(crate) fn open_mmap_rings() -> io::Result<Vec<PerfRing>> {
    let mut attributes = sys::perf_event_attr {
        type_: sys::PERF_TYPE_SOFTWARE,
        config: sys::PERF_COUNT_SW_DUMMY.into(),
        ..Default::default()
    };
    attributes.set_mmap(1);
    attributes.set_mmap2(1);
    attributes.set_comm(1);
    attributes.set_comm_exec(1);
    attributes.set_watermark(1);
    attributes.__bindgen_anon_2.wakeup_watermark = 1;
    let cpus = aya::util::online_cpus().map_err(|(_, error)| error)?;
    cpus.into_iter()
        .map(|cpu| PerfRing::open(attributes, PerfTarget::Cpu(cpu), RING_BYTES))
        .collect()
}

pub(crate) fn read_mmap_events(ring: &mut PerfRing) -> Vec<MmapEvent> {
    let mut events = Vec::new();
    ring.drain(|kind, misc, body| events.extend(parse(kind, misc, body).ok().flatten()));
    events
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
