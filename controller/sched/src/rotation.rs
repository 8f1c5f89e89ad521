//! The order of turns, kept fair while the slots change.

use std::time::Duration;

use lockstep_model::{JobId, Plan, Slot, Time};

/// A queue of slots with the running one at its head.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rotation(Plan);

impl Rotation {
    /// Replaces the slots, and returns whether they differ. Jobs keep their places, and new jobs go
    /// last. The running slot keeps only the rest of its turn, so frequent changes starve no job.
    /// The job `first` takes over at once, and the slot that it displaces goes last.
    pub(crate) fn arrange(
        &mut self,
        now: Time,
        mut slots: Vec<Slot>,
        first: Option<JobId>,
    ) -> bool {
        let old = &mut self.0;
        if slots.len() == old.slots.len() && slots.iter().all(|slot| old.slots.contains(slot)) {
            return false;
        }
        let turn = old.turn_at(now);
        old.slots.rotate_left(turn.map_or(0, |turn| turn.slot));
        let place = |slot: &Slot| old.slots.iter().position(|it| !it.jobs.is_disjoint(&slot.jobs));
        slots.sort_by_key(|slot| place(slot).unwrap_or(usize::MAX));

        let running = slots.first().filter(|slot| place(slot) == Some(0));
        let mut epoch = now;
        if let Some((turn, slot)) = turn.zip(running) {
            if first.is_none() && now < turn.began + slot.length {
                epoch = turn.began;
            } else {
                slots.rotate_left(1);
            }
        }
        slots.sort_by_key(|slot| first.is_none_or(|job| !slot.jobs.contains(&job)));
        (old.epoch, old.slots) = (epoch, slots);
        true
    }

    /// The plan for the agents. It has no slots if no job would ever be frozen.
    pub(crate) fn plan(&self, expires: Time) -> Plan {
        let slots = if self.is_needed() { self.0.slots.clone() } else { Vec::new() };
        Plan { epoch: self.0.epoch, slots, expires }
    }

    /// Whether these slots ever freeze a job or park a rank.
    pub(crate) fn is_needed(&self) -> bool {
        self.0.slots.len() > 1 || self.0.slots.iter().any(|slot| slot.parking)
    }
}

/// A slot for one job.
pub(crate) fn own_slot(job: JobId, length: Duration) -> Slot {
    Slot { jobs: [job].into(), length, ..Slot::default() }
}
