//! Watches one thread for the length of a look.

use std::collections::{BTreeMap, VecDeque};
use std::{fs, io};

use lockstep_abi::Function;
use lockstep_sys::remote::{self, BlockedThread};

use super::address_space::Space;
use super::perf_events::{PERIOD_NS, STACK_BYTES, Samples, Tripwire};
use super::position::{Call, Place};
use super::unwind::{Stack, unwind};
use super::unwind_rules::{Registers, STACK_POINTER};

/// How many stacks are kept. A sample in a function's own loop hides that function's frame.
const KEPT_STACKS: usize = 8;

/// What the scheduler says of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Running,
    Asleep,
    InIo,
    Stopped,
    Gone,
}

/// Whether a thread has stayed in the first call that it was seen in.
enum Vigil {
    NotBegun,
    /// The tripwire is where the call returns to. `seen_s` counts only what came after it was laid.
    Kept {
        call: Call,
        tripwire: io::Result<Tripwire>,
        seen_s: f64,
    },
    Broken,
}

pub(super) struct Thread {
    pub tid: u32,
    pub state: State,
    /// Opened when it is first seen to run.
    samples: Option<io::Result<Samples>>,
    vigil: Vigil,
    /// The newest first.
    pub stacks: VecDeque<(Place, Stack)>,
    /// Seconds in each function, and with `None` outside MPI.
    pub seconds: BTreeMap<Option<Function>, f64>,
    /// The latest stack in each of those.
    pub examples: BTreeMap<Option<Function>, (Place, Stack)>,
    pub running_s: f64,
    pub asleep_s: f64,
    pub in_io_s: f64,
}

impl Thread {
    pub fn new(tid: u32) -> Self {
        Self {
            tid,
            state: State::Gone,
            samples: None,
            vigil: Vigil::NotBegun,
            stacks: VecDeque::new(),
            seconds: BTreeMap::new(),
            examples: BTreeMap::new(),
            running_s: 0.0,
            asleep_s: 0.0,
            in_io_s: 0.0,
        }
    }

    pub fn read_state(&mut self, pid: u32) {
        let stat = fs::read(format!("/proc/{pid}/task/{}/stat", self.tid)).unwrap_or_default();
        let stat = String::from_utf8_lossy(&stat);
        self.state = match stat.rsplit_once(") ").and_then(|(_, rest)| rest.chars().next()) {
            Some('R') => State::Running,
            Some('D') => State::InIo,
            Some('T' | 't') => State::Stopped,
            None | Some('Z' | 'X') => State::Gone,
            Some(_) => State::Asleep,
        };
    }

    /// Takes in the last `elapsed_s`. That is 0 for time in which the thread was not allowed to run.
    pub fn advance(&mut self, space: &Space, elapsed_s: f64) {
        let mut taken = Vec::new();
        if let Some(Ok(samples)) = &mut self.samples {
            samples.drain(|at, registers, copy| taken.push(unwind(space, at, registers, copy)));
        }
        for stack in taken {
            self.running_s += PERIOD_NS as f64 / 1e9;
            self.record(space, stack, PERIOD_NS as f64 / 1e9);
        }
        match self.state {
            State::Running => {
                self.samples.get_or_insert_with(|| Samples::open(self.tid));
            }
            State::Gone => {}
            state => {
                if state == State::InIo {
                    self.in_io_s += elapsed_s;
                } else {
                    self.asleep_s += elapsed_s;
                }
                if let Some(stack) = self.stack_at_rest(space) {
                    self.record(space, stack, elapsed_s);
                }
            }
        }
        if let (Vigil::NotBegun, Some(&(Place::Call(call), _))) = (&self.vigil, self.stacks.front())
        {
            let tripwire = Tripwire::lay(self.tid, call.returns_to);
            // Samples from before now say nothing of what the tripwire has seen.
            if let Some(Ok(samples)) = &mut self.samples {
                samples.drain(|_, _, _| {});
            }
            self.vigil = Vigil::Kept { call, tripwire, seen_s: 0.0 };
        }
    }

    fn stack_at_rest(&self, space: &Space) -> Option<Stack> {
        let rest = BlockedThread::of(space.pid, self.tid)?;
        let mut copy = [0; STACK_BYTES];
        let length = remote::read(space.pid, rest.stack, &mut copy);
        // It may have woken while its stack was copied.
        BlockedThread::of(space.pid, self.tid).filter(|again| *again == rest)?;
        let mut registers = Registers::default();
        registers[STACK_POINTER] = Some(rest.stack);
        Some(unwind(space, rest.instruction, registers, &copy[..length]))
    }

    fn record(&mut self, space: &Space, stack: Stack, seconds: f64) {
        let place = Place::of(space, &stack);
        let function = match place {
            Place::Call(call) => Some(call.function),
            Place::Outside => None,
            Place::Lost => return,
        };
        match &mut self.vigil {
            Vigil::Kept { call, seen_s, .. } if place == Place::Call(*call) => *seen_s += seconds,
            Vigil::NotBegun if function.is_some() => {}
            vigil => *vigil = Vigil::Broken,
        }
        *self.seconds.entry(function).or_default() += seconds;
        self.examples.insert(function, (place, stack.clone()));
        self.stacks.truncate(KEPT_STACKS - 1);
        self.stacks.push_front((place, stack));
    }

    /// For how long its place was known.
    pub fn seen_s(&self) -> f64 {
        self.seconds.values().sum()
    }

    pub fn in_mpi_s(&self) -> f64 {
        self.seen_s() - self.seconds.get(&None).unwrap_or(&0.0)
    }

    /// The one call that it was seen in, unless that is known to have returned. With it, for how
    /// long it is known not to have, or why that cannot be known.
    pub fn sole_call(&self) -> Option<(Call, Result<f64, &io::Error>)> {
        let Vigil::Kept { call, tripwire, seen_s } = &self.vigil else { return None };
        match tripwire {
            Ok(tripwire) => tripwire.is_intact().then_some((*call, Ok(*seen_s))),
            Err(error) => Some((*call, Err(error))),
        }
    }

    pub fn sampling_error(&self) -> Option<&io::Error> {
        self.samples.as_ref()?.as_ref().err()
    }
}
