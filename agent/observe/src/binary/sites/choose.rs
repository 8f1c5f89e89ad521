//! Chooses the instructions to probe for a function's entry and exits. Does no I/O.
//!
//! A probe on an instruction that the kernel emulates costs one trap. Any other instruction is
//! single-stepped, at up to five times the cost. So each probe is moved from the function's first
//! instruction or `ret` to the nearest emulated instruction that marks the same event.

use std::collections::BTreeSet;
use std::ops::Range;

use lockstep_abi::probe::{FrameRule, ProbeSite, Role};

use super::decode::{BARE_FRAME, Instruction, InstructionFlow};

/// The most ranges of code that one function is followed into, through its cold part and its tail
/// calls.
const MAX_PIECES: usize = 12;
/// No more jumps are followed once a function has this many instructions.
const MAX_INSTRUCTIONS: usize = 1 << 18;
/// The most probes on one function.
const MAX_SITES: usize = 256;
/// The most probes that may replace the probe on one `ret`.
const MAX_SUBSTITUTES: usize = 8;
/// The most such probes on conditional jumps, which trap whether or not the call is ending.
const MAX_CONDITIONAL: usize = 3;
/// The most instructions between a probe and the entry or `ret` that it marks.
const MAX_DISTANCE: usize = 48;

/// What [`choose`] needs to know about a library's code.
pub trait CodeSource {
    /// The bounds and instructions of the function that contains an address. `None` for PLT stubs
    /// and for code with no unwind entry.
    fn piece(&self, address: u64) -> Option<(Range<u64>, Vec<Instruction>)>;
    /// How to compute the frame address just before the instruction at this address.
    fn frame(&self, address: u64) -> Option<FrameRule>;
}

/// The probes of one function.
#[derive(Debug, PartialEq)]
pub struct ChosenSites {
    pub sites: BTreeSet<(u64, ProbeSite)>,
    /// The address ranges of the function and of the code that it jumps to.
    pub pieces: Vec<Range<u64>>,
    /// Whether the function can leave by an indirect jump, or has no exit that can be probed. A
    /// direct jump to another function, such as an error handler, does not count.
    pub needs_return_sites: bool,
}

/// Chooses the probes of the function at `start`. `None` if it cannot be probed safely.
///
/// If `outputs_are_read`, the exit probe reads what the call returns. The probe then stays on the
/// `ret`, since an earlier one could run before the last output is stored.
pub fn choose(code: &impl CodeSource, start: u64, outputs_are_read: bool) -> Option<ChosenSites> {
    let body = FunctionBody::follow(code, start)?;
    let (entry, mut entry_site) = body.entry(start)?;
    let mut sites = BTreeSet::new();
    let mut needs_return_sites = false;
    for (index, op) in body.instructions.iter().enumerate() {
        if sites.len() >= MAX_SITES {
            return None;
        }
        let escape = match op.flow {
            InstructionFlow::Return if !op.probeable => {
                sites.insert(body.exit_before(index)?);
                continue;
            }
            InstructionFlow::Return => {
                let substitutes = (!op.emulated && !outputs_are_read)
                    .then(|| body.substitutes(index, entry))
                    .flatten();
                sites.extend(substitutes.unwrap_or_else(|| vec![bare(op, Role::Exit, None)]));
                continue;
            }
            InstructionFlow::JumpThroughGot => bare(op, Role::Escape, None),
            InstructionFlow::Jump(target) if !body.holds(target) => bare(op, Role::Escape, None),
            InstructionFlow::Branch(target, condition @ Some(_)) if !body.holds(target) => {
                bare(op, Role::Escape, condition)
            }
            InstructionFlow::IndirectJump if code.frame(op.address) == Some(BARE_FRAME) => {
                bare(op, Role::Escape, None)
            }
            _ => continue,
        };
        needs_return_sites |= op.flow == InstructionFlow::IndirectJump;
        if op.probeable {
            sites.insert(escape);
        }
    }
    needs_return_sites |= sites.iter().all(|(_, site)| site.role != Role::Exit);
    // Two probes on one instruction would run in no fixed order, so merge an escape at the entry
    // into the entry's probe.
    if sites.extract_if(.., |&(address, _)| address == entry).count() > 0 {
        entry_site.role = Role::EntryAndEscape;
    }
    sites.insert((entry, entry_site));
    Some(ChosenSites { sites, pieces: body.pieces, needs_return_sites })
}

fn bare(op: &Instruction, role: Role, condition: Option<u8>) -> (u64, ProbeSite) {
    (op.address, ProbeSite { role, frame: BARE_FRAME, condition, stepped: !op.emulated })
}

/// A function with the code that it jumps into.
struct FunctionBody<'a, C> {
    code: &'a C,
    pieces: Vec<Range<u64>>,
    instructions: Vec<Instruction>,
    /// Each jump's target and index, in order of target.
    jumps: Vec<(u64, usize)>,
    /// Whether there is an indirect jump, such as a `switch`, whose targets are not known.
    has_table: bool,
}

