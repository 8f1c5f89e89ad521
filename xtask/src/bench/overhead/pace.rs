//! Tells from ranks' segments how fast they ran, and how much they were interrupted.
//!
//! A shared machine's speed wanders by far more than 1% from one second to the next. But it is
//! nearly steady over a short *slice*, so the median of a slice's even segments is what each of
//! them would have taken undisturbed.

use super::marks::Segment;

const SLICE_NS: u64 = 100_000_000;

#[derive(Clone, Copy, Default)]
pub struct Pace {
    steps: u64,
    elapsed_ns: u64,
    off_cpu_ns: u64,
    /// The even segments' time on a CPU, which includes interrupts.
    even_ns: u64,
    undisturbed_ns: u64,
}

impl Pace {
    /// Adds one rank's consecutive segments.
    pub fn add(&mut self, segments: &[Segment]) {
        let (mut slice, mut slice_end) = (Vec::new(), self.elapsed_ns + SLICE_NS);
        for segment in segments {
            self.steps += u64::from(segment.is_progress);
            self.elapsed_ns += segment.ns;
            self.off_cpu_ns += segment.off_cpu_ns;
            slice.extend(segment.is_even.then_some(segment.ns.saturating_sub(segment.off_cpu_ns)));
            if self.elapsed_ns >= slice_end {
                self.add_slice(&mut slice);
                slice_end = self.elapsed_ns + SLICE_NS;
            }
        }
        self.add_slice(&mut slice);
    }

    fn add_slice(&mut self, times: &mut Vec<u64>) {
        let Some(last) = times.len().checked_sub(1) else { return };
        self.even_ns += times.iter().sum::<u64>();
        self.undisturbed_ns += times.len() as u64 * *times.select_nth_unstable(last / 2).1;
        times.clear();
    }

    /// The time taken over the undisturbed time. It misses a cost that slows all segments alike.
    ///
    /// Interrupts are frequent, so the even segments have their fair share of them. Time off the CPU
    /// comes in rare long pieces, so it is taken from all segments.
    pub fn interrupted(&self) -> f64 {
        let on_cpu = 1.0 - self.off_cpu_ns as f64 / self.elapsed_ns as f64;
        self.even_ns as f64 / self.undisturbed_ns as f64 / on_cpu
    }

    /// The mean time of a step of progress. It holds every cost, and all of the machine's noise.
    pub fn step_ns(&self) -> f64 {
        self.elapsed_ns as f64 / self.steps as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(is_even: bool, ns: u64, off_cpu_ns: u64) -> Segment {
        Segment { is_even, is_progress: !is_even, ns, off_cpu_ns }
    }

    fn pace(segments: impl IntoIterator<Item = Segment>) -> Pace {
        let mut pace = Pace::default();
        pace.add(&Vec::from_iter(segments));
        pace
    }

    #[test]
    fn a_change_of_speed_is_no_interruption() {
        // A slice whose last segment is interrupted for a hundredth of the slice.
        let slice = |ns| {
            let undisturbed = (1..SLICE_NS * 99 / 100 / ns).map(move |_| segment(true, ns, 0));
            undisturbed.chain([segment(true, ns + SLICE_NS / 100, 0)])
        };
        assert_eq!(pace(slice(5_000).chain(slice(10_000))).interrupted(), 100.0 / 99.0);
    }

    #[test]
    fn an_applications_own_segments_are_progress_however_long_they_take() {
        let segments = [(false, 900), (true, 10), (true, 25), (true, 10), (false, 55)];
        let pace = pace(segments.map(|(is_even, ns)| segment(is_even, ns, 0)));
        assert_eq!((pace.interrupted(), pace.step_ns()), (1.5, 500.0));
    }

    #[test]
    fn time_off_the_cpu_counts_the_same_in_any_segment() {
        let in_even = pace([segment(true, 110, 100), segment(false, 90, 0)]);
        let in_own = pace([segment(true, 10, 0), segment(false, 190, 100)]);
        assert_eq!((in_even.interrupted(), in_own.interrupted()), (2.0, 2.0));
    }
}
