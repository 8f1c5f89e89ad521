//! Samples the threads of one rank.
//!
//! While a thread runs, a CPU-clock perf event copies the top of its user stack at a fixed rate. A
//! sleeping thread causes no such samples. So its time asleep comes from the scheduler's
//! statistics, and its stack is read from outside to see where it sleeps.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::OnceLock;

use bytes::Buf;
use lockstep_abi::CallSiteKey;
use lockstep_sys::clock::monotonic_ns;
use lockstep_sys::perf::{self, PerfRing, PerfTarget};
use lockstep_sys::remote::{self, BlockedThread};
use lockstep_sys::schedstat::{Schedstat, SchedstatFile};
use nix::unistd::gettid;
use perf_event_open_sys::bindings as sys;

use super::unwinder::{SampledRegisters, StackUnwinder};
use crate::reading::{PlaceWeights, SampleReading, StackPlace};

const STACK_BYTES: usize = 6 << 10;
/// Room for about 375 ms of samples at the highest rate. The ring is read every 250 ms.
const RING_BYTES: usize = 512 << 10;

/// The frame, link, stack and instruction registers, as bits numbered by `asm/perf_regs.h`. x86-64
/// has no link register.
const REGISTERS: u64 = if cfg!(target_arch = "aarch64") { 0b1111 << 29 } else { 0b111 << 6 };

/// Opens a CPU-clock event that copies the user stack, also when the thread is in the kernel.
fn open_event(tid: u32, period_ns: u64) -> io::Result<PerfRing> {
    let mut attributes = perf::stack_samples(period_ns, REGISTERS, STACK_BYTES);
    // The ring is polled. Turn its wake-ups off, since each would cost the rank another interrupt.
    attributes.set_watermark(1);
    attributes.__bindgen_anon_2.wakeup_watermark = RING_BYTES as u32;
    PerfRing::open(attributes, PerfTarget::Thread(tid), RING_BYTES)
}

/// The time that one sample takes from its thread. It is measured once, by sampling a loop that
/// reads the clock and looking at the gaps.
pub(crate) fn sample_cost_ns() -> io::Result<u64> {
    static COST: OnceLock<u64> = OnceLock::new();
    if let Some(&cost) = COST.get() {
        return Ok(cost);
    }
    let _event = open_event(gettid().as_raw().cast_unsigned(), 100_000)?;
    Ok(*COST.get_or_init(|| {
        let start = monotonic_ns();
        let (mut gaps, mut last) = (Vec::new(), start);
        while last - start < 1_000_000 {
            let now = monotonic_ns();
            gaps.push(now - last);
            last = now;
        }
        // The ten longest gaps are the ten samples that fell in the loop. Take their median.
        gaps.sort_unstable();
        gaps[gaps.len().saturating_sub(5)]
    }))
}

struct SampledThread {
    tid: u32,
    samples: PerfRing,
    schedstat: SchedstatFile,
    /// The thread's total time on a CPU and in the run queue, at the previous reading.
    awake_ns: Option<[u64; 2]>,
    /// Where the thread has been found asleep. Each new observation halves the weight of the older
    /// ones.
    sleeps: PlaceWeights,
    last_place: StackPlace,
}

pub(crate) struct Sampler {
    pid: u32,
    period_ns: u64,
    cost_ns: u64,
    unwinder: StackUnwinder,
    /// By thread id. `None` if the thread cannot be sampled.
    threads: BTreeMap<u32, Option<SampledThread>>,
    /// How many samples have been lost since the last call of `take_lost`.
    lost: u64,
}

impl Sampler {
    /// Starts sampling the threads `tids`. Opening the machine's first perf event of this kind can
    /// block for tens of milliseconds.
    pub fn start(
        pid: u32,
        tids: &[u32],
        period_ns: u64,
        unwinder: StackUnwinder,
    ) -> io::Result<Self> {
        let cost_ns = sample_cost_ns()?;
        let threads =
            tids.iter().map(|&tid| (tid, SampledThread::open(pid, tid, period_ns))).collect();
        Ok(Self { pid, period_ns, cost_ns, unwinder, threads, lost: 0 })
    }

    /// Whether a thread has been found in code that was loaded after the unwind tables were read.
    pub fn has_stale_tables(&self) -> bool {
        self.unwinder.is_stale
    }

    pub fn take_lost(&mut self) -> u64 {
        std::mem::take(&mut self.lost)
    }

    pub fn forget(&mut self, tid: u32) {
        self.threads.remove(&tid);
    }

    /// Where the thread's latest sample was.
    pub fn last_place(&self, tid: u32) -> Option<StackPlace> {
        Some(self.threads.get(&tid)?.as_ref()?.last_place)
    }

    /// The thread's total time in the run queue, as of its latest reading.
    pub fn queued_ns(&self, tid: u32) -> u64 {
        let thread = self.threads.get(&tid).and_then(Option::as_ref);
        thread.and_then(|thread| thread.awake_ns).map_or(0, |[_, queued]| queued)
    }

