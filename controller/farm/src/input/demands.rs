//! Turns a line of the commands file into a demand for the scheduler. Pure.

use std::collections::HashMap;

use lockstep_sched::farm::TaskDemand;
use lockstep_text::InputError;

use super::commands::TaskLine;
use crate::options::FarmMode;

/// How many families of tasks are told apart. All further tasks share one more family.
const MAX_FAMILIES: usize = 16;

/// Fits the `RANKS` of tasks to the farm's mode and size.
pub struct DemandFitter {
    mode: FarmMode,
    widest: u32,
    shrinks: bool,
    families: HashMap<String, u16>,
}

impl DemandFitter {
    pub fn new(mode: FarmMode, widest: u32, shrinks: bool) -> Self {
        Self { mode, widest, shrinks, families: HashMap::new() }
    }

    /// A task's demand. Fails if the minimum of its range is more cores than a task can have.
    pub fn of(&mut self, task: &TaskLine) -> Result<TaskDemand, InputError> {
        let (cost, family) = (task.cost, self.family(task.id));
        if self.mode == FarmMode::Onecore {
            return Ok(TaskDemand { min_cores: 1, max_cores: 1, cost, family });
        }
        let max_cores = task.ranks.max_cores.clamp(1, self.widest);
        let min_cores = task.ranks.min_cores.unwrap_or(if self.shrinks { 1 } else { max_cores });
        if min_cores > max_cores {
            let cause =
                format!("the task needs {min_cores} cores, and can have at most {max_cores} here");
            return Err(InputError::at(task.line as usize, cause));
        }
        Ok(TaskDemand { min_cores, max_cores, cost, family })
    }

    /// A warning, if a task asks for an exact number of cores and gets a different number.
    pub fn resize_warning(&self, task: &TaskLine) -> Option<InputError> {
        let (asked, given) = (task.ranks.max_cores, task.ranks.max_cores.clamp(1, self.widest));
        let is_exact = task.ranks.min_cores.is_none() && self.mode != FarmMode::Onecore;
        (is_exact && asked != given).then(|| {
            InputError::at(
                task.line as usize,
                format!("the task asks for {asked} cores and gets {given}"),
            )
        })
    }

    /// Numbers a task's family, which is the part of its id before the first digit: `align7` and
    /// `align12_b` are of one family.
    fn family(&mut self, id: &str) -> u16 {
        let stem = id.split(|c: char| c.is_ascii_digit()).next().unwrap_or_default();
        let next = self.families.len();
        self.families.get(stem).copied().unwrap_or_else(|| {
            if next < MAX_FAMILIES {
                self.families.insert(stem.into(), next as u16);
            }
            next as u16
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::input::commands::TaskList;

    #[test]
    fn requests_are_kept_unless_they_cannot_be() {
        let mut commands = TaskList::default();
        commands.extend(b"a 7 1\nb 0 1\nc 100 1\nd 2-100 1\ne 9-16 1\n", |it| panic!("{it:?}"));
        let widths = |mode, shrinks| {
            let mut demands = DemandFitter::new(mode, 8, shrinks);
            let width =
                |(_, task)| demands.of(&task).map_or((0, 0), |it| (it.min_cores, it.max_cores));
            commands.since(0).map(width).collect::<Vec<_>>()
        };
        assert_eq!(widths(FarmMode::Mpi, false), [(7, 7), (1, 1), (8, 8), (2, 8), (0, 0)]);
        assert_eq!(widths(FarmMode::Mpi, true), [(1, 7), (1, 1), (1, 8), (2, 8), (0, 0)]);
        assert_eq!(widths(FarmMode::Onecore, false), [(1, 1); 5]);
    }
}
