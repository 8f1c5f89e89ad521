//! Fuzz entry point: runs the unwinder and the argument recovery on an ELF file.

use std::ops::Range;

use super::dataflow::{self, ProcessMemory};
use super::unwind_rules::{StackFrame, UnwindRules};
use crate::binary::Image;

/// Stands in for a process whose only code is one function of a file.
struct SingleFunction<'a>(&'a Image<'a>, &'a Range<u64>);

impl ProcessMemory for SingleFunction<'_> {
    fn instruction_bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        self.0.read_code(&(address..address.checked_add(length)?.min(self.1.end)))
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.0.read_word(address)
    }

    fn is_one_piece(&self, _: u64, second: u64) -> bool {
        self.1.contains(&second)
    }
}

pub(crate) fn fuzz_functions(image: &Image, functions: &[Range<u64>]) {
    let table = UnwindRules::read(image);
    for function in functions {
        let (memory, inside) =
            (SingleFunction(image, function), function.start.midpoint(function.end));
        table.step(inside);
        dataflow::callee(&memory, inside);
        let frame = StackFrame { resume: inside, inside, registers: [Some(function.start); 32] };
        dataflow::arguments(&memory, function.start, &[frame], 0b10_0100, 0xfff);
    }
}
