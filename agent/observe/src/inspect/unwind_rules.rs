//! The rules of `.eh_frame` that restore a caller's registers from its callee's frame.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use gimli::{CfaRule, RegisterRule};
use lockstep_sys::remote::ADDRESS_BITS;

use crate::binary::{self, Image, UnwindTable};

const ARM: bool = cfg!(target_arch = "aarch64");

// DWARF register numbers.
pub(super) const STACK_POINTER: usize = binary::STACK_POINTER.0 as usize;
const FRAME_POINTER: usize = binary::FRAME_POINTER.0 as usize;
const RETURN_ADDRESS: usize = if ARM { 30 } else { 16 };
/// The callee-saved registers.
pub(super) const PRESERVED: &[usize] =
    if ARM { &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29] } else { &[3, 6, 12, 13, 14, 15] };

/// Register values by DWARF number, where known.
pub(super) type Registers = [Option<u64>; 32];

/// One frame of an unwound stack.
#[derive(Clone, Copy, Debug)]
pub(super) struct StackFrame {
    /// Where the frame's code resumes: a return address in all but the innermost frame.
    pub resume: u64,
    /// An address inside the frame's current instruction, for symbol and line look-ups.
    pub inside: u64,
    pub registers: Registers,
}

/// How to get from a frame to its caller's.
#[derive(Clone)]
pub(super) struct UnwindStep {
    /// The register and offset that give the caller's stack pointer.
    base: (usize, i64),
    /// The saved registers, each with its offset from the caller's stack pointer.
    saved: Vec<(usize, i64)>,
    pub is_outermost: bool,
}

pub(super) struct UnwindRules {
    frames: UnwindTable,
    steps: RefCell<HashMap<u64, Option<UnwindStep>>>,
}

impl UnwindRules {
    pub fn read(image: &Image) -> Self {
        Self { frames: UnwindTable::read(image).unwrap_or_default(), steps: RefCell::default() }
    }

    /// The function, or the separate cold part of one, that holds an address in the file.
    pub fn bounds(&self, address: u64) -> Option<Range<u64>> {
        self.frames.bounds(address)
    }

    pub fn step(&self, address: u64) -> Option<UnwindStep> {
        self.steps.borrow_mut().entry(address).or_insert_with(|| self.parse_step(address)).clone()
    }

    fn parse_step(&self, address: u64) -> Option<UnwindStep> {
        let row = self.frames.row(address)?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        let mut step =
            UnwindStep { base: (register.0.into(), offset), saved: vec![], is_outermost: false };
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

impl UnwindStep {
    /// The step for code that has no unwind table but keeps frame pointers.
    pub fn by_frame_pointer() -> Self {
        let saved = vec![(FRAME_POINTER, -16), (RETURN_ADDRESS, -8)];
        Self { base: (FRAME_POINTER, 16), saved, is_outermost: false }
    }

    pub fn take(
        &self,
        frame: &StackFrame,
        read: impl Fn(u64) -> Option<u64>,
    ) -> Option<StackFrame> {
        let top = (*frame.registers.get(self.base.0)?)?.checked_add_signed(self.base.1)?;
        let mut registers = Registers::default();
        // Only the innermost frame can have its return address in a register.
        for &register in PRESERVED.iter().chain([&RETURN_ADDRESS]) {
            registers[register] = frame.registers[register];
        }
        for &(register, offset) in &self.saved {
            let address = top.checked_add_signed(offset)?;
            // Compilers do not update the rules as an epilogue pops registers. A slot below the
            // stack pointer has been popped, so the register already holds the caller's value.
            if Some(address) >= frame.registers[STACK_POINTER] {
                registers[register] = read(address);
            }
        }
        registers[STACK_POINTER] = Some(top);
        let resume = registers[RETURN_ADDRESS].take()? & ADDRESS_BITS;
        Some(StackFrame { resume, inside: resume.checked_sub(1)?, registers })
    }
}
