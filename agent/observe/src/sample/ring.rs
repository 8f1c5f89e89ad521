//! Takes copies of threads' stacks.
//!
//! While a thread runs, a CPU-clock perf event copies the top of its user stack at a fixed rate.
//! A sleeping thread causes no such samples, so its time asleep comes from the scheduler's
//! statistics, and its stack is read from outside.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;

use bytes::Buf;
use lockstep_sys::clock::monotonic_ns;
use lockstep_sys::perf::{self, PerfRing, PerfTarget};
use lockstep_sys::remote::{self, BlockedThread};
use nix::errno::Errno;
use nix::unistd::gettid;
use perf_event_open_sys::bindings as sys;

use super::unwinder::{SampledRegisters, StackCopy};

const STACK_BYTES: usize = 6 << 10;
/// The stack, with the record's header, ids, time and registers.
const RECORD_BYTES: usize = STACK_BYTES + 80;
/// A ring has room for this many times the samples between two readings, and for [`MIN_SAMPLES`].
const RING_MARGIN: f64 = 1.4;
const MIN_SAMPLES: usize = 20;
/// The least CPU time from a request to its sample, in which the thread gets over the request itself.
const REQUEST_DELAY_NS: u64 = 211_111;

/// The frame, link, stack and instruction registers, as bits numbered by `asm/perf_regs.h`. x86-64
/// has no link register.
const REGISTERS: u64 = if cfg!(target_arch = "aarch64") { 0b1111 << 29 } else { 0b111 << 6 };

pub(super) struct StackSample<'a> {
    pub tid: u32,
    /// On the kernel's `CLOCK_MONOTONIC`.
    pub time: u64,
    pub is_in_kernel: bool,
    /// Whether the sample answers a [request](SampleRing::request), and so stands for no set time.
    pub is_requested: bool,
    pub copy: StackCopy<'a>,
}

/// The CPU-clock event of a thread or of a CPU. If it may, it copies the user stack also when the
/// thread is in the kernel.
pub(super) struct SampleRing {
    ring: PerfRing,
    /// How many samples fill the ring.
    capacity: usize,
    /// Whether the last [`drain`](Self::drain) found the ring full.
    pub was_full: bool,
    /// Whether the event is off, and takes a sample only on [`request`](Self::request).
    pub is_on_request: bool,
    /// A request's sample is put off by a random time up to this long. On a core that it shares with
    /// the thread, the observer tends to run at the same point of the thread's loop.
    pub request_spread_ns: u64,
}

impl SampleRing {
    /// `samples` is the most that are expected between two readings.
    pub fn of_thread(
        tid: u32,
        period_ns: u64,
        samples: usize,
        sees_kernel: bool,
    ) -> io::Result<Self> {
        Self::open(PerfTarget::Thread(tid), period_ns, samples, sees_kernel)
    }

    /// Takes only the samples that the BPF program `filter` lets through.
    pub fn of_cpu(
        cpu: usize,
        filter: BorrowedFd,
        period_ns: u64,
        samples: usize,
    ) -> io::Result<Self> {
        let opened = Self::open(PerfTarget::Cpu(cpu as u32), period_ns, samples, true)?;
        let (event, filter) = (opened.ring.as_raw_fd(), filter.as_raw_fd().cast_unsigned());
        // SAFETY: the descriptor is a perf event's, and the call takes no pointer.
        Errno::result(unsafe { perf_event_open_sys::ioctls::SET_BPF(event, filter) })?;
        // SAFETY: the same.
        Errno::result(unsafe { perf_event_open_sys::ioctls::ENABLE(event, 0) })?;
        Ok(opened)
    }

    fn open(
        target: PerfTarget,
        period_ns: u64,
        samples: usize,
        sees_kernel: bool,
    ) -> io::Result<Self> {
        let room = MIN_SAMPLES.max((samples as f64 * RING_MARGIN) as usize);
        let bytes = (room * RECORD_BYTES).next_power_of_two();
        let mut attributes = perf::stack_samples(period_ns, REGISTERS, STACK_BYTES);
        attributes.sample_type |= u64::from(sys::PERF_SAMPLE_TID | sys::PERF_SAMPLE_TIME);
        attributes.set_use_clockid(1);
        attributes.clockid = libc::CLOCK_MONOTONIC;
        // The ring is polled. Turn its wake-ups off, since each would cost the rank another interrupt.
        attributes.set_watermark(1);
        attributes.__bindgen_anon_2.wakeup_watermark = bytes as u32;
        attributes.set_exclude_kernel((!sees_kernel).into());
        // A CPU's event must not run before it has its filter.
        attributes.set_disabled(matches!(target, PerfTarget::Cpu(_)).into());
        let ring = PerfRing::open(attributes, target, bytes)?;
        Ok(Self {
            ring,
            capacity: bytes / RECORD_BYTES,
            was_full: false,
            is_on_request: false,
            request_spread_ns: 0,
        })
    }

    pub fn set_period(&self, mut period_ns: u64) {
        // SAFETY: the descriptor is a perf event's, and the call only reads the period. It fails
        // only for a period of 0.
        unsafe {
            perf_event_open_sys::ioctls::PERIOD(self.ring.as_raw_fd(), &raw mut period_ns as u64)
        };
    }

    /// Turns the event off for good, except for requests.
    pub fn sample_on_request(&mut self) {
        // SAFETY: the descriptor is a perf event's, and the call takes no pointer.
        unsafe { perf_event_open_sys::ioctls::DISABLE(self.ring.as_raw_fd(), 0) };
        self.is_on_request = true;
    }

