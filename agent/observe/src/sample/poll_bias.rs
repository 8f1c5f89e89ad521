//! Corrects what polls find of a thread that often waits for a disk.
//!
//! The interrupt that ends such a wait can be the one that wakes the agent's CPU. Polls then find the
//! thread running its I/O too often, and waiting for it too seldom. The kernel's own totals have no
//! such bias.

use lockstep_model::TimePart;

use crate::reading::Activity;

/// The samples that polls have requested, in user mode and in the kernel.
#[derive(Debug, Default)]
pub(super) struct RequestedSamples {
    new: [Vec<Activity>; 2],
    latest: [Option<Activity>; 2],
}

impl RequestedSamples {
    pub fn add(&mut self, activity: Activity, is_in_kernel: bool) {
        self.new[usize::from(is_in_kernel)].push(activity);
    }

    /// Divides each mode's time between its new samples, or gives it to its latest one.
    pub fn divide(&mut self, times_ns: [u64; 2]) -> Vec<(Activity, u64)> {
        let mut pieces = Vec::new();
        for ((new, latest), time_ns) in self.new.iter_mut().zip(&mut self.latest).zip(times_ns) {
            new.extend(latest.filter(|_| new.is_empty()));
            *latest = new.last().copied().filter(|it| it.held.is_none());
            let each_ns = time_ns / new.len().max(1) as u64;
            pieces.extend(new.drain(..).map(|activity| (activity, each_ns)));
        }
        pieces
    }
}

/// Counts the polls that should have found a thread asleep, and did not.
#[derive(Debug, Default)]
pub(super) struct MissedWaits {
    pub polls: u32,
    /// What is left over from earlier readings. It is below zero if polls have found too many.
    owed: f64,
}

impl MissedWaits {
    /// Adds the missed waits to those `found`, if a wait for a disk is among them.
    pub fn add_to(&mut self, found: &mut Vec<Activity>, asleep_share: f64) {
        let polls = f64::from(std::mem::take(&mut self.polls));
        let Some(&wait) = found.iter().find(|it| it.part == TimePart::Io) else { return };
        self.owed = (self.owed + polls * asleep_share - found.len() as f64).max(-polls);
        let missed = self.owed.max(0.0).floor();
        self.owed -= missed;
        found.extend(std::iter::repeat_n(wait, missed as usize));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_samples_in_the_kernel_take_no_time_from_user_mode() {
        let [compute, io] = [TimePart::Compute, TimePart::Io].map(Activity::of);
        let mut samples = RequestedSamples::default();
        samples.add(compute, false);
        (0..2).for_each(|_| samples.add(io, true));
        assert_eq!(samples.divide([60, 40]), [(compute, 60), (io, 20), (io, 20)]);
        assert_eq!(samples.divide([7, 3]), [(compute, 7), (io, 3)]);
    }

    #[test]
    fn missed_sleep_is_a_disks_only_if_one_was_waited_for() {
        let [sleep, io] = [TimePart::Sleep, TimePart::Io].map(Activity::of);
        let corrected = |mut found: Vec<Activity>| {
            MissedWaits { polls: 8, owed: 0.0 }.add_to(&mut found, 0.5);
            found
        };
        assert_eq!(corrected(vec![sleep, io]), [sleep, io, io, io]);
        assert_eq!(corrected(vec![sleep, sleep]), [sleep, sleep]);
    }
}
