//! Loads the unwind tables for the sampler, and checks each rule before the unwinder runs it.
//!
//! The unwinder runs on the observer's thread and trusts its tables, but a user's file can hold a
//! DWARF expression that loops forever.

use std::collections::HashMap;
use std::ops::{Deref, Range};
use std::sync::{Arc, Weak};

use framehop::{ExplicitModuleSectionInfo, Module};
use gimli::{
    CfaRule, EhFrameHdr, LittleEndian, Operation, RegisterRule, UnwindContext, UnwindExpression,
};
use parking_lot::Mutex;

use crate::binary::mapping::{Inode, Mapping};
use crate::binary::{EhFrameReader, Image, Section};

/// An unwind table larger than this is not loaded. Its file's frames are unwound by the frame
/// pointer.
const MAX_TABLE_BYTES: u64 = 16 << 20;
/// Unwinding stops at a function whose `.eh_frame` entry is longer than this, since every sample in
/// the function may have to interpret the whole entry.
const MAX_ENTRY_BYTES: usize = 8 << 10;

/// The bytes of one section. An `Arc<[u8]>` would need a second copy of what was read.
#[derive(Clone, Default)]
pub(super) struct SectionBytes(Arc<Vec<u8>>);

impl Deref for SectionBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// A cache of unwind tables by file and section, shared by all the ranks that are being sampled.
#[derive(Default)]
pub(crate) struct UnwindTables(Mutex<HashMap<TableKey, Weak<Vec<u8>>>>);

/// A file, a section's offset and size, and whether the table is an index that was built here for
/// that section.
type TableKey = (Inode, u64, u64, bool);

impl UnwindTables {
    fn get(&self, key: TableKey, make: impl FnOnce() -> Option<Vec<u8>>) -> Option<SectionBytes> {
        if let Some(table) = self.0.lock().get(&key).and_then(Weak::upgrade) {
            return Some(SectionBytes(table));
        }
        let table = Arc::new(make()?);
        let mut tables = self.0.lock();
        tables.retain(|_, table| table.strong_count() > 0);
        tables.insert(key, Arc::downgrade(&table));
        Some(SectionBytes(table))
    }
}

/// One mapped file's `.eh_frame` and the index to it, each with its address in the file.
#[derive(Clone)]
pub(super) struct FileUnwindInfo {
    entries: (u64, SectionBytes),
    index: (u64, SectionBytes),
    bias: u64,
}

impl FileUnwindInfo {
    /// Loads a mapped file's tables. `room` is how many more bytes may be read for the process.
    pub fn read(
        image: &Image,
        mapping: &Mapping,
        tables: &UnwindTables,
        room: &mut u64,
    ) -> Option<Self> {
        let key =
            |section: &Section, is_ours| (mapping.file, section.offset, section.size, is_ours);
        let mut read = |section: &Section| {
            *room = room.checked_sub(section.size).filter(|_| section.size <= MAX_TABLE_BYTES)?;
            Some((section.address, tables.get(key(section, false), || image.read(section).ok())?))
        };
        let section = image.section(".eh_frame")?;
        let entries = read(section)?;
        // A program linked with `-static` has no `.eh_frame_hdr`, so build one.
        let index = image.section(".eh_frame_hdr").and_then(read).or_else(|| {
            Some((0, tables.get(key(section, true), || Some(make_index(&entries.1, entries.0)))?))
        })?;
        Some(Self { entries, index, bias: image.load_bias(&mapping.addresses, mapping.offset)? })
    }

    pub fn module(&self, addresses: Range<u64>) -> Module<SectionBytes> {
        let place =
            |(start, table): &(u64, SectionBytes)| *start..start.saturating_add(table.len() as u64);
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma: Some(place(&self.entries)),
            eh_frame: Some(self.entries.1.clone()),
            eh_frame_hdr_svma: Some(place(&self.index)),
            eh_frame_hdr: Some(self.index.1.clone()),
            ..Default::default()
        };
        Module::new(String::new(), addresses, self.bias, sections)
    }

    /// Whether a frame at this address in the process is sure to be unwound quickly.
    pub fn is_safe(&self, address: u64) -> bool {
        self.check(address.wrapping_sub(self.bias)).unwrap_or(false)
    }

    /// Looks the address up exactly as the unwinder will, and says whether its rules are free of
    /// jumps and huge offsets.
    fn check(&self, address: u64) -> Option<bool> {
        let mut entries = EhFrameReader::new(&self.entries.1, self.entries.0);
        entries.bases = entries.bases.clone().set_eh_frame_hdr(self.index.0).set_text(0).set_got(0);
        let EhFrameReader { section, bases, .. } = &entries;
        let index = EhFrameHdr::new(&self.index.1, LittleEndian).parse(bases, 8).ok()?;
        // With no entry the unwinder follows the frame pointer, which is safe.
        let Some(table) = index.table() else { return Some(true) };
        table.iter(bases).size_hint().1.filter(|&count| count < self.index.1.len())?;
        let found = table.lookup(address, bases).ok()?.direct().ok()?;
        let offset = found.checked_sub(index.eh_frame_ptr().direct().ok()?)?;
        let entry = entries.at(offset as usize).filter(|it| it.entry_len() <= MAX_ENTRY_BYTES)?;

        let mut context = UnwindContext::new();
        let Ok(row) = entry.unwind_info_for_address(section, bases, &mut context, address) else {
            return Some(true);
        };
        let is_straight = |expression: &UnwindExpression<usize>| {
            expression.get(section).is_ok_and(|code| {
                let mut operations = code.operations(entry.cie().encoding());
                operations.all(|it| {
                    !matches!(it, Err(_) | Ok(Operation::Bra { .. } | Operation::Skip { .. }))
                })
            })
        };
        let is_near = |offset: i64| i32::try_from(offset).is_ok();
        let is_plain = match row.cfa() {
            CfaRule::RegisterAndOffset { offset, .. } => is_near(*offset),
            CfaRule::Expression(expression) => is_straight(expression),
        };
        let is_plain_too = |(_, rule): &(_, RegisterRule<usize>)| match rule {
            RegisterRule::Expression(it) | RegisterRule::ValExpression(it) => is_straight(it),
            RegisterRule::Offset(offset) | RegisterRule::ValOffset(offset) => is_near(*offset),
            _ => true,
        };
        Some(is_plain && row.registers().all(is_plain_too))
    }
}

/// Builds an `.eh_frame_hdr` for these entries, with every number encoded as an absolute 64-bit
/// word.
fn make_index(entries: &[u8], address: u64) -> Vec<u8> {
    const VERSION: u8 = 1;
    const WORD: u8 = gimli::DW_EH_PE_udata8.0;
    let index = EhFrameReader::new(entries, address).index();
    let rows = index.iter().flat_map(|(addresses, offset)| [addresses.start, *offset as u64]);
    // The header claims that `.eh_frame` starts at address 0, so an entry's address is its offset.
    let words = [0, index.len() as u64].into_iter().chain(rows);
    [VERSION, WORD, WORD, WORD].into_iter().chain(words.flat_map(u64::to_le_bytes)).collect()
}
