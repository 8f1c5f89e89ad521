//! A node on a virtual clock: ranks with a core each, and one thread that runs the real parking rule.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use lockstep_abi::{CallKind, CallState, Function};
use lockstep_model::Time;
use lockstep_parking::{Neighbours, ParkingRule, RankStates};

/// The step of the clock, and the length of a call that does not wait.
const TICK: Duration = Duration::from_micros(2);
/// The sides of the stencil's periodic grid of ranks.
const GRID: [usize; 3] = [8, 4, 4];

#[derive(Clone, Copy)]
pub struct ParkCosts {
    /// The agent's time for stopping a rank, and for letting it run.
    pub freeze: Duration,
    pub thaw: Duration,
    /// From the start of a thaw until the rank runs.
    pub resume: Duration,
    /// From a call until the agent runs, and the agent's CPU time for waking up.
    pub wake: Duration,
    pub wake_cpu: Duration,
    /// The agent's time for asking whether a rank has run.
    pub look: Duration,
    /// Its time for moving to another core.
    pub migration: Duration,
}

/// The calls that end each step.
#[derive(Clone, Copy, PartialEq)]
pub enum StepEnd {
    /// `MPI_Irecv` and `MPI_Isend` for each of six neighbours, and `MPI_Waitall`.
    Halo,
    /// It completes once all ranks have entered it and all run.
    Allreduce,
}

pub struct ModelJob {
    /// For each rank, the range from which its work in each step is drawn.
    pub work_ms: Vec<Range<f64>>,
    pub end: StepEnd,
}

pub struct ModelOutcome {
    /// The share of the core time that is waiting, with no parks.
    pub waiting: f64,
    /// The share of that which others get: parked time, less the agent's time and the job's delay.
    pub recovered: f64,
    pub slowdown: f64,
    pub agent_cores: f64,
}

struct ModelRank {
    random: fastrand::Rng,
    work_left: Duration,
    /// How many of this step's calls it has begun.
    begun: usize,
    /// In how many steps it has begun all calls, and how many it has ended.
    posted: u32,
    ended: u32,
    called_at: Time,
    /// `None` while it is frozen.
    runs_from: Option<Time>,
    dispatches: u64,
    armed: &'static [CallKind],
}

struct ModelNode {
    now: Time,
    ranks: Vec<ModelRank>,
    states: Vec<CallState>,
    looks: Cell<u32>,
    /// The rank whose core the agent is on. It does not run while the agent does.
    host: usize,
    busy_until: Time,
}

impl RankStates for ModelNode {
    fn states(&self) -> &[CallState] {
        &self.states
    }

    fn call_age(&self, rank: usize) -> Duration {
        self.now.since(self.ranks[rank].called_at)
    }

    fn dispatches(&self, rank: usize) -> Option<u64> {
        self.looks.set(self.looks.get() + 1);
        Some(self.ranks[rank].dispatches + u64::from(self.runs(rank)))
    }
}

impl ModelNode {
    fn runs(&self, rank: usize) -> bool {
        self.ranks[rank].runs_from.is_some_and(|from| from <= self.now)
            && (rank != self.host || self.now >= self.busy_until)
    }
}

/// The time slicer's thread, which does one thing at a time.
struct ModelAgent {
    rule: ParkingRule,
    costs: ParkCosts,
    wake_at: Option<Time>,
    /// The ranks that it has yet to freeze or thaw after its last check.
    changes: VecDeque<usize>,
    cpu: Duration,
}

impl ModelAgent {
    fn tick(&mut self, node: &mut ModelNode) {
        let (now, costs) = (node.now, self.costs);
        let cost = if now < node.busy_until {
            return;
        } else if let Some(index) = self.changes.pop_front() {
            let rank = &mut node.ranks[index];
            rank.runs_from = rank.runs_from.xor(Some(now + costs.resume));
            rank.dispatches += u64::from(rank.runs_from.is_none());
            if rank.runs_from.is_none() { costs.freeze } else { costs.thaw }
        } else if !self.rule.is_parked(node.host)
            && let Some(parked) = (0..node.ranks.len()).find(|&it| self.rule.is_parked(it))
        {
            node.host = parked;
            costs.migration
        } else if self.wake_at.is_some_and(|at| at <= now) {
            let began = Instant::now();
            self.wake_at = self.rule.check(now, node).check_at;
            for (index, rank) in node.ranks.iter_mut().enumerate() {
                rank.armed = self.rule.wake_on(index);
                self.changes.extend(
                    (self.rule.is_parked(index) != rank.runs_from.is_none()).then_some(index),
                );
            }
            costs.wake_cpu + began.elapsed() + costs.look * node.looks.take()
        } else {
            return;
        };
        (node.busy_until, self.cpu) = (now + cost, self.cpu + cost);
    }
}

/// The sums of one run.
#[derive(Default)]
struct ModelTotals {
    wall: Duration,
    waiting: Duration,
    parked: Duration,
    agent: Duration,
}

