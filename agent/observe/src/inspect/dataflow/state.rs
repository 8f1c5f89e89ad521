//! What the analysis knows of registers and memory at one instruction.

use std::collections::BTreeMap;

use iced_x86::{
    Code, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};

use crate::inspect::unwind_rules::{PRESERVED, StackFrame};

/// The most arguments that are followed.
pub(crate) const ARGUMENTS: usize = 12;
/// The most copies of arguments in memory that are followed.
const MAX_CELLS: usize = 128;
/// The DWARF numbers of the registers that take the first arguments. The rest are on the stack.
const IN_REGISTERS: [usize; 6] = [5, 4, 1, 2, 8, 9];
/// The DWARF number of `rsp`, even in an arm64 build, where a state is created but no instruction
/// is decoded.
const STACK_POINTER: usize = 7;

/// A call's arguments by position, where known. The upper half of an `int` is undefined.
pub(crate) type Arguments = [Option<u64>; ARGUMENTS];

/// The base of a memory location. Its value is not known until the process is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Base {
    /// The stack pointer at the function's start.
    Stack,
    /// The present value of this register.
    Register(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Value {
    Argument(usize),
    /// An offset from [`Base::Stack`].
    Local(i64),
    Constant(u64),
    /// The word at this address.
    Global(u64),
    /// An offset read from the jump table at this address.
    Offset(u64),
    Case(u64),
}

/// An argument in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct StoredArgument {
    argument: usize,
    /// Whether the copy was pushed as a callee's argument, which the callee may overwrite.
    is_pushed: bool,
}

