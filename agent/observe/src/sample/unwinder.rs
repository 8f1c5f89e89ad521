//! Finds the outermost MPI call on a copy of a thread's stack.
//!
//! A waiting rank is mostly in a transport library, libc or the kernel, so the instruction pointer
//! alone says little. Unwinding by `.eh_frame` needs no frame pointers and no list of such
//! libraries.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use framehop::{CacheNative, MayAllocateDuringUnwind, UnwindRegsNative, Unwinder, UnwinderNative};
use lockstep_abi::{CallSiteKey, Function};
use lockstep_sys::remote::ADDRESS_BITS;

use super::tables::{FileUnwindInfo, SectionBytes, UnwindTables};
use crate::binary::mapping::{Mapping, is_transport};
use crate::binary::{Image, ProbePlan, open_regular};
use crate::reading::StackPlace;

const MAX_FRAMES: usize = 64;
/// The most bytes of unwind tables that are read for one process.
const MAX_TOTAL_BYTES: u64 = 128 << 20;
/// The most addresses that are remembered as safe to unwind from.
const MAX_CHECKED: usize = 1 << 14;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SampledRegisters {
    pub instruction: u64,
    pub stack: u64,
    pub frame: u64,
    /// The link register. Only arm64 has one.
    pub link: u64,
}

struct MappedCode {
    /// Whether this is MPI or a transport below it. If the copy of the stack ends in such code, the
    /// thread is in MPI even though no MPI function was reached.
    is_mpi: bool,
    unwinding: Option<FileUnwindInfo>,
}

pub(crate) struct StackUnwinder {
    unwinder: UnwinderNative<SectionBytes, MayAllocateDuringUnwind>,
    cache: CacheNative<MayAllocateDuringUnwind>,
    /// Every executable mapping.
    code: Vec<(Range<u64>, MappedCode)>,
    /// Addresses whose unwind rules have been checked and are safe to run.
    checked: HashSet<u64>,
    /// The code of the MPI functions, sorted by address.
    functions: Vec<(Range<u64>, Function)>,
    /// Whether a thread has been seen in code that was mapped after these tables were read.
    pub is_stale: bool,
}

impl StackUnwinder {
    /// Reads the process's unwind tables, so it can block. `library` is the address range that
    /// holds only MPI's code, and `bias` is that library's load bias.
    pub fn load(
        pid: u32,
        plans: &[Arc<ProbePlan>],
        bias: u64,
        library: Range<u64>,
        tables: &UnwindTables,
    ) -> Self {
        let open = |mapping: &Mapping| open_regular(&mapping.path(pid)).ok();
        Self::new(Mapping::all(pid).unwrap_or_default(), open, plans, bias, library, tables)
    }

    pub fn new(
        mappings: Vec<Mapping>,
        open: impl Fn(&Mapping) -> Option<File>,
        plans: &[Arc<ProbePlan>],
        bias: u64,
        library: Range<u64>,
        tables: &UnwindTables,
    ) -> Self {
        let (mut unwinder, mut code) = (UnwinderNative::new(), Vec::new());
        let mut room = MAX_TOTAL_BYTES;
        for mapping in mappings {
            let file = (!mapping.name.is_empty()).then(|| open(&mapping)).flatten();
            let unwinding = file.and_then(|file| {
                FileUnwindInfo::read(&Image::parse(&file).ok()?, &mapping, tables, &mut room)
            });
            if let Some(unwinding) = &unwinding {
                unwinder.add_module(unwinding.module(mapping.addresses.clone()));
            }
            let is_mpi = library.contains(&mapping.addresses.start) || is_transport(&mapping.name);
            code.push((mapping.addresses, MappedCode { is_mpi, unwinding }));
        }
        let moved =
            |piece: &Range<u64>| piece.start.wrapping_add(bias)..piece.end.wrapping_add(bias);
        let mut functions: Vec<_> = plans
            .iter()
            .flat_map(|plan| {
                plan.pieces
                    .iter()
                    .enumerate()
                    .map(move |(nth, piece)| (nth, moved(piece), plan.function))
            })
            .collect();
        // If several functions jump into one piece of code, it belongs to the function that starts
        // there.
        functions.sort_by_key(|(nth, piece, _)| (piece.start, *nth));
        functions.dedup_by_key(|(_, piece, _)| piece.start);
        Self {
            unwinder,
            cache: CacheNative::new(),
            code,
            checked: HashSet::new(),
            functions: functions
                .into_iter()
                .map(|(_, piece, function)| (piece, function))
                .collect(),
            is_stale: false,
        }
    }

