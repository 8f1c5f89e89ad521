//! Walks a stack by `.eh_frame`, and restores each frame's registers on the way.
//!
//! The sampler's unwinder is faster, but keeps only what it needs to go on. A call's arguments can
//! be in any register that its callees have saved.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use gimli::{CfaRule, RegisterRule};

use super::space::Space;
use crate::binary::elf::{Frames, Image};
use crate::binary::remote::ADDRESS_BITS;

const MAX_FRAMES: usize = 96;
const ARM: bool = cfg!(target_arch = "aarch64");

// Registers by their DWARF numbers.
pub(super) const STACK_POINTER: usize = if ARM { 31 } else { 7 };
const FRAME_POINTER: usize = if ARM { 29 } else { 6 };
const RETURN_ADDRESS: usize = if ARM { 30 } else { 16 };
/// Those that a call leaves as they were.
pub(super) const PRESERVED: &[usize] =
    if ARM { &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29] } else { &[3, 6, 12, 13, 14, 15] };

/// By DWARF number, where known.
pub(super) type Registers = [Option<u64>; 32];

/// One function's activation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Frame {
    /// Where it goes on: a return address in all but the innermost frame.
    pub resume: u64,
    /// An address inside the instruction that it is at.
    pub inside: u64,
    pub registers: Registers,
}

#[derive(Clone)]
pub(super) struct Stack {
    /// The innermost first.
    pub frames: Vec<Frame>,
    /// Whether they go back to the start of the thread.
    pub is_whole: bool,
}

/// How to get from a frame to its caller's.
#[derive(Clone)]
pub(super) struct Step {
    /// The register and offset that give the caller's stack pointer.
    base: (usize, i64),
    /// Registers, with their offsets from there.
    saved: Vec<(usize, i64)>,
    is_outermost: bool,
}

pub(super) struct UnwindTable {
    frames: Frames,
    steps: RefCell<HashMap<u64, Option<Step>>>,
}

impl UnwindTable {
    pub fn read(image: &Image) -> Self {
        Self { frames: Frames::read(image).unwrap_or_default(), steps: RefCell::default() }
    }

    /// The function, or the separate part of one, that holds an address in the file.
    pub fn bounds(&self, address: u64) -> Option<Range<u64>> {
        self.frames.bounds(address)
    }

    pub fn step(&self, address: u64) -> Option<Step> {
        self.steps.borrow_mut().entry(address).or_insert_with(|| self.work_out(address)).clone()
    }

    fn work_out(&self, address: u64) -> Option<Step> {
        let row = self.frames.row(address)?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        let mut step =
            Step { base: (register.0.into(), offset), saved: vec![], is_outermost: false };
        for (register, rule) in row.registers() {
            let register = usize::from(register.0);
            match *rule {
                _ if register != RETURN_ADDRESS && !PRESERVED.contains(&register) => {}
                RegisterRule::Offset(offset) => step.saved.push((register, offset)),
                RegisterRule::Undefined if register == RETURN_ADDRESS => step.is_outermost = true,
                RegisterRule::SameValue => {}
                _ => return None,
            }
        }
        Some(step)
    }
}

/// `copy` is the thread's memory from its stack pointer upwards.
pub(super) fn unwind(space: &Space, instruction: u64, registers: Registers, copy: &[u8]) -> Stack {
    let in_copy = |address: u64| {
        let rest =
            copy.get(usize::try_from(address.checked_sub(registers[STACK_POINTER]?)?).ok()?..)?;
        rest.first_chunk().map(|&word| u64::from_ne_bytes(word))
    };
    // Beyond the copy are the outer frames, which keep still while a call lasts.
    let read = |address| in_copy(address).or_else(|| space.word(address));
    let mut frame = Frame { resume: instruction, inside: instruction, registers };
    let mut stack = Stack { frames: Vec::new(), is_whole: false };
    while stack.frames.len() < MAX_FRAMES && space.file_name(frame.inside).is_some() {
        stack.frames.push(frame);
        let step = match space.module(frame.inside) {
            Some(module) => module.code.unwind.step(frame.inside.wrapping_sub(module.bias)),
            // The vDSO has no file, but it has frame pointers.
            None => Some(Step {
                base: (FRAME_POINTER, 16),
                saved: vec![(FRAME_POINTER, -16), (RETURN_ADDRESS, -8)],
                is_outermost: false,
            }),
        };
        stack.is_whole = step.as_ref().is_some_and(|step| step.is_outermost);
        let Some(caller) = step.filter(|_| !stack.is_whole).and_then(|it| it.take(&frame, read))
        else {
            break;
        };
        frame = caller;
    }
    stack
}

impl Step {
    fn take(&self, frame: &Frame, read: impl Fn(u64) -> Option<u64>) -> Option<Frame> {
        let top = (*frame.registers.get(self.base.0)?)?.checked_add_signed(self.base.1)?;
        let mut registers = Registers::default();
        // Only the innermost frame can have its return address in a register.
        for &register in PRESERVED.iter().chain([&RETURN_ADDRESS]) {
            registers[register] = frame.registers[register];
        }
        for &(register, offset) in &self.saved {
            let address = top.checked_add_signed(offset)?;
            // An epilogue pops registers without saying so; they then hold their old values.
            if Some(address) >= frame.registers[STACK_POINTER] {
                registers[register] = read(address);
            }
        }
        registers[STACK_POINTER] = Some(top);
        let resume = registers[RETURN_ADDRESS].take()? & ADDRESS_BITS;
        Some(Frame { resume, inside: resume.checked_sub(1)?, registers })
    }
}
