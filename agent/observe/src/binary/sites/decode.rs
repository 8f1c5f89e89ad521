//! Decodes x86-64 and arm64 code, as far as the choice of probe sites needs.

use lockstep_abi::probe::FrameRule;

const ARM: bool = cfg!(target_arch = "aarch64");

/// The frame rule at a function's first instruction, and at the instructions by which it leaves.
pub const BARE_FRAME: FrameRule =
    FrameRule { from_frame_pointer: false, offset: if ARM { 0 } else { 1 } };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionFlow {
    Next,
    Call,
    Jump(u64),
    /// A conditional jump: its target, and x86's condition code if the flags alone decide.
    Branch(u64, Option<u8>),
    /// A jump through a GOT slot, to a function in another file.
    JumpThroughGot,
    IndirectJump,
    Return,
    /// A trap, after which nothing runs.
    Stop,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub address: u64,
    pub flow: InstructionFlow,
    /// Whether the kernel emulates the instruction when it is probed, and so needs no single step.
    pub emulated: bool,
    /// Whether the kernel accepts a probe on the instruction. One refused probe fails a whole link.
    pub probeable: bool,
    /// Whether the instruction is known to leave the argument registers unchanged.
    pub keeps_arguments: bool,
}

/// Decodes a whole function. `None` if any of it is not code, since a probe in the middle of an
/// instruction would corrupt the program.
pub fn decode(bytes: &[u8], address: u64) -> Option<Vec<Instruction>> {
    if ARM { Some(decode_arm64(bytes, address)) } else { decode_x86(bytes, address) }
}

/// Whether an x86-64 function has a `pause`, the hint that a loop is spinning.
pub fn has_pause(function: &[u8]) -> bool {
    use iced_x86::{Code, Decoder, DecoderOptions};

    // The search is much faster than decoding, but also finds these bytes inside other instructions.
    memchr::memmem::find(function, b"\xf3\x90").is_some()
        && Decoder::new(64, function, DecoderOptions::NONE)
            .iter()
            .any(|op| op.code() == Code::Pause)
}

/// Decodes x86-64. The instructions that the kernel emulates are in `branch_setup_xol_ops` and
/// `push_setup_xol_ops`, and those that it refuses are in `is_prefix_bad`, all in
/// `arch/x86/kernel/uprobes.c`.
pub fn decode_x86(bytes: &[u8], address: u64) -> Option<Vec<Instruction>> {
    use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind, Register as R};

    const ARGUMENTS: [R; 6] = [R::RDI, R::RSI, R::RDX, R::RCX, R::R8, R::R9];
    let mut instructions = Vec::with_capacity(bytes.len() / 4);
    for op in Decoder::with_ip(64, bytes, address, DecoderOptions::NONE) {
        if op.is_invalid() {
            return None;
        }
        let flow = match op.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall => InstructionFlow::Call,
            FlowControl::UnconditionalBranch => InstructionFlow::Jump(op.near_branch_target()),
            // iced counts conditions from 1, in the processor's order.
            FlowControl::ConditionalBranch => InstructionFlow::Branch(
                op.near_branch_target(),
                op.is_jcc_short_or_near().then(|| op.condition_code() as u8 - 1),
            ),
            FlowControl::IndirectBranch if op.is_ip_rel_memory_operand() => {
                InstructionFlow::JumpThroughGot
            }
            FlowControl::IndirectBranch => InstructionFlow::IndirectJump,
            FlowControl::Return => InstructionFlow::Return,
            FlowControl::Exception | FlowControl::Interrupt => InstructionFlow::Stop,
            FlowControl::Next | FlowControl::XbeginXabortXend => InstructionFlow::Next,
        };
        let writes_one_operand = matches!(
            op.mnemonic(),
            Mnemonic::Mov
                | Mnemonic::Lea
                | Mnemonic::Sub
                | Mnemonic::Xor
                | Mnemonic::Movsxd
                | Mnemonic::Movzx
        );
        let writes_argument = op.op0_kind() == OpKind::Register
            && ARGUMENTS.contains(&op.op0_register().full_register());
        let first_byte = bytes[(op.ip() - address) as usize];
        instructions.push(Instruction {
            address: op.ip(),
            flow,
            emulated: op.code() == Code::Push_r64
                || matches!(flow, InstructionFlow::Jump(_) | InstructionFlow::Branch(_, Some(_))),
            probeable: flow != InstructionFlow::Stop
                && !op.has_lock_prefix()
                && !matches!(first_byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x66 | 0x62 | 0xc4 | 0xc5),
            keeps_arguments: matches!(
                op.mnemonic(),
                Mnemonic::Endbr64 | Mnemonic::Cmp | Mnemonic::Test
            ) || (writes_one_operand && !writes_argument),
        });
    }
    Some(instructions)
}

