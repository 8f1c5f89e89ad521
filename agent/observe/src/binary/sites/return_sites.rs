//! Finds where a program's calls of some MPI functions return to.
//!
//! Open MPI's `MPI_Start` ends in a jump through a pointer, so it has no `ret` to probe. The
//! instruction after each call to it is probed as its exit. Only x86-64 callers are supported.

use std::collections::BTreeMap;
use std::io;

use lockstep_abi::probe::{FrameRule, ProbeSite, Role};
use lockstep_abi::{Function, FunctionSet};
use object::pod::slice_from_all_bytes;
use object::{LittleEndian as LE, elf};

use super::choose::CodeSource;
use super::decode::InstructionFlow;
use super::text::{STUB_SECTIONS, TextReader};
use crate::binary::elf::image::Image;
use crate::binary::elf::symbols::{DYNAMIC, RawSymbols};
use crate::binary::mpi::symbols::{function_named, name_of_interest};

const CALL: &[u8] = &[0xe8];
const CALL_THROUGH_SLOT: &[u8] = &[0xff, 0x15];
const JUMP_THROUGH_SLOT: &[u8] = &[0xff, 0x25];
/// A PLT stub's jump can come after `endbr64` and a `bnd` prefix.
const MAX_STUB_PREFIX: u64 = 5;
/// The most calls in one file that are probed, and the most GOT slots and PLT stubs that they use.
const MAX_RETURN_SITES: usize = 256;

/// After a return, the stack pointer is the frame address of the call that has ended.
const AFTER_RETURN: FrameRule = FrameRule { from_frame_pointer: false, offset: 0 };

/// Finds the file's calls to these functions. Returns, for each call, the function and the file
/// offset and probe of the instruction that it returns to.
pub(crate) fn return_sites(
    image: &Image,
    functions: FunctionSet,
) -> io::Result<Vec<(Function, u64, ProbeSite)>> {
    if !cfg!(target_arch = "x86_64") {
        return Ok(Vec::new());
    }
    let slots = import_slots(image, functions)?;
    let mut stubs = BTreeMap::new();
    for section in STUB_SECTIONS {
        for (address, slot) in
            references(image, section, JUMP_THROUGH_SLOT, |slot| slots.contains_key(&slot))?
        {
            stubs.extend(
                (address.saturating_sub(MAX_STUB_PREFIX)..=address)
                    .map(|start| (start, slots[&slot])),
            );
        }
    }
    let mut calls = Vec::new();
    for (opcode, targets) in [(CALL, &stubs), (CALL_THROUGH_SLOT, &slots)] {
        let found = references(image, ".text", opcode, |target| targets.contains_key(&target))?;
        calls.extend(found.into_iter().map(|(address, target)| (address, targets[&target])));
    }
    let text = TextReader::read(image)?;
    let return_site = |(address, function): (u64, Function)| {
        // The matched bytes may be the middle of another instruction, so decode the whole function.
        let (_, instructions) = text.piece(address)?;
        let pair = instructions.windows(2).find(|pair| pair[0].address == address)?;
        let next =
            Some(pair[1]).filter(|next| pair[0].flow == InstructionFlow::Call && next.probeable)?;
        let stepped = !next.emulated;
        let site = ProbeSite { role: Role::Exit, frame: AFTER_RETURN, condition: None, stepped };
        Some((function, image.offset_of(next.address)?, site))
    };
    Ok(calls.into_iter().take(MAX_RETURN_SITES).filter_map(return_site).collect())
}

/// The GOT slots in which the loader stores these functions' addresses.
fn import_slots(image: &Image, functions: FunctionSet) -> io::Result<BTreeMap<u64, Function>> {
    let symbols = RawSymbols::read(image, DYNAMIC)?.unwrap_or_default();
    let slot = |relocation: &elf::Rela64<LE>| {
        let symbol = symbols.entries().get(relocation.r_sym(LE, false) as usize)?;
        let function = function_named(name_of_interest(symbols.name_onwards(symbol))?)?;
        functions.contains(function).then_some((relocation.r_offset.get(LE), function))
    };
    let mut slots = BTreeMap::new();
    for table in [".rela.plt", ".rela.dyn"] {
        let bytes = image.read_named(table)?;
        let relocations = slice_from_all_bytes(&bytes).unwrap_or_default();
        slots.extend(relocations.iter().filter_map(slot).take(MAX_RETURN_SITES));
    }
    Ok(slots)
}

/// Searches a section for `opcode` followed by a 32-bit relative address. Returns the address and
/// the target of each match whose target is `wanted`.
fn references(
    image: &Image,
    section: &str,
    opcode: &[u8],
    wanted: impl Fn(u64) -> bool,
) -> io::Result<Vec<(u64, u64)>> {
    let (base, bytes) =
        (image.section(section).map_or(0, |section| section.address), image.read_named(section)?);
    let reference = |at: usize| {
        let distance = i32::from_le_bytes(*bytes.get(at + opcode.len()..)?.first_chunk()?);
        let address = base.wrapping_add(at as u64);
        let target =
            address.wrapping_add(opcode.len() as u64 + 4).wrapping_add_signed(distance.into());
        wanted(target).then_some((address, target))
    };
    Ok(memchr::memmem::find_iter(&bytes, opcode)
        .filter_map(reference)
        .take(MAX_RETURN_SITES)
        .collect())
}
