//! Hides the C functions that this library exports and the real MPI lacks.
//!
//! Portable binaries, such as mpi4py's wheels, test whether `MPI_Send_c` exists through a weak
//! reference or `dlsym`, and would be misled by our wrapper. Exports are fixed before the MPI is
//! known, so once it is known, the symbol tables and relocations are changed to what the loader
//! would have made without this library.

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{Elf64_Sym, PF_W, PF_X, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD};
use nix::sys::mman::{ProtFlags, mprotect};

use crate::loader::{Libraries, LoadedObject, for_each_object};

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const STB_WEAK: u8 = 2;

#[repr(C)]
struct Relocation {
    offset: usize,
    info: usize,
    addend: isize,
}

/// Hides our definitions of `names`, and clears the weak references already bound to them.
pub fn withdraw(names: &BTreeSet<&CStr>, libraries: &Libraries) {
    if names.is_empty() {
        return;
    }
    let own = libraries.own_range();
    for_each_object(&mut |object| {
        let Some(tables) = DynamicTables::of(&object) else { return };
        // SAFETY: the object stays mapped while it is visited. Each word cleared is aligned, and
        // holds an address of a wrapper that has nothing to call.
        unsafe {
            let is_missing = |symbol: *const Elf64_Sym| names.contains(tables.name(symbol));
            if object.is_own() {
                // The loader ignores a symbol whose value is zero.
                for symbol in tables.symbols().filter(|&symbol| is_missing(symbol)) {
                    clear(&object, (&raw const (*symbol).st_value).addr());
                }
            }
            for relocation in tables.relocations() {
                let symbol = tables.symbols.add(relocation.info >> 32);
                let slot = object.base.wrapping_add(relocation.offset);
                if (*symbol).st_info >> 4 == STB_WEAK
                    && is_missing(symbol)
                    && slot.is_multiple_of(align_of::<usize>())
                    && own.contains(&*(slot as *const usize))
                {
                    clear(&object, slot);
                }
            }
        }
    });
}

/// An object's dynamic symbols and relocations, in memory.
struct DynamicTables<'a> {
    object: &'a LoadedObject,
    symbols: *const Elf64_Sym,
    strings: usize,
}

impl<'a> DynamicTables<'a> {
    fn of(object: &'a LoadedObject) -> Option<Self> {
        let symbols = table(object, DT_SYMTAB)? as *const Elf64_Sym;
        Some(Self { object, symbols, strings: table(object, DT_STRTAB)? })
    }

    /// A symbol's name. `symbol` must point into this object's table.
    unsafe fn name(&self, symbol: *const Elf64_Sym) -> &CStr {
        // SAFETY: a symbol's name is a C string at an offset into the string table.
        unsafe { CStr::from_ptr((self.strings + (*symbol).st_name as usize) as *const _) }
    }

    fn symbols(&self) -> impl Iterator<Item = *const Elf64_Sym> {
        // SAFETY: the second word of the hash table is the number of symbols.
        let count = |hash| unsafe { (hash as *const u32).add(1).read() as usize };
        (0..table(self.object, DT_HASH).map_or(0, count)).map(|i| self.symbols.wrapping_add(i))
    }

    fn relocations(&self) -> &[Relocation] {
        let Some((start, size)) = table(self.object, DT_RELA).zip(tag(self.object, DT_RELASZ))
        else {
            return &[];
        };
        // SAFETY: the loader has itself read this array, and leaves it mapped and unchanged.
        unsafe { std::slice::from_raw_parts(start as *const _, size / size_of::<Relocation>()) }
    }
}

fn tag(object: &LoadedObject, wanted: usize) -> Option<usize> {
    let (section, _) = object.segments(PT_DYNAMIC).next()?;
    // SAFETY: the dynamic section is an array of tags and values, and objects that are given to
    // this module are mapped.
    let entries = section.step_by(16).map(|entry| unsafe { *(entry as *const [usize; 2]) });
    entries.take_while(|&[tag, _]| tag != 0).find(|&[tag, _]| tag == wanted).map(|[_, value]| value)
}

/// The address of the table that a dynamic tag names. glibc adds the load bias to these tags in
/// place, unless the dynamic section is read-only, so both readings are tried.
fn table(object: &LoadedObject, wanted: usize) -> Option<usize> {
    let value = tag(object, wanted)?;
    [value, object.base.wrapping_add(value)].into_iter().find(|&address| object.contains(address))
}

/// Zeroes a word of an object, leaving its page's protection as it was.
unsafe fn clear(object: &LoadedObject, address: usize) -> Option<()> {
    // SAFETY: the call has no conditions.
    let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let page_of = |address: usize| address - address % page_size;
    let (_, flags) = object.segments(PT_LOAD).find(|(range, _)| range.contains(&address))?;
    let is_sealed = object
        .segments(PT_GNU_RELRO)
        .any(|(range, _)| (page_of(range.start)..page_of(range.end)).contains(&address));
    let mut access = ProtFlags::PROT_READ;
    access.set(ProtFlags::PROT_WRITE, flags & PF_W != 0 && !is_sealed);
    access.set(ProtFlags::PROT_EXEC, flags & PF_X != 0);
    let page = NonNull::new(page_of(address) as *mut _)?;
    // SAFETY: the page is made writable only for this store, and loses no access. The caller
    // guarantees that `address` is an aligned word that may be zeroed.
    unsafe {
        mprotect(page, page_size, access | ProtFlags::PROT_WRITE).ok()?;
        AtomicUsize::from_ptr(address as *mut usize).store(0, Relaxed);
        mprotect(page, page_size, access).ok()
    }
}
