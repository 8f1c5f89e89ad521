//! The two perf events that watch a running thread: stack samples and a hardware breakpoint.
//! Neither stops or signals the thread.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;

use lockstep_sys::perf::{self, PerfRing, PerfTarget};
use perf_event_open_sys::{bindings as sys, ioctls};

use super::unwind_rules::Registers;

/// CPU time between samples. It is not a round number, so that sampling does not lock onto a
/// program's own period.
pub(super) const PERIOD_NS: u64 = 13_711_003;
pub(super) const STACK_BYTES: usize = 24 << 10;
const RING_BYTES: usize = 128 << 10;

const ARM: bool = cfg!(target_arch = "aarch64");
/// The registers in each sample, as bits numbered by `asm/perf_regs.h`: the stack and instruction
/// pointers, the link register and the callee-saved registers.
const SAMPLED: u64 = if ARM { 0x3fff << 19 } else { 0xf << 20 | 0b1_1100_0010 };

/// A register's DWARF number, or `None` for the instruction pointer.
fn dwarf_number(perf_number: usize) -> Option<usize> {
    match perf_number {
        _ if ARM => (perf_number < 32).then_some(perf_number),
        1 => Some(3),
        6 | 7 => Some(perf_number),
        8 => None,
        _ => Some(perf_number - 8),
    }
}

/// Copies of a thread's registers and stack, taken as it runs.
pub(super) struct StackSamples(PerfRing);

impl StackSamples {
    pub fn open(tid: u32) -> io::Result<Self> {
        let mut attributes = perf::stack_samples(PERIOD_NS, SAMPLED, STACK_BYTES);
        let open =
            |attributes| PerfRing::open(attributes, PerfTarget::Thread(tid), RING_BYTES).map(Self);
        open(attributes).or_else(|_| {
            // An ordinary user may sample only user-mode code.
            attributes.set_exclude_kernel(1);
            open(attributes)
        })
    }

    /// Calls `each` with every new sample's instruction pointer, registers and stack.
    pub fn drain(&mut self, mut each: impl FnMut(u64, Registers, &[u8])) {
        self.0.drain(|kind, _, body| {
            if let Some((at, registers, stack)) =
                (kind == sys::PERF_RECORD_SAMPLE).then(|| parse(body)).flatten()
            {
                each(at, registers, stack);
            }
        });
    }
}

fn parse(body: &[u8]) -> Option<(u64, Registers, &[u8])> {
    let (words, stack) = perf::parse_sample(body, SAMPLED)?;
    let (mut instruction, mut registers) = (0, Registers::default());
    for (number, word) in (0..64).filter(|number| SAMPLED >> number & 1 == 1).zip(words) {
        match dwarf_number(number) {
            Some(register) => registers[register] = Some(word),
            None => instruction = word,
        }
    }
    Some((instruction, registers, stack))
}

/// Tells whether a thread reaches an instruction, by one of the processor's debug registers.
///
/// Samples cannot tell one long call from a million short ones at the same call site. A breakpoint
/// on the return address can. It costs at most one trap, and changes no memory in the process.
pub(super) struct HardwareBreakpoint(File);

impl HardwareBreakpoint {
    pub fn set(tid: u32, address: u64) -> io::Result<Self> {
        let mut attributes = sys::perf_event_attr {
            type_: sys::PERF_TYPE_BREAKPOINT,
            bp_type: sys::HW_BREAKPOINT_X,
            ..Default::default()
        };
        attributes.__bindgen_anon_1.sample_period = 1;
        attributes.__bindgen_anon_3.bp_addr = address;
        attributes.__bindgen_anon_4.bp_len = if ARM { 4 } else { 8 };
        attributes.set_disabled(1);
        attributes.set_exclude_kernel(1);
        attributes.set_exclude_hv(1);
        let event = perf::open(attributes, PerfTarget::Thread(tid))?;
        // SAFETY: the descriptor is a perf event, and the argument is a count. This enables the
        // event for one hit, after which the kernel disables it.
        match unsafe { ioctls::REFRESH(event.as_raw_fd(), 1) } {
            0 => Ok(Self(event.into())),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn is_unhit(&self) -> bool {
        let mut hits = [0; 8];
        (&self.0).read_exact(&mut hits).is_ok() && hits == [0; 8]
    }
}
