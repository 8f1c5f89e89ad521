//! Says what each task asks for.

use std::collections::HashMap;

use lockstep_sched::farm::Demand;
use lockstep_text::InputError;

use super::commands::Task;
use crate::options::Mode;

/// Further kinds of id share the last family.
const MAX_FAMILIES: usize = 16;

/// Fits the requests of tasks to a farm.
pub struct Demands {
    mode: Mode,
    widest: u32,
    shrinks: bool,
    families: HashMap<String, u16>,
}

impl Demands {
    pub fn new(mode: Mode, widest: u32, shrinks: bool) -> Self {
        Self { mode, widest, shrinks, families: HashMap::new() }
    }

    /// Fails for a task whose stated minimum cannot be met.
    pub fn of(&mut self, task: &Task) -> Result<Demand, InputError> {
        let (cost, family) = (task.cost, self.family(task.id));
        if self.mode == Mode::Onecore {
            return Ok(Demand { fewest: 1, most: 1, cost, family });
        }
        let most = task.ranks.most.clamp(1, self.widest);
        let fewest = task.ranks.fewest.unwrap_or(if self.shrinks { 1 } else { most });
        if fewest > most {
            let cause = format!("it needs {fewest} cores, and a task can have at most {most} here");
            return Err(InputError::at(task.line as usize, cause));
        }
        Ok(Demand { fewest, most, cost, family })
    }

    /// Why a task cannot have the number of cores that it names, if so.
    pub fn surprise(&self, task: &Task) -> Option<InputError> {
        let (asked, given) = (task.ranks.most, task.ranks.most.clamp(1, self.widest));
        let is_exact = task.ranks.fewest.is_none() && self.mode != Mode::Onecore;
        (is_exact && asked != given).then(|| {
            InputError::at(
                task.line as usize,
                format!("it asks for {asked} cores and gets {given}"),
            )
        })
    }

    /// `align7` and `align12_b` are of one family.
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
    use crate::input::commands::Commands;

    #[test]
    fn requests_are_kept_unless_they_cannot_be() {
        let mut commands = Commands::default();
        commands.extend(b"a 7 1\nb 0 1\nc 100 1\nd 2-100 1\ne 9-16 1\n", |it| panic!("{it:?}"));
        let widths = |mode, shrinks| {
            let mut demands = Demands::new(mode, 8, shrinks);
            let width = |(_, task)| demands.of(&task).map_or((0, 0), |it| (it.fewest, it.most));
            commands.since(0).map(width).collect::<Vec<_>>()
        };
        assert_eq!(widths(Mode::Mpi, false), [(7, 7), (1, 1), (8, 8), (2, 8), (0, 0)]);
        assert_eq!(widths(Mode::Mpi, true), [(1, 7), (1, 1), (1, 8), (2, 8), (0, 0)]);
        assert_eq!(widths(Mode::Onecore, false), [(1, 1); 5]);
    }
}
