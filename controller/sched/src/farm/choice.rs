//! Chooses the task that starts next, and its number of cores (its *width*).
//!
//! Starting the widest first packs well, since narrow tasks remain to fill the gaps. Starting the
//! longest first ends well, since no long task is left to run alone. So tasks are ordered by width,
//! except that a task goes first once it is *urgent*: long compared with the farm's remaining time.
//! If the first task does not fit, cores are reserved for it, and other tasks are backfilled only
//! if they would not delay it.

use std::cmp::Reverse;

use super::backlog::{WaitingTask, work};
use super::state::FarmState;
use super::task::TaskId;

const SHUFFLES: u64 = 16;

/// The parameters of the task order. The scheduler picks the best by dry runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct OrderingRule {
    /// A task is urgent if it would take at least this share of the farm's remaining time.
    urgent_from: f64,
    /// Whether cores are reserved for the first task in the order even if it is not urgent.
    always_reserves: bool,
    /// The seed of a slight random perturbation of the order, or 0 for none.
    shuffle: u64,
}

impl OrderingRule {
    pub const DEFAULT: Self = Self { urgent_from: 0.4, always_reserves: false, shuffle: 0 };

    /// Every unperturbed rule, followed by up to `shuffled` perturbed variants.
    pub fn all(shuffled: usize) -> impl Iterator<Item = Self> {
        let plain =
            [0.4, 0.7, 0.95, 0.15, 0.0, f64::INFINITY].into_iter().flat_map(|urgent_from| {
                [false, true].map(|always_reserves| Self {
                    urgent_from,
                    always_reserves,
                    shuffle: 0,
                })
            });
        let again = plain.clone();
        let variants = move |shuffle| again.clone().map(move |rule| Self { shuffle, ..rule });
        plain.chain((1..=SHUFFLES).flat_map(variants).take(shuffled))
    }

    /// The factor, from 1 to 1.5, by which the shuffle stretches a task's expected run time.
    fn bias(self, task: TaskId) -> f64 {
        let hash = (self.shuffle * (u64::from(task.0) + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        1.0 + (hash >> 32) as f64 / 2_f64.powi(33)
    }
}

/// A task's sort key. The task with the greatest priority starts first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct TaskPriority {
    is_urgent: bool,
    width_unless_urgent: u32,
    seconds: f64,
    age: Reverse<TaskId>,
}

#[derive(Clone, Copy)]
pub(super) struct TaskChoice {
    pub class: usize,
    pub entry: WaitingTask,
    pub width: u32,
    /// A node that the task must not use, because its cores are reserved.
    pub avoid: Option<usize>,
    priority: TaskPriority,
}

/// Cores that are held back, as they become free, for a task that does not fit yet.
struct CoreReservation {
    /// The expected seconds until enough cores are free.
    wait: f64,
    /// How many cores beyond the task's need will be free by then. Any task may use those.
    spare: u32,
    /// The node with the reserved cores. `None` if the task spans nodes.
    node: Option<usize>,
}

/// One pass that hands out the free cores. It makes at most one reservation.
pub(super) struct SchedulingPass {
    rule: OrderingRule,
    now: f64,
    /// The farm's remaining seconds, if all work were spread evenly over the cores.
    horizon: f64,
    reservation: Option<CoreReservation>,
}

impl SchedulingPass {
    pub fn new(farm: &FarmState, rule: OrderingRule, now: f64) -> Self {
        // Computing the horizon visits every running task, and cannot change the order if all tasks
        // have one class and one width.
        let is_uniform =
            matches!(&farm.backlog.classes[..], [only] if only.min_cores == only.max_cores);
        let horizon = if is_uniform { 0.0 } else { farm.horizon(now) };
        Self { rule, now, horizon, reservation: None }
    }

