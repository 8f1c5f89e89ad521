//! Reads and decodes a file's code one function at a time, within limits on size.

use std::cell::Cell;
use std::io;
use std::ops::Range;

use lockstep_abi::probe::FrameRule;

use super::choose::CodeSource;
use super::decode::{Instruction, decode};
use crate::binary::elf::image::Image;
use crate::binary::elf::unwind_table::UnwindTable;

/// The sections that hold PLT stubs, which lead to functions in other files.
pub const STUB_SECTIONS: [&str; 4] = [".plt", ".plt.got", ".plt.sec", ".iplt"];
/// The largest function that is decoded, and the most code that one [`TextReader`] decodes in all.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_TOTAL_BYTES: u64 = 64 << 20;
/// Each read counts as at least this many bytes, which limits the number of reads too.
const MIN_READ_BYTES: u64 = 256;

pub struct TextReader<'a> {
    pub image: &'a Image<'a>,
    frames: UnwindTable,
    bytes_left: Cell<u64>,
}

impl<'a> TextReader<'a> {
    pub fn read(image: &'a Image<'a>) -> io::Result<Self> {
        Ok(Self {
            image,
            frames: UnwindTable::read(image)?,
            bytes_left: Cell::new(MAX_TOTAL_BYTES),
        })
    }
}

impl CodeSource for TextReader<'_> {
    fn piece(&self, address: u64) -> Option<(Range<u64>, Vec<Instruction>)> {
        let mut stubs = STUB_SECTIONS.into_iter().filter_map(|name| self.image.section(name));
        if stubs.any(|section| section.addresses().contains(&address)) {
            return None;
        }
        let bounds = self.frames.bounds(address)?;
        let size =
            bounds.end.checked_sub(bounds.start).filter(|&size| size <= MAX_FUNCTION_BYTES)?;
        self.bytes_left.set(self.bytes_left.get().checked_sub(size.max(MIN_READ_BYTES))?);
        let instructions = decode(&self.image.read_code(&bounds)?, bounds.start)?;
        instructions.iter().any(|op| op.address == address).then_some((bounds, instructions))
    }

    fn frame(&self, address: u64) -> Option<FrameRule> {
        self.frames.frame(address)
    }
}
