//! Works out which of this node's cores the worker offers for tasks.

use anyhow::Result;

use crate::process::cpus::bind_thread;
use crate::protocol::{OfferedCore, WorkerSetup};

/// The cores to offer, and the number of CPUs that the worker may use.
pub fn offer(setup: &WorkerSetup) -> Result<(Vec<OfferedCore>, usize)> {
    if let Some(cpus) = &setup.cpus {
        bind_thread(cpus)?;
    }
    let cores = lockstep_sys::hardware::read(None)?.cores.into_iter();
    let cores: Vec<_> = cores.map(|it| OfferedCore { socket: it.socket, cpus: it.cpus }).collect();
    let cpus = cores.iter().map(|core| core.cpus.len()).sum();
    let mut cores = divide(cores, setup.slots.map(|slots| slots as usize));
    if !setup.pins {
        for core in &mut cores {
            core.cpus.clear();
        }
    }
    Ok((cores, cpus))
}

/// Makes `slots` cores for tasks. They are whole cores if there are enough. Otherwise some cores
/// are split into their hardware threads, and if even those are too few, nothing is pinned.
fn divide(cores: Vec<OfferedCore>, slots: Option<usize>) -> Vec<OfferedCore> {
    let slots = slots.unwrap_or(cores.len());
    if slots > cores.iter().map(|core| core.cpus.len()).sum() {
        return vec![OfferedCore { socket: 0, cpus: Vec::new() }; slots];
    }
    let mut lacking = slots.saturating_sub(cores.len());
    let mut offered = Vec::new();
    for OfferedCore { socket, mut cpus } in cores {
        let spare = cpus.split_off(cpus.len() - lacking.min(cpus.len() - 1));
        lacking -= spare.len();
        let parts = [cpus].into_iter().chain(spare.into_iter().map(|cpu| vec![cpu]));
        offered.extend(parts.map(|cpus| OfferedCore { socket, cpus }));
    }
    offered.truncate(slots);
    offered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_split_into_threads_only_when_they_must_be() {
        let cpus = |slots| {
            let machine = [0, 1].map(|cpu| OfferedCore { socket: 0, cpus: vec![cpu, cpu + 2] });
            divide(machine.into(), slots).into_iter().map(|it| it.cpus).collect::<Vec<_>>()
        };
        assert_eq!(cpus(None), [[0, 2], [1, 3]]);
        assert_eq!(cpus(Some(1)), [[0, 2]]);
        assert_eq!(cpus(Some(3)), [vec![0], vec![2], vec![1, 3]]);
        assert_eq!(cpus(Some(5)), [[0; 0]; 5]);
    }
}