impl<'a, C: CodeSource> FunctionBody<'a, C> {
    fn follow(code: &'a C, start: u64) -> Option<Self> {
        let (bounds, instructions) = code.piece(start)?;
        let (pieces, jumps) = (vec![bounds], Vec::new());
        let mut body = Self { code, pieces, instructions, jumps, has_table: false };
        let mut index = 0;
        while let Some(op) = body.instructions.get(index) {
            if let InstructionFlow::Jump(target) | InstructionFlow::Branch(target, _) = op.flow {
                body.jumps.push((target, index));
                let is_new = !body.holds(target)
                    && body.pieces.len() < MAX_PIECES
                    && body.instructions.len() < MAX_INSTRUCTIONS;
                if let Some((bounds, instructions)) = is_new.then(|| code.piece(target)).flatten() {
                    body.pieces.push(bounds);
                    body.instructions.extend(instructions);
                }
            }
            index += 1;
        }
        body.jumps.sort_unstable();
        body.has_table =
            body.instructions.iter().any(|op| op.flow == InstructionFlow::IndirectJump);
        Some(body)
    }

    fn jumps_to(&self, address: u64) -> &[(u64, usize)] {
        let from = &self.jumps[self.jumps.partition_point(|&(target, _)| target < address)..];
        &from[..from.partition_point(|&(target, _)| target == address)]
    }

    fn holds(&self, address: u64) -> bool {
        self.pieces.iter().any(|piece| piece.contains(&address))
    }

    fn site(
        &self,
        op: &Instruction,
        role: Role,
        condition: Option<u8>,
    ) -> Option<(u64, ProbeSite)> {
        let frame = self.code.frame(op.address).filter(|_| op.probeable)?;
        Some((op.address, ProbeSite { role, frame, condition, stepped: !op.emulated }))
    }

    /// The first emulated instruction that every call reaches once, with its arguments in place.
    fn entry(&self, start: u64) -> Option<(u64, ProbeSite)> {
        let first = self.instructions.iter().position(|op| op.address == start)?;
        let opening = self.instructions[first..].iter().take(MAX_DISTANCE);
        opening
            .take_while(|op| op.address == start || self.jumps_to(op.address).is_empty())
            .find(|op| op.emulated || !op.keeps_arguments)
            .filter(|op| op.emulated)
            .and_then(|op| self.site(op, Role::Entry, None))
            .or_else(|| {
                let op = &self.instructions[first];
                op.probeable.then(|| bare(op, Role::Entry, None))
            })
    }

    /// The exit probe for a return that the kernel refuses to probe, such as arm64's `retaa`. It
    /// goes on the instruction before, the end of the epilogue, provided that no jump skips that.
    fn exit_before(&self, ret: usize) -> Option<(u64, ProbeSite)> {
        let (op, before) = (&self.instructions[ret], &self.instructions[ret.checked_sub(1)?]);
        let is_only_way = before.flow == InstructionFlow::Next
            && self.jumps_to(op.address).is_empty()
            && self.pieces.iter().all(|piece| piece.start != op.address);
        is_only_way.then(|| self.site(before, Role::Exit, None))?
    }