    pub fn next(&mut self, farm: &FarmState) -> Option<TaskChoice> {
        if farm.pool.free() == 0 {
            return None;
        }
        let on_a_node = farm.pool.room_on_a_node(None);
        let room = |class: usize| {
            let spans = farm.pool.spans(farm.backlog.classes[class].max_cores);
            if spans { farm.pool.free() } else { on_a_node }
        };
        let classes = 0..farm.backlog.classes.len();
        let longest =
            |class, room| self.fit(farm, class, *farm.backlog.classes[class].waiting.last()?, room);

        let Some(reservation) = &self.reservation else {
            let first = best(classes.clone().filter_map(|it| longest(it, farm.pool.widest())))?;
            if let Some(choice) = longest(first.class, room(first.class)) {
                return Some(choice);
            }
            if !first.priority.is_urgent && !self.rule.always_reserves {
                return best(classes.filter_map(|class| longest(class, room(class))));
            }
            self.reservation = Some(self.reserve(farm, first));
            return self.next(farm);
        };

        let elsewhere = reservation.node.map_or(0, |node| farm.pool.room_on_a_node(Some(node)));
        let apart =
            |class| Some(TaskChoice { avoid: reservation.node, ..longest(class, elsewhere)? });
        let spare = |class| longest(class, room(class).min(reservation.spare));
        let brief = |class: usize| {
            let state = &farm.backlog.classes[class];
            let width = state.max_cores.min(room(class));
            let cost = reservation.wait * f64::from(width) / farm.backlog.price(class);
            let entry = state.waiting.range(..=(cost as i64, Reverse(TaskId(0)))).next_back()?;
            self.fit(farm, class, *entry, width)
        };
        let fitting = classes.filter(|&class| farm.backlog.classes[class].min_cores <= room(class));
        let choice =
            best(fitting.filter_map(|it| apart(it).or_else(|| spare(it)).or_else(|| brief(it))))?;

        let seconds = farm.core_seconds(choice.class, choice.entry.0) / f64::from(choice.width);
        if let Some(reservation) = &mut self.reservation
            && choice.avoid.is_none()
            && seconds > reservation.wait
        {
            reservation.spare = reservation.spare.saturating_sub(choice.width);
        }
        Some(choice)
    }

    /// The fewest cores that a task should start on now. On fewer it would end after all others.
    fn need(&self, farm: &FarmState, class: usize, entry: WaitingTask) -> u32 {
        let state = &farm.backlog.classes[class];
        let in_time = (farm.core_seconds(class, entry.0) / self.horizon).ceil() as u32;
        in_time.min(state.max_cores).min(farm.pool.widest()).max(state.min_cores)
    }

    fn fit(
        &self,
        farm: &FarmState,
        class: usize,
        entry: WaitingTask,
        room: u32,
    ) -> Option<TaskChoice> {
        if room < self.need(farm, class, entry) {
            return None;
        }
        let max_cores = farm.backlog.classes[class].max_cores;
        let seconds = work(entry.0) * farm.backlog.price(class) / f64::from(max_cores);
        let seconds = seconds * self.rule.bias(entry.1.0);
        let is_urgent = seconds >= self.rule.urgent_from * self.horizon;
        let width_unless_urgent = if is_urgent { 0 } else { max_cores };
        let priority = TaskPriority { is_urgent, width_unless_urgent, seconds, age: entry.1 };
        Some(TaskChoice { class, entry, width: max_cores.min(room), avoid: None, priority })
    }

    /// Frees the running tasks' cores in the order of their expected ends, until `first` would fit.
    fn reserve(&self, farm: &FarmState, first: TaskChoice) -> CoreReservation {
        let need = self.need(farm, first.class, first.entry);
        let spans = farm.pool.spans(farm.backlog.classes[first.class].max_cores);
        let running = farm.running.values();
        let mut ends: Vec<_> = running.map(|it| (farm.seconds_left(it, self.now), it)).collect();
        ends.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (mut free, mut by_node) = (farm.pool.free(), Vec::from_iter(farm.pool.free_by_node()));
        for (wait, task) in ends {
            let cores = || task.cores.iter().filter(|core| !farm.pool.is_lost(core.node));
            for core in cores() {
                by_node[core.node] += 1;
                free += 1;
            }
            let node = cores().map(|core| core.node).max_by_key(|&node| by_node[node]);
            let node = node.filter(|_| !spans);
            let room = if spans { free } else { node.map_or(0, |node| by_node[node]) };
            if let Some(spare) = room.checked_sub(need) {
                return CoreReservation { wait, spare, node };
            }
        }
        CoreReservation { wait: f64::INFINITY, spare: u32::MAX, node: None }
    }
}

fn best(choices: impl Iterator<Item = TaskChoice>) -> Option<TaskChoice> {
    choices.reduce(|best, other| if other.priority > best.priority { other } else { best })
}
