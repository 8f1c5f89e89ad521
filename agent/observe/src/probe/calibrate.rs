//! Attaches probes to this program's own code, to learn whether a kind of link works on this kernel
//! and what a hit costs.

use std::arch::naked_asm;
use std::fs::File;
use std::sync::Arc;
use std::{io, thread};

use lockstep_abi::Function;
use lockstep_abi::probe::{FrameRule, ProbeSite, Role};
use lockstep_sys::clock::monotonic_ns;
use procfs::process::Process;

use super::links::{LinkTarget, Linker};
use super::slots::RankLease;
use crate::binary::ProbePlan;

const MIN_CALLS: usize = 3;
const MAX_CALLS: usize = 101;
/// A measurement stops after this long, since under an emulator one single step can take
/// milliseconds.
const MAX_TIME_NS: u64 = 2_000_000;

/// The time that one probe hit takes from a rank, in nanoseconds: on an instruction that the kernel
/// emulates, and on one that it must single-step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HitCosts {
    pub emulated: u64,
    pub stepped: u64,
}

cfg_select! {
    target_arch = "aarch64" => {
        const FRAME: FrameRule = FrameRule { from_frame_pointer: false, offset: 0 };
        const SECOND: u64 = 4;

        #[unsafe(naked)]
        extern "C" fn two_emulated() {
            naked_asm!("b 2f", "2: b 3f", "3: ret")
        }

        #[unsafe(naked)]
        extern "C" fn one_stepped() {
            naked_asm!("b 2f", "2: mov x9, x9", "ret")
        }
    }
    _ => {
        const FRAME: FrameRule = FrameRule { from_frame_pointer: false, offset: 1 };
        const SECOND: u64 = 2;

        #[unsafe(naked)]
        extern "C" fn two_emulated() {
            naked_asm!("jmp 2f", "2: jmp 3f", "3: ret")
        }

        #[unsafe(naked)]
        extern "C" fn one_stepped() {
            naked_asm!("jmp 2f", "2: ret")
        }
    }
}

pub(super) fn calibrate(linker: &Arc<Linker>, lease: Arc<RankLease>) -> io::Result<HitCosts> {
    let function = Function::from_stem("Barrier").ok_or(io::ErrorKind::NotFound)?;
    let mut sites = Vec::new();
    for code in [two_emulated, one_stepped] {
        let offset = file_offset(code as *const () as u64)?;
        let site = |role| ProbeSite { role, frame: FRAME, condition: None, stepped: false };
        sites.extend([(offset, site(Role::Entry)), (offset + SECOND, site(Role::Exit))]);
    }
    // With a cost of one nanosecond for each hit, the meter's spending is the number of hits.
    lease.slot.meter.hit_ns[0].set(1);
    let rank = Some((std::process::id(), Arc::clone(&lease)));
    let target = LinkTarget::new(Arc::new(File::open("/proc/self/exe")?), rank, None);
    let link = linker.attach(
        &target,
        &[&ProbePlan {
            function,
            sites,
            pieces: Vec::new(),
            forwards: false,
            needs_return_sites: false,
            return_sites: Vec::new(),
        }],
    )?;

    // Make the calls on a second thread. The first kernels with multi-uprobe links fire them only
    // on a process's main thread, and the trial must fail on those.
    let timing = thread::Builder::new().spawn(|| (time_of(two_emulated), time_of(one_stepped)))?;
    let ((fast, fast_calls), (slow, slow_calls)) =
        timing.join().map_err(|_| io::Error::other("the timing thread failed"))?;
    let hits = lease.slot.meter.spent_ns[function.index()].get();
    thread::Builder::new().spawn(move || drop(link))?;

    let expected = 2 * (fast_calls + slow_calls);
    if hits != expected {
        return Err(io::Error::other(format!("{hits} of {expected} trial hits arrived")));
    }
    Ok(HitCosts { emulated: fast / 2, stepped: slow.max(fast) - fast / 2 })
}

/// The median time of one call of `code`, and the number of calls made. The median leaves out
/// interrupts.
fn time_of(code: extern "C" fn()) -> (u64, u64) {
    let start = monotonic_ns();
    let (mut times, mut last) = (Vec::new(), start);
    while times.len() < MIN_CALLS || (times.len() < MAX_CALLS && last - start < MAX_TIME_NS) {
        code();
        let now = monotonic_ns();
        times.push(now - std::mem::replace(&mut last, now));
    }
    times.sort_unstable();
    (times[times.len() / 2], times.len() as u64)
}

fn file_offset(address: u64) -> io::Result<u64> {
    let maps = Process::myself().and_then(|process| process.maps()).map_err(io::Error::other)?;
    let mapping = maps.iter().find(|map| (map.address.0..map.address.1).contains(&address));
    mapping.map(|map| address - map.address.0 + map.offset).ok_or(io::ErrorKind::NotFound.into())
}
