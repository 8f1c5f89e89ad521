//! Recovers the arguments of a call that began before the inspection did.
//!
//! A function keeps its arguments in callee-saved registers, on its stack or in a request object.
//! This dataflow analysis follows them through the function's x86-64 code, from its entry to the
//! call that the thread is now in, and keeps only the locations that hold an argument on *every*
//! path. It needs no debug information and no knowledge of the library's structures. If an argument
//! was only passed on, the analysis continues in the callee.

mod state;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind,
    Register,
};

pub(super) use self::state::Arguments;
use self::state::{ARGUMENTS, Facts, JumpTarget};
use super::address_space::{AddressSpace, PAGE_BYTES};
use super::unwind_rules::StackFrame;

/// The most instructions that are analysed in one function, and the most nested functions.
const MAX_STEPS: usize = 400_000;
const MAX_DEPTH: usize = 5;
/// The most jump targets in one function. A state is stored for each.
const MAX_TARGETS: usize = 1 << 15;
const MAX_CASES: u64 = 1024;
const MAX_INSTRUCTION_BYTES: u64 = 15;

/// What the analysis needs to read from a process.
pub(super) trait ProcessMemory {
    fn instruction_bytes(&self, address: u64, length: u64) -> Option<Vec<u8>>;
    fn word(&self, address: u64) -> Option<u64>;
    /// Whether both addresses are in the same contiguous part of one function.
    fn is_one_piece(&self, first: u64, second: u64) -> bool;
}

impl ProcessMemory for AddressSpace {
    fn instruction_bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        self.instructions(address, length).filter(|_| cfg!(target_arch = "x86_64"))
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.word(address)
    }

    fn is_one_piece(&self, first: u64, second: u64) -> bool {
        self.module(first).is_some_and(|module| {
            let bounds = module.tables.unwind.bounds(first.wrapping_sub(module.bias));
            bounds.is_some_and(|bounds| bounds.contains(&second.wrapping_sub(module.bias)))
        })
    }
}

/// The target of the call that returns to this address, past any PLT stub. `None` for a call
/// through a register.
pub(super) fn callee(memory: &impl ProcessMemory, returns_to: u64) -> Option<u64> {
    let decode = |address: u64| {
        let bytes = memory.instruction_bytes(address, MAX_INSTRUCTION_BYTES + 4)?;
        let mut decoder = Decoder::with_ip(64, &bytes, address, DecoderOptions::NONE);
        decoder.iter().find(|it| it.mnemonic() != Mnemonic::Endbr64)
    };
    let through_table = |it: &Instruction| {
        it.is_ip_rel_memory_operand().then(|| memory.word(it.memory_displacement64()))?
    };
    let call = [5, 6].into_iter().find_map(|length| {
        let call = decode(returns_to.checked_sub(length)?)?;
        (call.mnemonic() == Mnemonic::Call && call.next_ip() == returns_to).then_some(call)
    })?;
    if call.op0_kind() != OpKind::NearBranch64 {
        return through_table(&call);
    }
    let stub = decode(call.near_branch64()).filter(|it| it.mnemonic() == Mnemonic::Jmp);
    stub.as_ref().and_then(through_table).or(Some(call.near_branch64()))
}

/// The arguments of the function that starts at `entry`.
///
/// `frames` are innermost first and end with that function's own, and each is stopped in a call.
/// `wide` has a bit for each argument that is wider than an `int`, and `wanted` has a bit for each
/// argument to recover.
pub(super) fn arguments(
    memory: &impl ProcessMemory,
    mut entry: u64,
    frames: &[StackFrame],
    wide: u16,
    wanted: u16,
) -> Arguments {
    let (mut found, mut state) = (Arguments::default(), Facts::at_entry(wide, wanted));
    for frame in frames.iter().rev().take(MAX_DEPTH) {
        let Some((at_call, call)) = Analysis::new(memory).run(entry, state, frame.resume) else {
            break;
        };
        let here = at_call.read(frame, |address| memory.word(address));
        for (value, here) in found.iter_mut().zip(here) {
            *value = value.or(here);
        }
        let is_missing = |index: usize| wanted >> index & 1 == 1 && found[index].is_none();
        match at_call.destination(&call, |address| memory.word(address)) {
            JumpTarget::At(callee) if (0..ARGUMENTS).any(is_missing) => entry = callee,
            _ => break,
        }
        state = at_call.into_callee();
    }
    found
}

/// The arguments that a caller passes as constants. The caller starts at `start`, and its call
/// returns to `returns_to`.
pub(super) fn constants(
    memory: &impl ProcessMemory,
    start: u64,
    returns_to: u64,
    wide: u16,
) -> Arguments {
    let at_call = Analysis::new(memory).run(start, Facts::at_entry(wide, 0), returns_to);
    at_call.map(|(state, _)| state.constants()).unwrap_or_default()
}

