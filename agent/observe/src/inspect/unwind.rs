//! Walks a stack by `.eh_frame`, and restores each frame's registers on the way.
//!
//! The sampler's unwinder is faster, but restores only the registers that unwinding needs. Argument
//! recovery needs every callee-saved register.

use super::address_space::AddressSpace;
use super::unwind_rules::{Registers, STACK_POINTER, StackFrame, UnwindStep};

const MAX_FRAMES: usize = 96;
#[derive(Clone)]
pub(super) struct Stack {
    /// The frames, innermost first.
    pub frames: Vec<StackFrame>,
    /// Whether the frames reach the thread's entry point.
    pub is_whole: bool,
}

/// Unwinds a thread's stack. `copy` is the thread's memory from its stack pointer upwards.
pub(super) fn unwind(
    space: &AddressSpace,
    instruction: u64,
    registers: Registers,
    copy: &[u8],
) -> Stack {
    let in_copy = |address: u64| {
        let rest =
            copy.get(usize::try_from(address.checked_sub(registers[STACK_POINTER]?)?).ok()?..)?;
        rest.first_chunk().map(|&word| u64::from_ne_bytes(word))
    };
    // Read past the copy from the live process. The outer frames there do not change while a call
    // lasts.
    let read = |address| in_copy(address).or_else(|| space.word(address));
    let mut frame = StackFrame { resume: instruction, inside: instruction, registers };
    let mut stack = Stack { frames: Vec::new(), is_whole: false };
    while stack.frames.len() < MAX_FRAMES && space.file_name(frame.inside).is_some() {
        stack.frames.push(frame);
        let step = match space.module(frame.inside) {
            Some(module) => module.tables.unwind.step(frame.inside.wrapping_sub(module.bias)),
            // The vDSO has no file, but it has frame pointers.
            None => Some(UnwindStep::by_frame_pointer()),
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