pub(super) enum JumpTarget {
    At(u64),
    Table(u64),
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Facts {
    /// What each register holds, by DWARF number.
    registers: [Option<Value>; 16],
    cells: BTreeMap<(Base, i64), StoredArgument>,
    /// A bit for each argument that takes all 64 bits.
    wide: u16,
}

fn number(register: Register) -> Option<usize> {
    const DWARF: [usize; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    register.is_gpr().then(|| DWARF[register.full_register().number()])
}

fn is_write(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

impl Facts {
    fn empty(wide: u16) -> Self {
        let mut registers = [None; 16];
        registers[STACK_POINTER] = Some(Value::Local(0));
        Self { registers, cells: BTreeMap::new(), wide }
    }

    pub fn at_entry(wide: u16, wanted: u16) -> Self {
        let mut state = Self::empty(wide);
        for argument in (0..ARGUMENTS).filter(|it| wanted >> it & 1 == 1) {
            state.pass(argument, argument);
        }
        state
    }

    fn pass(&mut self, position: usize, argument: usize) {
        match IN_REGISTERS.get(position) {
            Some(&register) => self.registers[register] = Some(Value::Argument(argument)),
            None => {
                let offset = 8 * (1 + position - IN_REGISTERS.len()) as i64;
                self.cells
                    .insert((Base::Stack, offset), StoredArgument { argument, is_pushed: false });
            }
        }
    }

    /// The state at the start of the function that is about to be called.
    pub fn into_callee(self) -> Self {
        let mut callee = Self::empty(self.wide);
        for position in 0..ARGUMENTS {
            let value = match IN_REGISTERS.get(position) {
                Some(&register) => self.registers[register],
                None => self.on_stack(8 * (position - IN_REGISTERS.len()) as i64),
            };
            if let Some(Value::Argument(argument)) = value {
                callee.pass(position, argument);
            }
        }
        callee
    }

    /// The constant register arguments of the function that is about to be called.
    pub fn constants(&self) -> Arguments {
        std::array::from_fn(|position| match self.registers[*IN_REGISTERS.get(position)?]? {
            Value::Constant(it) if self.wide >> position & 1 == 1 => Some(it),
            Value::Constant(it) => Some(it & u64::from(u32::MAX)),
            _ => None,
        })
    }

    fn on_stack(&self, offset: i64) -> Option<Value> {
        let cell = self.cells.get(&self.address(Register::RSP, offset)?)?;
        Some(Value::Argument(cell.argument))
    }

    pub fn is_frameless(&self) -> bool {
        self.address(Register::RSP, 0) == Some((Base::Stack, 0))
    }

    /// Keeps only the facts that also hold in `other`. Returns whether any fact was dropped.
    pub fn meet(&mut self, other: &Self) -> bool {
        let before = (self.registers, self.cells.len());
        for (ours, theirs) in self.registers.iter_mut().zip(other.registers) {
            ours.take_if(|ours| Some(*ours) != theirs);
        }
        self.cells.retain(|address, cell| other.cells.get(address) == Some(cell));
        before != (self.registers, self.cells.len())
    }

    fn get(&self, register: Register) -> Option<Value> {
        self.fit(self.registers[number(register)?]?, register.size())
    }

    /// The value, if a move of this many bytes copies all of it.
    fn fit(&self, value: Value, bytes: usize) -> Option<Value> {
        let is_int = match value {
            Value::Argument(argument) => self.wide >> argument & 1 == 0,
            Value::Constant(constant) => constant >> 32 == 0,
            _ => false,
        };
        (bytes == 8 || (bytes == 4 && is_int)).then_some(value)
    }

    fn address(&self, base: Register, displacement: i64) -> Option<(Base, i64)> {
        Some(match self.get(base) {
            Some(Value::Local(offset)) => (Base::Stack, offset.wrapping_add(displacement)),
            _ => (Base::Register(number(base).filter(|_| base.size() == 8)?), displacement),
        })
    }

    fn operand_address(&self, it: &Instruction) -> Option<(Base, i64)> {
        let is_plain = it.memory_index() == Register::None && !it.has_segment_prefix();
        self.address(it.memory_base(), it.memory_displacement64() as i64).filter(|_| is_plain)
    }

    fn operand(&self, it: &Instruction, index: u32) -> Option<Value> {
        let bytes = it.memory_size().size();
        match (index < it.op_count()).then(|| it.op_kind(index))? {
            OpKind::Register => self.get(it.op_register(index)),
            OpKind::Memory if it.is_ip_rel_memory_operand() => {
                self.fit(Value::Global(it.memory_displacement64()), bytes)
            }
            OpKind::Memory if it.memory_index_scale() == 4 && it.mnemonic() == Mnemonic::Movsxd => {
                let Value::Constant(table) = self.get(it.memory_base())? else { return None };
                Some(Value::Offset(table))
            }
            OpKind::Memory => self
                .fit(Value::Argument(self.cells.get(&self.operand_address(it)?)?.argument), bytes),
            _ => it.try_immediate(index).ok().map(Value::Constant),
        }
    }

    /// The value that an instruction writes to its first operand, if the analysis tracks such
    /// values.
    fn result(&self, it: &Instruction) -> Option<Value> {
        match (it.mnemonic(), self.operand(it, 0), self.operand(it, 1)) {
            (Mnemonic::Push, value, _) | (Mnemonic::Mov, _, value) => value,
            (Mnemonic::Movsxd, _, value) => value.filter(|it| !matches!(it, Value::Constant(_))),
            (Mnemonic::Xor, ..) if it.op0_register() == it.op1_register() => {
                Some(Value::Constant(0))
            }
            (Mnemonic::Lea, ..) if it.is_ip_rel_memory_operand() => {
                Some(Value::Constant(it.memory_displacement64()))
            }
            (Mnemonic::Add, Some(Value::Offset(table)), Some(Value::Constant(same))) => {
                (table == same).then_some(Value::Case(table))
            }
            _ => None,
        }
    }

    /// If an instruction copies or offsets a pointer: the register written, and where it now
    /// points.
    fn aim(&self, it: &Instruction) -> Option<(usize, (Base, i64))> {
        let (target, amount) = (it.op0_register(), || Some(it.try_immediate(1).ok()? as i64));
        let address = match it.mnemonic() {
            Mnemonic::Push | Mnemonic::Pop => {
                let top = self.address(Register::RSP, it.stack_pointer_increment().into())?;
                return Some((STACK_POINTER, top));
            }
            Mnemonic::Mov => self.address(it.op1_register(), 0),
            Mnemonic::Lea => self.operand_address(it),
            Mnemonic::Add => self.address(target, amount()?),
            Mnemonic::Sub => self.address(target, amount()?.wrapping_neg()),
            _ => None,
        };
        number(target).filter(|_| target.size() == 8).zip(address)
    }

    fn forget(&mut self, register: usize) {
        self.registers[register] = None;
        self.cells.retain(|&(base, _), _| base != Base::Register(register));
    }

    pub fn apply(&mut self, it: &Instruction, factory: &mut InstructionInfoFactory) {
        if it.mnemonic() == Mnemonic::Call || it.code() == Code::Syscall {
            let scratch = (0..16).filter(|it| !PRESERVED.contains(it) && *it != STACK_POINTER);
            for register in scratch {
                self.forget(register);
            }
            return self.cells.retain(|_, cell| !cell.is_pushed);
        }
        let (result, aim, is_pushed) =
            (self.result(it), self.aim(it), it.mnemonic() == Mnemonic::Push);
        let stored_at = match it.op0_kind() {
            _ if is_pushed => aim.map(|(_, top)| top),
            OpKind::Memory => self.operand_address(it),
            _ => None,
        };
        let effects = factory.info(it);
        for write in effects.used_memory().iter().filter(|it| is_write(it.access())) {
            self.overwrite(write);
        }
        if let (Some(Value::Argument(argument)), Some(address)) = (result, stored_at) {
            self.cells.insert(address, StoredArgument { argument, is_pushed });
        }
        let carried =
            aim.map(|(register, from)| self.seen_from(register, from)).unwrap_or_default();
        let written = effects.used_registers().iter().filter(|used| is_write(used.access()));
        for register in written.filter_map(|used| number(used.register())) {
            self.forget(register);
        }
        self.cells.extend(carried);
        while self.cells.len() > MAX_CELLS {
            self.cells.pop_last();
        }
        if let Some((register, (Base::Stack, offset))) = aim {
            self.registers[register] = Some(Value::Local(offset));
        } else if let Some(register) = number(it.op0_register()).filter(|_| !is_pushed)
            && let Some(value) = result
        {
            self.registers[register] = self.fit(value, it.op0_register().size());
        }
    }

    /// The cells that are addressed from a pointer, re-addressed from a register that is about to
    /// be derived from that pointer.
    fn seen_from(
        &self,
        register: usize,
        (from, shift): (Base, i64),
    ) -> Vec<((Base, i64), StoredArgument)> {
        let behind =
            self.cells.iter().filter(|((base, _), _)| *base == from && from != Base::Stack);
        behind
            .map(|(&(_, at), &cell)| ((Base::Register(register), at.wrapping_sub(shift)), cell))
            .collect()
    }

    fn overwrite(&mut self, write: &UsedMemory) {
        let Some((base, start)) = self.address(write.base(), write.displacement() as i64) else {
            return;
        };
        // A `rep` string instruction has no fixed size. On the stack, assume that it stays inside
        // the frame.
        let end = match write.memory_size().size() {
            0 if base == Base::Stack => 0,
            0 => i64::MAX,
            bytes => start.saturating_add(bytes as i64),
        };
        let wide = self.wide;
        self.cells.retain(|&(other, at), cell| {
            let bytes = if wide >> cell.argument & 1 == 1 { 8 } else { 4 };
            other != base || at >= end || at.saturating_add(bytes) <= start
        });
    }

    /// Where a call or a jump goes.
    pub fn destination(&self, it: &Instruction, word: impl Fn(u64) -> Option<u64>) -> JumpTarget {
        let evaluate = |value| match value {
            Value::Constant(address) => Some(address),
            Value::Global(address) => word(address),
            _ => None,
        };
        let through_table = || {
            let table = evaluate(self.get(it.memory_base())?)?;
            word(table.wrapping_add(it.memory_displacement64()))
        };
        let target = match (it.op0_kind(), self.operand(it, 0)) {
            (OpKind::NearBranch64, _) => Some(it.near_branch64()),
            (_, Some(Value::Case(table))) => return JumpTarget::Table(table),
            (_, Some(value)) => evaluate(value),
            (OpKind::Memory, None) if it.memory_index() == Register::None => through_table(),
            _ => None,
        };
        target.map_or(JumpTarget::Unknown, JumpTarget::At)
    }

    /// Reads the arguments from a frame that is in this state. An argument whose copies disagree is
    /// left unknown.
    pub fn read(&self, frame: &StackFrame, word: impl Fn(u64) -> Option<u64>) -> Arguments {
        let held = || {
            let kept = PRESERVED.iter().chain([&STACK_POINTER]);
            kept.filter_map(|&it| Some((self.registers.get(it).copied()??, frame.registers[it]?)))
        };
        let locate = |base, offset: i64| match base {
            Base::Register(register) => {
                Some(frame.registers[register]?.wrapping_add_signed(offset))
            }
            Base::Stack => held().find_map(|(value, actual)| match value {
                Value::Local(at) => Some(actual.wrapping_add_signed(offset.wrapping_sub(at))),
                _ => None,
            }),
        };
        std::array::from_fn(|argument| {
            let in_registers = held().filter(|&(it, _)| it == Value::Argument(argument));
            let cells =
                self.cells.iter().filter(|(_, it)| it.argument == argument && !it.is_pushed);
            let in_cells = cells.filter_map(|(&(base, offset), _)| word(locate(base, offset)?));
            let mask = if self.wide >> argument & 1 == 1 { u64::MAX } else { u32::MAX.into() };
            let mut copies = in_registers.map(|(_, it)| it).chain(in_cells).map(|it| it & mask);
            copies.next().filter(|&first| copies.all(|copy| copy == first))
        })
    }
}