    /// Cheaper probes that can replace the one on this `ret`: every path to the `ret` passes
    /// exactly one of them, and makes no call or branch afterwards.
    fn substitutes(&self, ret: usize, entry: u64) -> Option<Vec<(u64, ProbeSite)>> {
        let mut sites = Vec::new();
        let mut index = ret;
        loop {
            let op = &self.instructions[index];
            if op.address == entry || ret - index > MAX_DISTANCE {
                return None;
            }
            let jumps = self.jumps_to(op.address);
            for jump in jumps.iter().map(|&(_, index)| &self.instructions[index]) {
                let condition = if let InstructionFlow::Branch(_, code) = jump.flow {
                    Some(code?)
                } else {
                    None
                };
                sites.push(self.site(jump, Role::Exit, condition)?);
            }
            if self.pieces.iter().any(|piece| piece.start == op.address) {
                break;
            }
            let before = &self.instructions[index - 1];
            match before.flow {
                InstructionFlow::Next => index -= 1,
                InstructionFlow::Branch(_, code) => {
                    sites.push(self.site(before, Role::Exit, Some(code? ^ 1))?);
                    break;
                }
                // Only this call reaches the instruction, so the other paths do not pay for its
                // single step.
                InstructionFlow::Call if jumps.is_empty() && !sites.is_empty() => {
                    sites.push(self.site(op, Role::Exit, None)?);
                    break;
                }
                InstructionFlow::Call => return None,
                InstructionFlow::Jump(_)
                | InstructionFlow::JumpThroughGot
                | InstructionFlow::IndirectJump
                | InstructionFlow::Return
                | InstructionFlow::Stop => {
                    break;
                }
            }
        }
        let conditional = sites.iter().filter(|(_, site)| site.condition.is_some()).count();
        // An indirect jump could land between these probes and the `ret`, and that exit would go
        // unseen. So if the function has one, accept only a single probe on a conditional jump.
        let most = if self.has_table { conditional.min(1) } else { MAX_SUBSTITUTES };
        let usable = (1..=most).contains(&sites.len())
            && conditional <= MAX_CONDITIONAL
            && sites.iter().all(|&(address, _)| address != entry);
        usable.then_some(sites)
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::super::decode::{decode_arm64, decode_x86};
    use super::*;

    /// Functions of 256 bytes at most, the first at address 0. Every frame is the same.
    struct FakeLibrary(Vec<Vec<u8>>);

    impl CodeSource for FakeLibrary {
        fn piece(&self, address: u64) -> Option<(Range<u64>, Vec<Instruction>)> {
            let (bytes, start) = (self.0.get(address as usize / 256)?, address / 256 * 256);
            Some((start..start + bytes.len() as u64, decode_x86(bytes, start)?))
        }

        fn frame(&self, _: u64) -> Option<FrameRule> {
            Some(BARE_FRAME)
        }
    }

    /// One arm64 function at address 0.
    struct Arm64(Vec<u32>);

    impl CodeSource for Arm64 {
        fn piece(&self, _: u64) -> Option<(Range<u64>, Vec<Instruction>)> {
            let bytes: Vec<u8> = self.0.iter().flat_map(|word| word.to_le_bytes()).collect();
            Some((0..bytes.len() as u64, decode_arm64(&bytes, 0)))
        }

        fn frame(&self, _: u64) -> Option<FrameRule> {
            Some(BARE_FRAME)
        }
    }

    #[test]
    fn a_return_that_authenticates_is_marked_by_the_end_of_its_epilogue() {
        let (paciasp, stp, bl, ldp, retaa) =
            (0xd503_233f, 0xa9bf_7bfd, 0x9400_0010, 0xa8c1_7bfd, 0xd65f_0bff);
        let choice = choose(&Arm64(vec![paciasp, stp, bl, ldp, retaa]), 0, false).unwrap();
        let found: Vec<_> = choice.sites.iter().map(|(at, site)| (*at, site.role)).collect();
        assert_eq!(found, [(0, Role::Entry), (12, Role::Exit)]);

        let cbz_to_the_return = 0x3400_0040;
        assert_eq!(choose(&Arm64(vec![paciasp, cbz_to_the_return, ldp, retaa]), 0, false), None);
    }

    const PUSH: &[u8] = &[0x53];
    const POP: &[u8] = &[0x5b];
    const RET: &[u8] = &[0xc3];
    const CALL: &[u8] = &[0xff, 0x10];
    const TEST: &[u8] = &[0x85, 0xc0];
    const EQUAL: Option<u8> = Some(4);

    /// Each site's address, role, condition and whether it is stepped.
    fn sites(functions: &[&[&[u8]]]) -> Vec<(u64, Role, Option<u8>, bool)> {
        let listing = FakeLibrary(functions.iter().map(|function| function.concat()).collect());
        let sites = choose(&listing, 0, false).unwrap().sites;
        sites.into_iter().map(|(at, site)| (at, site.role, site.condition, site.stepped)).collect()
    }

    #[test]
    fn the_entry_moves_past_a_load_but_not_past_a_changed_argument() {
        let (to_rax, to_rsi) = (&[0x48, 0x89, 0xf8][..], &[0x48, 0x89, 0xfe][..]);
        assert_eq!(sites(&[&[to_rax, PUSH, CALL, POP, RET]])[0], (3, Role::Entry, None, false));
        assert_eq!(sites(&[&[to_rsi, PUSH, CALL, POP, RET]])[0], (0, Role::Entry, None, true));
    }

    #[test]
    fn a_return_straight_after_a_call_is_stepped() {
        assert_eq!(sites(&[&[PUSH, CALL, POP, RET]])[1..], [(4, Role::Exit, None, true)]);
    }

    #[test]
    fn probes_on_jumps_into_the_epilogue_replace_the_one_on_the_return() {
        // The error path calls a handler and jumps back to the `pop`.
        let found = sites(&[&[PUSH, CALL, TEST, &[0x75, 2], POP, RET, CALL, &[0xeb, 0xfa]]]);
        assert_eq!(found[1..], [(5, Role::Exit, EQUAL, false), (11, Role::Exit, None, false)]);
    }

    #[test]
    fn a_tail_call_is_followed_if_its_code_is_known_and_escapes_if_not() {
        let jump = &[0xe9, 0xfb, 0, 0, 0][..];
        let followed = sites(&[&[jump], &[PUSH, CALL, POP, RET]]);
        assert_eq!(followed, [(0, Role::Entry, None, false), (260, Role::Exit, None, true)]);
        assert_eq!(sites(&[&[jump]]), [(0, Role::EntryAndEscape, None, false)]);
    }
}
