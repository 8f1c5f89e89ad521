//! Function bounds and frame addresses from `.eh_frame`, which stripping leaves in place.

use std::cell::Cell;
use std::io;
use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameOffset, EndianSlice, FrameDescriptionEntry,
    LittleEndian, Register, UnwindContext, UnwindSection, UnwindTableRow, Vendor,
};
use lockstep_abi::probe::FrameRule;

use super::image::Image;

const ARM: bool = cfg!(target_arch = "aarch64");
pub const STACK_POINTER: Register = if ARM { gimli::AArch64::SP } else { gimli::X86_64::RSP };
pub const FRAME_POINTER: Register = if ARM { gimli::AArch64::X29 } else { gimli::X86_64::RBP };

/// The most functions of one file that are indexed.
const MAX_FUNCTIONS: usize = 1 << 21;
/// The largest CIE that is accepted, since a CIE is parsed again for each function that shares it.
/// Compilers write a few dozen bytes.
const MAX_CIE_BYTES: u32 = 256;
/// The most bytes of entries that one [`UnwindTable`] interprets in its life. Each look-up runs a
/// function's entry from the start, so a crafted file could otherwise take unbounded time.
const MAX_TOTAL_BYTES: usize = 64 << 20;

type EhFrameBytes<'a> = EndianSlice<'a, LittleEndian>;

/// Parses the entries (FDEs) of an `.eh_frame`, each in bounded time whatever the file contains.
pub(crate) struct EhFrameReader<'a> {
    bytes: &'a [u8],
    pub section: EhFrame<EhFrameBytes<'a>>,
    pub bases: BaseAddresses,
}

impl<'a> EhFrameReader<'a> {
    pub fn new(bytes: &'a [u8], address: u64) -> Self {
        let mut section = EhFrame::new(bytes, LittleEndian);
        if cfg!(target_arch = "aarch64") {
            // Code that signs return addresses uses an arm64-only CFI instruction.
            section.set_vendor(Vendor::AArch64);
        }
        Self { bytes, section, bases: BaseAddresses::default().set_eh_frame(address) }
    }

    pub fn at(&self, offset: usize) -> Option<FrameDescriptionEntry<EhFrameBytes<'a>>> {
        let own = self.section.partial_fde_from_offset(&self.bases, EhFrameOffset(offset)).ok()?;
        let cie_bytes = u32::from_le_bytes(*self.bytes.get(own.cie_offset().0..)?.first_chunk()?);
        (cie_bytes <= MAX_CIE_BYTES).then(|| own.parse(EhFrame::cie_from_offset).ok())?
    }

    /// Each function's addresses and the offset of its entry, in order of address, as far as the
    /// section is well formed.
    pub fn index(&self) -> Vec<(Range<u64>, usize)> {
        let (mut index, mut reader) = (Vec::new(), self.section.entries(&self.bases));
        while index.len() < MAX_FUNCTIONS
            && let Ok(Some(entry)) = reader.next()
        {
            if let CieOrFde::Fde(partial) = entry
                && let Some(entry) = self.at(partial.offset())
            {
                index.push((entry.initial_address()..entry.end_address(), partial.offset()));
            }
        }
        index.sort_by_key(|(addresses, _)| addresses.start);
        index
    }
}

/// A file's unwind table, by address.
#[derive(Default)]
pub(crate) struct UnwindTable {
    bytes: Vec<u8>,
    address: u64,
    index: Vec<(Range<u64>, usize)>,
    bytes_left: Cell<usize>,
}

impl UnwindTable {
    pub fn read(image: &Image) -> io::Result<Self> {
        let section =
            image.section(".eh_frame").ok_or(io::Error::other("it has no unwind table"))?;
        let (bytes, address) = (image.read(section)?, section.address);
        let index = EhFrameReader::new(&bytes, address).index();
        Ok(Self { bytes, address, index, bytes_left: Cell::new(MAX_TOTAL_BYTES) })
    }

    pub fn functions(&self) -> impl Iterator<Item = Range<u64>> {
        self.index.iter().map(|(addresses, _)| addresses.clone())
    }

    fn find(&self, address: u64) -> Option<&(Range<u64>, usize)> {
        let after = self.index.partition_point(|(addresses, _)| addresses.start <= address);
        self.index.get(after.checked_sub(1)?).filter(|(addresses, _)| addresses.contains(&address))
    }

    /// The function, or the separate cold part of one, that holds this address.
    pub fn bounds(&self, address: u64) -> Option<Range<u64>> {
        self.find(address).map(|(addresses, _)| addresses.clone())
    }

    /// The unwind rules that apply just before the instruction at this address.
    pub fn row(&self, address: u64) -> Option<UnwindTableRow<usize>> {
        let entries = EhFrameReader::new(&self.bytes, self.address);
        let entry = entries.at(self.find(address)?.1)?;
        self.bytes_left
            .set(self.bytes_left.get().checked_sub(entry.entry_len() + entry.cie().entry_len())?);
        let mut context = UnwindContext::new();
        let row =
            entry.unwind_info_for_address(&entries.section, &entries.bases, &mut context, address);
        row.ok().cloned()
    }

    /// How to compute the frame address just before the instruction at this address. `None` if the
    /// rule is too complex for a probe's cookie.
    pub fn frame(&self, address: u64) -> Option<FrameRule> {
        let row = self.row(address)?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        let known = [STACK_POINTER, FRAME_POINTER].contains(&register) && offset % 8 == 0;
        let offset = u16::try_from(offset / 8).ok().filter(|_| known)?;
        Some(FrameRule { from_frame_pointer: register == FRAME_POINTER, offset })
    }
}
