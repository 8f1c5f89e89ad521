//! A rank's time as a series of equal steps, which double in length as the run gets longer.

use lockstep_abi::CallKind;
use lockstep_model::{Accuracy, PhaseSeries};

const FIRST_STEP_NS: u64 = 125_000_000;

/// The classes into which a step's time is divided. The rest of the step is computing.
#[derive(Clone, Copy)]
pub(super) enum TimeClass {
    PointToPoint,
    Collective,
    Io,
    Frozen,
}

impl TimeClass {
    pub fn of(kind: CallKind) -> Self {
        match kind {
            CallKind::Collective | CallKind::PostCollective | CallKind::Setup => Self::Collective,
            CallKind::Io => Self::Io,
            _ => Self::PointToPoint,
        }
    }
}

/// Nanoseconds by [`TimeClass`].
type ClassTimes = [f64; 4];

#[derive(Debug)]
pub(super) struct PhaseSteps {
    step_ns: u64,
    steps: Vec<ClassTimes>,
    /// The arguments of the last [`extend`](Self::extend).
    wall_ns: u64,
    mpi_ns: u64,
    totals: ClassTimes,
}

impl Default for PhaseSteps {
    fn default() -> Self {
        Self { step_ns: FIRST_STEP_NS, steps: Vec::new(), wall_ns: 0, mpi_ns: 0, totals: [0.0; 4] }
    }
}

impl PhaseSteps {
    /// The current length of a step.
    pub fn step_ns(&self) -> u64 {
        self.step_ns
    }

    /// Takes the rank's totals so far, and spreads their growth evenly over the time since the last
    /// call.
    ///
    /// Calls of different threads overlap, so `totals` only gives the ratios by which to divide
    /// `mpi_ns`.
    pub fn extend(&mut self, wall_ns: u64, mpi_ns: u64, totals: ClassTimes) {
        let mut new: ClassTimes =
            std::array::from_fn(|nth| (totals[nth] - self.totals[nth]).max(0.0));
        let in_mpi = mpi_ns.saturating_sub(self.mpi_ns) as f64;
        let calls = &mut new[..TimeClass::Frozen as usize];
        match calls.iter().sum::<f64>() {
            0.0 => calls[TimeClass::PointToPoint as usize] = in_mpi,
            sum => {
                for time in calls {
                    *time *= in_mpi / sum;
                }
            }
        }
        let to = wall_ns.max(self.wall_ns).max(1);
        let from = self.wall_ns.min(to - 1);
        (self.wall_ns, self.mpi_ns, self.totals) = (to, mpi_ns, totals);

        while to.div_ceil(self.step_ns) > PhaseSeries::MAX_STEPS as u64 {
            let sum = |pair: &[ClassTimes]| {
                std::array::from_fn(|nth| pair.iter().map(|it| it[nth]).sum())
            };
            self.steps = self.steps.chunks(2).map(sum).collect();
            self.step_ns *= 2;
        }
        self.steps.resize(to.div_ceil(self.step_ns) as usize, [0.0; 4]);
        for (nth, step) in (0..).zip(&mut self.steps).skip((from / self.step_ns) as usize) {
            let start = nth * self.step_ns;
            let overlap = to.min(start.saturating_add(self.step_ns)) - from.max(start);
            let part = overlap as f64 / (to - from) as f64;
            for (time, new) in step.iter_mut().zip(new) {
                *time += new * part;
            }
        }
    }

    pub fn report(&self, start_unix_s: f64, accuracy: Accuracy) -> PhaseSeries {
        let mut lists: [Vec<u8>; 4] = Default::default();
        for (nth, step) in (0..).zip(&self.steps) {
            let length = self.step_ns.min(self.wall_ns - nth * self.step_ns) as f64;
            // Late samples can overfill a step, so scale by whichever is larger. Rounding the
            // running sum, and not each class, keeps the percentages within 100.
            let (whole, mut sum, mut given) = (length.max(step.iter().sum()), 0.0, 0);
            for (list, time) in lists.iter_mut().zip(step) {
                sum += time;
                let reached = (sum / whole * 100.0).round() as u8;
                list.push(reached - std::mem::replace(&mut given, reached));
            }
        }
        let [point_to_point, collective, io, frozen] = lists;
        let step_s = self.step_ns as f64 / 1e9;
        PhaseSeries { accuracy, start_unix_s, step_s, point_to_point, collective, io, frozen }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn a_long_run_keeps_its_shape_in_few_steps() {
        let mut phases = PhaseSteps::default();
        // The rank computes for 2,048 s, and then is in collectives for a quarter of its time.
        for second in 1..=4000_u64 {
            let mpi_ns = second.saturating_sub(2048) * SECOND / 4;
            phases.extend(second * SECOND, mpi_ns, [0.0, mpi_ns as f64, 0.0, 0.0]);
        }
        let series = phases.report(0.0, Accuracy::Exact);
        assert_eq!(series.step_s, 64.0);
        assert_eq!(series.collective, [vec![0; 32], vec![25; 31]].concat());
    }

    #[test]
    fn threads_that_overlap_share_the_time_in_mpi() {
        let mut phases = PhaseSteps::default();
        phases.extend(100, 60, [60.0, 0.0, 30.0, 40.0]);
        let series = phases.report(0.0, Accuracy::Exact);
        assert_eq!([series.point_to_point, series.io, series.frozen], [[40], [20], [40]]);
    }
}