    /// Where the thread has been since the previous reading, which was `elapsed_ns` of running time
    /// ago.
    pub fn read(&mut self, tid: u32, elapsed_ns: u64) -> SampleReading {
        let entry = self
            .threads
            .entry(tid)
            .or_insert_with(|| SampledThread::open(self.pid, tid, self.period_ns));
        let Some(thread) = entry else {
            self.lost += elapsed_ns / self.period_ns;
            return SampleReading::default();
        };
        let (mut profile, mut callers, mut cost_ns) = (PlaceWeights::new(), Vec::new(), 0);
        thread.samples.drain(|kind, _, mut body| {
            if kind == sys::PERF_RECORD_LOST {
                self.lost += body.try_get_u64_ne().and_then(|_| body.try_get_u64_ne()).unwrap_or(1);
            } else if let (sys::PERF_RECORD_SAMPLE, Some((registers, stack))) =
                (kind, parse_sample(body))
            {
                let caller;
                (thread.last_place, caller) = self.unwinder.place(registers, stack);
                callers.extend(caller.map(|caller| (caller, self.period_ns)));
                *profile.entry(thread.last_place).or_default() += 1.0;
                cost_ns += self.cost_ns;
            }
        });
        let [running_ns, queued_ns] = thread.newly_awake_ns().unwrap_or([elapsed_ns, 0]);
        let asleep_ns = elapsed_ns.saturating_sub(running_ns + queued_ns);
        // The scheduler's statistics lag by up to one tick, which looks like a short sleep. Ignore
        // sleeps that short.
        if asleep_ns > self.period_ns.max(elapsed_ns / 32) {
            let caller = thread.sample_asleep(self.pid, &mut self.unwinder);
            callers.extend(caller.map(|caller| (caller, asleep_ns)));
            scale(&mut profile, elapsed_ns - asleep_ns);
            let mut sleeps = thread.sleeps.clone();
            scale(&mut sleeps, asleep_ns);
            for (place, weight) in sleeps {
                *profile.entry(place).or_default() += weight;
            }
        }
        SampleReading { profile, callers, queued_ns, cost_ns }
    }
}

fn scale(profile: &mut PlaceWeights, total: u64) {
    let sum: f64 = profile.values().sum();
    for weight in profile.values_mut() {
        *weight *= total as f64 / sum;
    }
}

impl SampledThread {
    fn open(pid: u32, tid: u32, period_ns: u64) -> Option<Self> {
        // The probes report thread ids of the root PID namespace, which mean nothing if the
        // observer runs in a container. Sample the main thread then, as the likeliest to call MPI.
        let tid = if Path::new(&format!("/proc/{pid}/task/{tid}")).exists() { tid } else { pid };
        Some(Self {
            tid,
            samples: open_event(tid, period_ns).ok()?,
            schedstat: SchedstatFile::open(pid, tid),
            awake_ns: None,
            // Until the thread is first found asleep, assume that it sleeps in the program's own
            // code.
            sleeps: [(StackPlace::Program, 1e-3)].into(),
            last_place: StackPlace::Program,
        })
    }

    /// The time on a CPU and in the run queue since the last call, if the kernel counts them.
    fn newly_awake_ns(&mut self) -> Option<[u64; 2]> {
        let Schedstat { running_ns, queued_ns, .. } = self.schedstat.read()?;
        let [ran, queued] = self.awake_ns.replace([running_ns, queued_ns])?;
        Some([running_ns.saturating_sub(ran), queued_ns.saturating_sub(queued)])
    }

    /// Records where the thread sleeps. Returns the call site if that is in an MPI call.
    fn sample_asleep(&mut self, pid: u32, unwinder: &mut StackUnwinder) -> Option<CallSiteKey> {
        let BlockedThread { instruction, stack, .. } =
            BlockedThread::of(pid, self.tid).filter(BlockedThread::is_in_system_call)?;
        let mut copy = [0; STACK_BYTES];
        let length = Some(remote::read(pid, stack, &mut copy)).filter(|&length| length > 0)?;
        let caller;
        (self.last_place, caller) = unwinder
            .place(SampledRegisters { instruction, stack, frame: 0, link: 0 }, &copy[..length]);
        for weight in self.sleeps.values_mut() {
            *weight *= 0.5;
        }
        *self.sleeps.entry(self.last_place).or_default() += 1.0;
        caller
    }
}

fn parse_sample(body: &[u8]) -> Option<(SampledRegisters, &[u8])> {
    let (mut words, copy) = perf::parse_sample(body, REGISTERS)?;
    let frame = words.next()?;
    let link = if cfg!(target_arch = "aarch64") { words.next()? } else { 0 };
    let (stack, instruction) = (words.next()?, words.next()?);
    Some((SampledRegisters { instruction, stack, frame, link }, copy))
}
