//! Decides when the rings of mmap events are read: at every record, or on a timer.
//!
//! A wake-up for every record gets probes to a rank soonest, but slows a machine that starts
//! thousands of processes a second. So a run of records without a gap, a *storm*, is read at
//! intervals that grow with its age.

use std::time::{Duration, Instant};

/// The longest pause. MPICH takes about 20 ms from loading its library to the return of `MPI_Init`,
/// and the probes must be attached within that time. A longer gap between records ends a storm.
pub(crate) const MAX_MMAP_PAUSE: Duration = Duration::from_millis(8);
/// The timer cannot measure a shorter pause, so a young storm is read at every record.
const MIN_PAUSE: Duration = Duration::from_millis(1);
/// A storm's age divided by its pause.
const AGE_PER_PAUSE: u32 = 64;

#[derive(Default)]
pub(crate) struct MmapPacer {
    storm: Option<Storm>,
}

struct Storm {
    began: Instant,
    /// The storm is over if no record has come by this time.
    lapses: Instant,
}

impl MmapPacer {
    /// How long to pause after a read at `now`. `None` means until the next record.
    pub fn pause_after_read(&mut self, now: Instant, found_records: bool) -> Option<Duration> {
        if !found_records {
            return None;
        }
        let began = self.storm.take().filter(|it| now <= it.lapses).map_or(now, |it| it.began);
        let pause = ((now - began) / AGE_PER_PAUSE).min(MAX_MMAP_PAUSE);
        self.storm = Some(Storm { began, lapses: now + pause + MAX_MMAP_PAUSE });
        (pause >= MIN_PAUSE).then_some(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause in microseconds after the last of these reads, which all find records.
    fn last_pause(pacer: &mut MmapPacer, reads: impl Iterator<Item = Instant>) -> Option<u128> {
        reads
            .map(|at| pacer.pause_after_read(at, true))
            .fold(None, |_, it| it)
            .map(|it| it.as_micros())
    }

    #[test]
    fn pauses_grow_with_a_storm_and_end_with_it() {
        let (start, mut pacer) = (Instant::now(), MmapPacer::default());
        let at = |ms| start + Duration::from_millis(ms);
        assert_eq!(last_pause(&mut pacer, (0..64).map(at)), None);
        assert_eq!(last_pause(&mut pacer, (64..=128).map(at)), Some(2_000));
        assert_eq!(last_pause(&mut pacer, (130..=5_000).step_by(10).map(at)), Some(8_000));

        // An empty read waits for a record. If that comes soon, the storm goes on.
        assert_eq!(pacer.pause_after_read(at(5_008), false), None);
        assert_eq!(last_pause(&mut pacer, [at(5_012)].into_iter()), Some(8_000));
        assert_eq!(last_pause(&mut pacer, [at(5_030)].into_iter()), None);
    }

    #[test]
    fn records_with_gaps_never_make_a_storm() {
        let (start, mut pacer) = (Instant::now(), MmapPacer::default());
        for ms in (0..10_000).step_by(9) {
            assert_eq!(pacer.pause_after_read(start + Duration::from_millis(ms), true), None);
        }
    }
}