/// Decodes arm64, where only branches matter. The kernel simulates every branch, `ret` included,
/// but refuses those that authenticate a pointer: see `arm_probe_decode_insn` in
/// `arch/arm64/kernel/probes`.
pub fn decode_arm64(bytes: &[u8], address: u64) -> Vec<Instruction> {
    let (words, _) = bytes.as_chunks::<4>();
    let decode = |(index, &word): (usize, &[u8; 4])| {
        let (word, address) = (u32::from_le_bytes(word), address + 4 * index as u64);
        let target = |low: u32, bits: u32| {
            let words = (word << (32 - low - bits)).cast_signed() >> (32 - bits);
            address.wrapping_add_signed(i64::from(words) * 4)
        };
        let authenticating = match word {
            // `retaa` and `retab`
            _ if word & 0xffff_fbff == 0xd65f_0bff => Some(InstructionFlow::Return),
            // `braa`, `brab` and their `z` forms
            _ if word & 0xfeff_f800 == 0xd61f_0800 => Some(InstructionFlow::IndirectJump),
            // `blraa`, `blrab` and their `z` forms
            _ if word & 0xfeff_f800 == 0xd63f_0800 => Some(InstructionFlow::Call),
            _ => None,
        };
        let flow = authenticating.unwrap_or_else(|| match word {
            _ if word & 0xffff_fc1f == 0xd65f_0000 => InstructionFlow::Return,
            _ if word & 0xffff_fc1f == 0xd61f_0000 => InstructionFlow::IndirectJump,
            _ if word & 0xffff_fc1f == 0xd63f_0000 || word >> 26 == 0x25 => InstructionFlow::Call,
            _ if word >> 26 == 0x05 => InstructionFlow::Jump(target(0, 26)),
            _ if word >> 24 == 0x54 || word >> 25 & 0x3f == 0x1a => {
                InstructionFlow::Branch(target(5, 19), None)
            }
            _ if word >> 25 & 0x3f == 0x1b => InstructionFlow::Branch(target(5, 14), None),
            _ => InstructionFlow::Next,
        });
        let probeable = authenticating.is_none();
        let emulated = probeable && flow != InstructionFlow::Next;
        Instruction { address, flow, emulated, probeable, keeps_arguments: false }
    };
    words.iter().enumerate().map(decode).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arm64_branches_are_decoded() {
        let words: [u32; 7] = [
            0xa9bf_7bfd,
            0x9400_0010,
            0x3500_0060,
            0x17ff_fffd,
            0x5400_0041,
            0xd61f_0200,
            0xd65f_03c0,
        ];
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let flows: Vec<_> = decode_arm64(&bytes, 0x100).iter().map(|op| op.flow).collect();
        let branch = |target| InstructionFlow::Branch(target, None);
        let expected = [
            InstructionFlow::Next,
            InstructionFlow::Call,
            branch(0x114),
            InstructionFlow::Jump(0x100),
            branch(0x118),
            InstructionFlow::IndirectJump,
            InstructionFlow::Return,
        ];
        assert_eq!(flows, expected);
    }

    #[test]
    fn arm64_branches_that_authenticate_take_no_probe() {
        let (retaa, retab, braa, brabz, blraa) =
            (0xd65f_0bff_u32, 0xd65f_0fff, 0xd71f_0a11, 0xd61f_0e1f, 0xd73f_0a11);
        let bytes = [retaa, retab, braa, brabz, blraa].map(u32::to_le_bytes).concat();
        let found: Vec<_> =
            decode_arm64(&bytes, 0).iter().map(|op| (op.flow, op.probeable)).collect();
        let flows = [
            InstructionFlow::Return,
            InstructionFlow::Return,
            InstructionFlow::IndirectJump,
            InstructionFlow::IndirectJump,
            InstructionFlow::Call,
        ];
        assert_eq!(found, flows.map(|flow| (flow, false)));
    }

    #[test]
    fn the_bytes_of_a_pause_count_only_as_an_instruction() {
        let (pause, load) = ([0xf3, 0x90, 0xc3], [0x48, 0x8b, 0x44, 0xf3, 0x90, 0xc3]);
        assert_eq!((has_pause(&pause), has_pause(&load)), (true, false));
    }

    #[test]
    fn a_cut_instruction_is_not_code() {
        assert!(decode_x86(&[0x55, 0xe8, 0x00], 0).is_none());
    }
}