    /// Turns the event on until it has taken one sample.
    pub fn request(&self) {
        self.set_period(REQUEST_DELAY_NS + fastrand::u64(..=self.request_spread_ns));
        // SAFETY: the descriptor is a perf event's, and the call takes no pointer.
        unsafe { perf_event_open_sys::ioctls::REFRESH(self.ring.as_raw_fd(), 1) };
    }

    /// Consumes the waiting samples. Returns how many were lost because the ring was full.
    pub fn drain(&mut self, mut each: impl FnMut(StackSample)) -> u64 {
        let (mut lost, mut taken) = (0, 0);
        self.ring.drain(|kind, misc, mut body| {
            if kind == sys::PERF_RECORD_LOST {
                lost += body.try_get_u64_ne().and_then(|_| body.try_get_u64_ne()).unwrap_or(1);
            } else if kind == sys::PERF_RECORD_SAMPLE
                && let Some(sample) = parse_sample(misc, body, self.is_on_request)
            {
                taken += 1;
                each(sample);
            }
        });
        self.was_full = taken + 1 >= self.capacity;
        lost
    }
}

fn parse_sample(misc: u16, mut body: &[u8], is_requested: bool) -> Option<StackSample<'_>> {
    let (_pid, tid) = (body.try_get_u32_ne().ok()?, body.try_get_u32_ne().ok()?);
    let time = body.try_get_u64_ne().ok()?;
    let (mut words, bytes) = perf::parse_sample(body, REGISTERS)?;
    let frame = words.next()?;
    let link = if cfg!(target_arch = "aarch64") { words.next()? } else { 0 };
    let (stack, instruction) = (words.next()?, words.next()?);
    Some(StackSample {
        tid,
        time,
        is_requested,
        is_in_kernel: u32::from(misc) & sys::PERF_RECORD_MISC_CPUMODE_MASK
            == sys::PERF_RECORD_MISC_KERNEL,
        copy: StackCopy { registers: SampledRegisters { instruction, stack, frame, link }, bytes },
    })
}

/// Hands `place` the stack of a blocked thread. It is empty if it cannot be read.
pub(super) fn with_sleeping_stack<T>(
    pid: u32,
    &BlockedThread { instruction, stack, .. }: &BlockedThread,
    place: impl FnOnce(StackCopy) -> T,
) -> T {
    let mut bytes = [0; STACK_BYTES];
    let length = remote::read(pid, stack, &mut bytes);
    let registers = SampledRegisters { instruction, stack, frame: 0, link: 0 };
    place(StackCopy { registers, bytes: &bytes[..length] })
}

/// What kind of samples this process may take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SampleAccess {
    /// The time that one sample takes from its thread.
    pub cost_ns: u64,
    /// False for an ordinary user, unless `kernel.perf_event_paranoid` is below 2.
    pub sees_kernel: bool,
}

/// Fails where perf events are forbidden. The cost is measured once, by sampling a loop that reads
/// the clock and looking at the gaps.
pub(crate) fn sample_access() -> io::Result<SampleAccess> {
    static ACCESS: OnceLock<SampleAccess> = OnceLock::new();
    if let Some(&access) = ACCESS.get() {
        return Ok(access);
    }
    let open = |sees_kernel| {
        let ring =
            SampleRing::of_thread(gettid().as_raw().cast_unsigned(), 100_000, 0, sees_kernel)?;
        io::Result::Ok((ring, sees_kernel))
    };
    let (_ring, sees_kernel) = open(true).or_else(|_| open(false))?;
    Ok(*ACCESS.get_or_init(|| {
        let start = monotonic_ns();
        let (mut gaps, mut last) = (Vec::new(), start);
        while last - start < 1_000_000 {
            let now = monotonic_ns();
            gaps.push(now - last);
            last = now;
        }
        // The ten longest gaps are the ten samples that fell in the loop. Take their median.
        gaps.sort_unstable();
        SampleAccess { cost_ns: gaps[gaps.len().saturating_sub(5)], sees_kernel }
    }))
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::process::{Command, Stdio};

    use lockstep_sys::affinity;
    use lockstep_sys::clock::thread_cpu_ns;

    use super::*;
    use crate::sample::filter::sample_filter;

    /// The threads that a CPU's event samples for `pid`, while this thread spins on that CPU.
    fn sampled_threads(pid: u32) -> io::Result<Vec<u32>> {
        let cpu = nix::sched::sched_getcpu()?;
        affinity::set(0, &[cpu])?;
        let mut ring = SampleRing::of_cpu(cpu, sample_filter(pid)?.as_fd(), 1_000_003, 100)?;
        let start = thread_cpu_ns();
        while thread_cpu_ns() - start < 30_000_000 {}
        let mut tids = Vec::new();
        ring.drain(|sample| tids.push(sample.tid));
        Ok(tids)
    }

    #[test]
    fn a_cpus_event_copies_no_stack_of_another_process() {
        let own = match sampled_threads(std::process::id()) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported
                ) =>
            {
                return eprintln!("skipped: {error}");
            }
            own => own.unwrap(),
        };
        let tid = gettid().as_raw().cast_unsigned();
        assert!(own.contains(&tid), "{own:?}");

        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let others = sampled_threads(child.id()).unwrap();
        child.wait().unwrap();
        assert!(others.iter().all(|&it| it == child.id()), "{others:?}");
    }
}
