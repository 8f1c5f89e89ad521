//! Keeps the stacks that lead into newly loaded code, until there is a map that has it.
//!
//! Their inner frames are the C library's, and would pass for computing or for sleep where the new
//! code is a GPU's runtime or OpenMP's.

use std::collections::BTreeMap;

use lockstep_model::TimePart;

use super::unwinder::{SampledRegisters, StackCopy};

/// The most stacks that are kept for one rank. The time of any others stays unknown.
const MAX_HELD: usize = 128;

pub(super) struct HeldStack {
    pub number: u32,
    /// Why the thread was off the CPU, if it was.
    pub asleep: Option<TimePart>,
    registers: SampledRegisters,
    bytes: Vec<u8>,
}

impl HeldStack {
    pub fn copy(&self) -> StackCopy<'_> {
        StackCopy { registers: self.registers, bytes: &self.bytes }
    }
}

#[derive(Default)]
pub(super) struct HeldStacks {
    /// By the instruction, the stack pointer, the address in the new code, and whether asleep. A
    /// wait is found at the same few of those again and again.
    stacks: BTreeMap<(u64, u64, u64, bool), HeldStack>,
    last_number: u32,
}

impl HeldStacks {
    /// Keeps a stack that was unwound as far as `unmapped`. Returns its number, if there is room.
    pub fn add(&mut self, copy: StackCopy, unmapped: u64, asleep: Option<TimePart>) -> Option<u32> {
        let registers = copy.registers;
        let key = (registers.instruction, registers.stack, unmapped, asleep.is_some());
        if self.stacks.len() >= MAX_HELD && !self.stacks.contains_key(&key) {
            return None;
        }
        let stack = self.stacks.entry(key).or_insert_with(|| {
            self.last_number = self.last_number.wrapping_add(1);
            HeldStack { number: self.last_number, asleep, registers, bytes: copy.bytes.to_vec() }
        });
        Some(stack.number)
    }

    pub fn take(&mut self) -> Vec<HeldStack> {
        std::mem::take(&mut self.stacks).into_values().collect()
    }
}
