//! The kernel's clocks.

use std::sync::LazyLock;
use std::time::Duration;

use lockstep_model::Time;
use nix::time::ClockId;

fn read(clock: ClockId) -> Duration {
    clock.now().expect("Linux has had these clocks since 2.6.12").into()
}

/// `CLOCK_MONOTONIC`, as the time in which the controller's plans are written.
pub fn now() -> Time {
    Time(read(ClockId::CLOCK_MONOTONIC))
}

/// `CLOCK_MONOTONIC` in nanoseconds.
pub fn monotonic_ns() -> u64 {
    read(ClockId::CLOCK_MONOTONIC).as_nanos() as u64
}

/// Nanoseconds since the Unix epoch.
pub fn realtime_ns() -> u64 {
    read(ClockId::CLOCK_REALTIME).as_nanos() as u64
}

/// The CPU time that all threads of this process have used.
pub fn process_cpu_ns() -> u64 {
    read(ClockId::CLOCK_PROCESS_CPUTIME_ID).as_nanos() as u64
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu_ns() -> u64 {
    read(ClockId::CLOCK_THREAD_CPUTIME_ID).as_nanos() as u64
}

/// `CLOCK_MONOTONIC` without the offset of our time namespace, which is what BPF programs read.
pub fn kernel_monotonic_ns() -> u64 {
    static OFFSET_NS: LazyLock<i64> = LazyLock::new(|| {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        offsets.lines().find_map(monotonic_offset_ns).unwrap_or(0)
    });
    monotonic_ns().wrapping_sub(OFFSET_NS.cast_unsigned())
}

/// Parses a line of `timens_offsets`. The format is in `time_namespaces(7)`.
fn monotonic_offset_ns(line: &str) -> Option<i64> {
    let mut numbers = line.strip_prefix("monotonic")?.split_whitespace().map(str::parse::<i64>);
    numbers.next()?.ok()?.checked_mul(1_000_000_000)?.checked_add(numbers.next()?.ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_namespace_can_be_ahead_or_behind() {
        assert_eq!(monotonic_offset_ns("monotonic        7200         5"), Some(7_200_000_000_005));
        assert_eq!(monotonic_offset_ns("monotonic          -2 500000000"), Some(-1_500_000_000));
        assert_eq!(monotonic_offset_ns("boottime            1         0"), None);
    }
}
