//! Decides whether the processor's cycle counter can be the clock, and measures its rate.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use lockstep_abi::shim::ticks;

const CLOCK_SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";

/// The clock sources that are based on the cycle counter. The kernel picks one only if the counter
/// is steady and agrees across processors.
const COUNTER_SOURCES: [&str; 3] = ["tsc", "kvm-clock", "arch_sys_counter"];

/// The shortest calibration. A reading is accurate to about 50 ns, so this span gives the rate to
/// 25 parts per million.
const MIN_SPAN_NS: u64 = 2_000_000;

/// Set if `PR_SET_TSC` makes reading the counter fault. The vDSO's `clock_gettime` reads the
/// counter too, so the real system call must be used.
static COUNTER_FAULTS: AtomicBool = AtomicBool::new(false);

/// `CLOCK_MONOTONIC` in nanoseconds.
#[inline(never)]
pub fn monotonic() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable. With this clock neither call fails, so `errno` is untouched.
    unsafe {
        if COUNTER_FAULTS.load(Relaxed) {
            libc::syscall(libc::SYS_clock_gettime, libc::CLOCK_MONOTONIC, &raw mut time);
        } else {
            libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time);
        }
    }
    time.tv_sec.cast_unsigned() * 1_000_000_000 + time.tv_nsec.cast_unsigned()
}

/// Whether the process has left the counter readable: see `PR_SET_TSC`.
pub fn may_read_counter() -> bool {
    let mut mode = libc::PR_TSC_ENABLE;
    // SAFETY: `mode` is writable. Where there is no such setting, the call fails and leaves it.
    unsafe { libc::prctl(libc::PR_GET_TSC, &raw mut mode) };
    mode == libc::PR_TSC_ENABLE
}

/// The counter and `CLOCK_MONOTONIC` at one moment, to be compared with a later one.
#[derive(Clone, Copy)]
pub struct Calibration {
    ticks: u64,
    ns: u64,
}

impl Calibration {
    /// Takes the first reading. `None` if the counter cannot be trusted.
    pub fn begin() -> Option<Self> {
        if !may_read_counter() {
            COUNTER_FAULTS.store(true, Relaxed);
            return None;
        }
        let source = std::fs::read_to_string(CLOCK_SOURCE).ok()?;
        COUNTER_SOURCES.contains(&source.trim()).then(Self::read)?
    }

    /// Takes the second reading, and returns the scale for a
    /// [`TickClock`](lockstep_abi::shim::TickClock).
    pub fn end(self) -> Option<u64> {
        while monotonic() - self.ns < MIN_SPAN_NS {
            std::hint::spin_loop();
        }
        self.scale_until(Self::read()?)
    }

    fn scale_until(self, end: Self) -> Option<u64> {
        let ticks = end.ticks.checked_sub(self.ticks)?;
        let scale = (u128::from(end.ns - self.ns) << 32).checked_div(ticks.into())?;
        // Accept rates from 16 MHz to 16 GHz. A slower counter is too coarse to time a call.
        u64::try_from(scale).ok().filter(|scale| (1 << 28..=1 << 38).contains(scale))
    }

    /// Reads both clocks several times and keeps the quickest reading, since any one of them may be
    /// interrupted.
    fn read() -> Option<Self> {
        let reading = |_| {
            let (before, ns, after) = (ticks(), monotonic(), ticks());
            (after.wrapping_sub(before), Self { ticks: before.midpoint(after), ns })
        };
        (0..8).map(reading).min_by_key(|&(width, _)| width).map(|(_, reading)| reading)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scale(ticks: u64) -> Option<u64> {
        Calibration { ticks: 5000, ns: 100 }.scale_until(Calibration { ticks, ns: 1_000_100 })
    }

    #[test]
    fn two_ticks_a_nanosecond_is_a_scale_of_one_half() {
        assert_eq!(scale(2_005_000), Some(1 << 31));
    }

    #[test]
    fn a_counter_that_stops_crawls_or_goes_back_is_not_used() {
        assert_eq!([scale(5000), scale(6000), scale(10)], [None; 3]);
    }
}