    /// Where the thread is, and the call site if the copy reaches that far. `stack` is the memory
    /// from the stack pointer upwards.
    pub fn place(
        &mut self,
        registers: SampledRegisters,
        stack: &[u8],
    ) -> (StackPlace, Option<CallSiteKey>) {
        let mut read = |address: u64| {
            let rest =
                stack.get(address.checked_sub(registers.stack).ok_or(())? as usize..).ok_or(())?;
            rest.first_chunk().map(|&word| u64::from_ne_bytes(word) & ADDRESS_BITS).ok_or(())
        };
        let SampledRegisters { instruction, stack: stack_pointer, frame, link } = registers;
        let first = if cfg!(target_arch = "aarch64") { link & ADDRESS_BITS } else { instruction };
        let start = UnwindRegsNative::new(first, stack_pointer, frame);
        self.is_stale |= find(&self.code, instruction).is_none();

        let mut frames = self.unwinder.iter_frames(instruction, start, &mut self.cache, &mut read);
        let (mut call, mut caller, mut ends_in_mpi) = (None, None, false);
        for _ in 0..MAX_FRAMES {
            let Ok(Some(frame)) = frames.next() else { break };
            let address = frame.address_for_lookup();
            let Some(code) = find(&self.code, address) else { break };
            match find(&self.functions, address) {
                Some(&function) => (call, caller) = (Some(function), None),
                None => {
                    let address = frame.address();
                    caller = caller.or(call.map(|function| CallSiteKey { function, address }));
                }
            }
            ends_in_mpi = code.is_mpi;
            if !self.checked.contains(&address) {
                if !code.unwinding.as_ref().is_none_or(|it| it.is_safe(address)) {
                    break;
                } else if self.checked.len() >= MAX_CHECKED {
                    self.checked.clear();
                }
                self.checked.insert(address);
            }
        }
        let elsewhere = if ends_in_mpi { StackPlace::Library } else { StackPlace::Program };
        (call.map_or(elsewhere, StackPlace::Call), caller)
    }
}

fn find<T>(ranges: &[(Range<u64>, T)], address: u64) -> Option<&T> {
    let (range, value) =
        ranges.get(ranges.partition_point(|(range, _)| range.start <= address).checked_sub(1)?)?;
    range.contains(&address).then_some(value)
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::binary::tests::{assemble, function};
    use crate::binary::{MpiSymbols, SymbolTable};

    /// The place of a thread in the function `inner`, which has these unwind rules and was called
    /// by `MPI_Send`. `kind` is the linker's flag.
    fn place_under(rules: &str, kind: &str) -> StackPlace {
        let text = function("PMPI_Init", "ret")
            + &function("PMPI_Send", "call *%rax; ret")
            + &function("inner", &format!("nop; {rules}; nop; ret"));
        let sized =
            ["PMPI_Send", "inner"].map(|it| format!(".type {it}, @function; .size {it}, 3\n"));
        let file = assemble(&(text + &sized.concat()), kind);
        let (image, mapping) = (Image::parse(&file).unwrap(), Mapping::whole(&file).unwrap());
        let bias = image.load_bias(&mapping.addresses, 0).unwrap();
        let library = MpiSymbols::read(&image).unwrap().library.unwrap();
        let plans = library.plan(&file, library.functions()).unwrap();
        let open = |_: &Mapping| file.try_clone().ok();
        let mut unwinder =
            StackUnwinder::new(vec![mapping], open, &plans, bias, 0..0, &UnwindTables::default());

        let address = |name| SymbolTable::read(&image).address_of(name).unwrap().wrapping_add(bias);
        let registers =
            SampledRegisters { instruction: address("inner") + 1, stack: 4096, frame: 0, link: 0 };
        unwinder.place(registers, &(address("PMPI_Send") + 2).to_ne_bytes()).0
    }

    #[test]
    fn a_caller_is_found_with_or_without_an_index_in_the_file() {
        let send = StackPlace::Call(Function::from_stem("Send").unwrap());
        // The second rule is a DWARF expression which says that the frame is at `rsp + 8`.
        for rules in ["", ".cfi_escape 0x0f, 2, 0x77, 8"] {
            assert_eq!(["-shared", "-static"].map(|kind| place_under(rules, kind)), [send; 2]);
        }
    }

    #[test]
    fn an_unwind_rule_that_loops_is_not_run() {
        let skip_to_itself = ".cfi_escape 0x0f, 3, 0x2f, 0xfd, 0xff";
        for kind in ["-shared", "-static"] {
            assert_eq!(place_under(skip_to_itself, kind), StackPlace::Program);
        }
    }
}