fn grid_neighbours(rank: usize) -> Vec<usize> {
    let strides = [1, GRID[0], GRID[0] * GRID[1]];
    let along = |(side, stride): (usize, usize)| {
        let place = rank / stride % side;
        [1, side - 1].map(|shift| rank - place * stride + (place + shift) % side * stride)
    };
    GRID.into_iter().zip(strides).flat_map(along).collect()
}

impl ModelJob {
    /// Runs the same steps with and without parks.
    pub fn compare(&self, costs: ParkCosts, steps: u32) -> ModelOutcome {
        let [alone, parked] = [false, true].map(|parks| self.run(costs, steps, parks));
        let (ranks, delay) = (self.work_ms.len() as u32, parked.wall.saturating_sub(alone.wall));
        let freed_s = parked.parked.as_secs_f64() - (parked.agent + delay * ranks).as_secs_f64();
        ModelOutcome {
            waiting: alone.waiting.div_duration_f64(alone.wall * ranks),
            recovered: freed_s / alone.waiting.as_secs_f64(),
            slowdown: delay.div_duration_f64(alone.wall),
            agent_cores: parked.agent.div_duration_f64(parked.wall),
        }
    }

    fn calls(&self) -> Vec<Function> {
        let stems = match self.end {
            StepEnd::Halo => [&["Irecv"; 6][..], &["Isend"; 6], &["Waitall"]].concat(),
            StepEnd::Allreduce => vec!["Allreduce"],
        };
        stems.into_iter().filter_map(Function::from_stem).collect()
    }

    fn draw_work(&self, rank: usize, random: &mut fastrand::Rng) -> Duration {
        let Range { start, end } = self.work_ms[rank];
        Duration::from_secs_f64((start + (end - start) * random.f64()) / 1e3)
    }

    fn start(&self) -> ModelNode {
        let (count, now) = (self.work_ms.len(), Time::default());
        let rank = |index| {
            let mut random = fastrand::Rng::with_seed(index as u64);
            let work_left = self.draw_work(index, &mut random);
            ModelRank {
                random,
                work_left,
                begun: 0,
                posted: 0,
                ended: 0,
                called_at: now,
                runs_from: Some(now),
                dispatches: 0,
                armed: &[],
            }
        };
        ModelNode {
            now,
            ranks: (0..count).map(rank).collect(),
            states: vec![CallState::default(); count],
            looks: Cell::new(0),
            host: 0,
            busy_until: now,
        }
    }

    fn run(&self, costs: ParkCosts, steps: u32, parks: bool) -> ModelTotals {
        let (count, calls, mut node) = (self.work_ms.len(), self.calls(), self.start());
        let peers = Vec::from_iter((0..count).map(grid_neighbours));
        let mut rule = ParkingRule::new(count, false, node.now);
        if self.end == StepEnd::Halo {
            let sends = |(rank, peers): (u32, &Vec<usize>)| {
                (rank, Some(peers.iter().map(|&it| it as u32).collect()))
            };
            rule.neighbours =
                Neighbours::from_traffic(&Vec::from_iter((0..).zip(&peers).map(sends)));
        }
        let (changes, cpu) = Default::default();
        let mut agent =
            ModelAgent { rule, costs, wake_at: parks.then_some(node.now), changes, cpu };
        let (mut totals, mut reduced) = (ModelTotals::default(), 0);
        while node.ranks.iter().all(|rank| rank.ended < steps) {
            agent.tick(&mut node);
            reduced +=
                u32::from((0..count).all(|it| node.ranks[it].posted > reduced && node.runs(it)));
            for (index, peers) in peers.iter().enumerate() {
                let step = node.ranks[index].ended;
                let is_complete = || match self.end {
                    StepEnd::Halo => peers.iter().all(|&it| node.ranks[it].posted > step),
                    StepEnd::Allreduce => reduced > step,
                };
                let is_waiting = node.ranks[index].posted > step;
                let (runs, is_over) = (node.runs(index), is_waiting && is_complete());
                let (rank, state) = (&mut node.ranks[index], &mut node.states[index]);
                totals.waiting += TICK * u32::from(is_waiting);
                if !runs {
                    totals.parked += TICK * u32::from(rank.runs_from.is_none());
                } else if is_over {
                    (rank.ended, rank.begun, state.inside) = (step + 1, 0, None);
                    rank.work_left = self.draw_work(index, &mut rank.random);
                } else if !rank.work_left.is_zero() {
                    rank.work_left = rank.work_left.saturating_sub(TICK);
                } else if let Some(&call) = calls.get(rank.begun) {
                    (state.calls, state.inside) = (state.calls + 1, Some(call));
                    (rank.begun, rank.called_at) = (rank.begun + 1, node.now);
                    rank.posted += u32::from(rank.begun == calls.len());
                    if rank.armed.contains(&call.kind()) {
                        rank.armed = &[];
                        agent.wake_at =
                            agent.wake_at.into_iter().chain([node.now + costs.wake]).min();
                    }
                }
            }
            node.now = node.now + TICK;
        }
        ModelTotals { wall: node.now.0, agent: agent.cpu, ..totals }
    }
}