/// For an instruction that can bound the index of a `switch`: the largest index, if known. `None`
/// for other instructions.
fn bound(it: &Instruction) -> Option<Option<u64>> {
    let operand = it.try_immediate(1).ok();
    match it.mnemonic() {
        Mnemonic::Cmp | Mnemonic::And => Some(operand),
        Mnemonic::Shr => {
            Some(operand.and_then(|bits| u64::from(u32::MAX).checked_shr(bits as u32)))
        }
        _ => None,
    }
}

/// Whether the instruction is the stack protector's check. The analysis stops there: what follows
/// is a return or `__stack_chk_fail`, which never returns but would seem to fall into the next
/// code.
fn checks_canary(it: &Instruction) -> bool {
    it.segment_prefix() == Register::FS
        && (it.memory_base(), it.memory_displacement64()) == (Register::None, 0x28)
        && it.mnemonic() != Mnemonic::Mov
}

struct Analysis<'a, M> {
    memory: &'a M,
    pages: HashMap<u64, Vec<u8>>,
    steps: usize,
}

impl<'a, M: ProcessMemory> Analysis<'a, M> {
    fn new(memory: &'a M) -> Self {
        Self { memory, pages: HashMap::new(), steps: 0 }
    }

    fn decode(&mut self, address: u64) -> Option<Instruction> {
        self.steps = Some(self.steps + 1).filter(|&steps| steps <= MAX_STEPS)?;
        let start = address - address % PAGE_BYTES;
        let read = || self.memory.instruction_bytes(start, PAGE_BYTES + MAX_INSTRUCTION_BYTES);
        let page = self.pages.entry(start).or_insert_with(|| read().unwrap_or_default());
        let bytes = page.get((address - start) as usize..)?;
        Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode())
    }

    /// The state that holds on every path from `entry` to the call that returns to `goal`, and that
    /// call. `None` if some path cannot be followed.
    fn run(&mut self, entry: u64, state: Facts, goal: u64) -> Option<(Facts, Instruction)> {
        let mut factory = InstructionInfoFactory::new();
        let mut states = BTreeMap::from([(entry, state)]);
        let mut due = BTreeSet::from([entry]);
        let mut arrival: Option<(Facts, Instruction)> = None;
        while let Some(mut address) = due.pop_first() {
            let (mut state, mut last_case) = (states[&address].clone(), None);
            loop {
                let instruction = self.decode(address)?;
                address = instruction.next_ip();
                last_case = bound(&instruction).unwrap_or(last_case);
                let (mut targets, goes_on) = match instruction.flow_control() {
                    FlowControl::ConditionalBranch => (vec![instruction.near_branch64()], true),
                    FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                        (self.targets(&state, &instruction, last_case)?, false)
                    }
                    FlowControl::Call | FlowControl::IndirectCall => {
                        if address == goal {
                            arrival
                                .get_or_insert_with(|| (state.clone(), instruction))
                                .0
                                .meet(&state);
                        }
                        // A call that ends a function does not return.
                        (Vec::new(), self.memory.is_one_piece(instruction.ip(), address))
                    }
                    flow => (Vec::new(), flow == FlowControl::Next && !checks_canary(&instruction)),
                };
                state.apply(&instruction, &mut factory);
                let joins = goes_on && states.contains_key(&address);
                targets.extend(joins.then_some(address));
                self.steps += targets.len() / 2;
                if states.len() > MAX_TARGETS {
                    return None;
                }
                for target in targets {
                    let has_changed =
                        states.get_mut(&target).is_none_or(|known| known.meet(&state));
                    states.entry(target).or_insert_with(|| state.clone());
                    due.extend(has_changed.then_some(target));
                }
                if joins || !goes_on {
                    break;
                }
            }
        }
        arrival
    }

    /// The possible targets of a jump. For a `switch`, `last` is the last index of its jump table.
    fn targets(&self, state: &Facts, jump: &Instruction, last: Option<u64>) -> Option<Vec<u64>> {
        let case = |table: u64, index: u64| {
            let offset = self.memory.word(table.checked_add(4 * index)?)? as i32;
            table.checked_add_signed(offset.into())
        };
        match state.destination(jump, |address| self.memory.word(address)) {
            JumpTarget::At(target) => Some(vec![target]),
            JumpTarget::Table(table) => {
                (0..=last.filter(|&last| last < MAX_CASES)?).map(|it| case(table, it)).collect()
            }
            // An unknown target is harmless if the frame has been popped: the jump is a tail call.
            JumpTarget::Unknown => state.is_frameless().then(Vec::new),
        }
    }
}
