//! Prepares the events of one read for the event loop. In a storm they span several milliseconds,
//! which is the whole life of many processes.

use std::collections::HashSet;

use super::event::MmapEvent;

/// Divides events, oldest first, into batches that are each handled at once.
///
/// A child is scanned if its parent is being scanned, and a batch's scans start at its end. So a
/// fork goes into a later batch than its parent's mappings.
pub(super) fn batches(events: Vec<MmapEvent>) -> Vec<Vec<MmapEvent>> {
    let (mut batches, mut batch, mut mappers) = (Vec::new(), Vec::new(), HashSet::new());
    for event in without_vanished_mappings(events) {
        match event {
            MmapEvent::Mapped { pid, .. } => drop(mappers.insert(pid)),
            MmapEvent::Forked { parent, .. } if mappers.contains(&parent) => {
                mappers.clear();
                batches.push(std::mem::take(&mut batch));
            }
            _ => {}
        }
        batch.push(event);
    }
    batches.extend((!batch.is_empty()).then_some(batch));
    batches
}

/// Leaves out the mappings that an exit or an `exec` has removed since, unless a child still has
/// them. A scan could not open their files, and so would never learn that they are unrelated.
fn without_vanished_mappings(mut events: Vec<MmapEvent>) -> Vec<MmapEvent> {
    let mut vanished = HashSet::new();
    events.reverse();
    events.retain(|event| {
        match *event {
            MmapEvent::Mapped { pid, .. } => return !vanished.contains(&pid),
            MmapEvent::Exited { pid } | MmapEvent::Executed { pid } => drop(vanished.insert(pid)),
            MmapEvent::Forked { parent, child } => {
                if !vanished.remove(&child) {
                    vanished.remove(&parent);
                }
            }
            MmapEvent::Lost(_) => {}
        }
        true
    });
    events.reverse();
    events
}

#[cfg(test)]
mod tests {
    use super::MmapEvent::{Executed, Exited, Forked};
    use super::*;

    fn mapped(pid: u32, inode: u64) -> MmapEvent {
        MmapEvent::Mapped { pid, addresses: 0..1, file: [0, inode, 0] }
    }

    #[test]
    fn only_mappings_that_still_exist_are_kept() {
        let events = vec![
            mapped(1, 10),
            mapped(2, 20),
            mapped(3, 30),
            Exited { pid: 1 },
            Executed { pid: 2 },
            mapped(2, 21),
        ];
        let kept = [mapped(3, 30), Exited { pid: 1 }, Executed { pid: 2 }, mapped(2, 21)];
        assert_eq!(batches(events), [kept]);
    }

    #[test]
    fn a_child_keeps_its_parents_mappings_unless_it_runs_another_program() {
        let fork = || Forked { parent: 1, child: 2 };
        assert_eq!(
            batches(vec![mapped(1, 10), fork(), Exited { pid: 1 }]),
            [vec![mapped(1, 10)], vec![fork(), Exited { pid: 1 }]]
        );
        assert_eq!(
            batches(vec![mapped(1, 10), fork(), Executed { pid: 2 }, Exited { pid: 1 }]),
            [[fork(), Executed { pid: 2 }, Exited { pid: 1 }]]
        );
    }
}
