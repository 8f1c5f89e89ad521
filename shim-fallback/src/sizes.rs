//! Works out how many bytes a call sends, without dereferencing a handle that may be invalid.
//!
//! A predefined datatype handle of MPICH or of the standard ABI is a number that encodes its size.
//! Any other handle leads to an object, and a program may pass a bad one and expect an error code.
//! So a handle is dereferenced only if it is predefined, if it came from Open MPI's `MPI_Type_f2c`,
//! or once the call has succeeded.

use std::ffi::c_int;

use lockstep_abi::{Items, MpiAbi};

use crate::entry::{Binding, WrapperEntry};
use crate::errno::keeping_errno;
use crate::loader::Libraries;

/// The size of the hash set of predefined types. Open MPI has about 80, each padded to 512 bytes.
const PREDEFINED_SLOTS: usize = 256;

pub enum Size {
    Bytes(u64),
    /// The datatype may be invalid: call [`Sizes::on_success`] once MPI has accepted it.
    KnownOnSuccess,
    Unknown,
}

pub struct Sizes {
    abi: MpiAbi,
    predefined: Predefined,
    /// Open MPI's `MPI_Type_f2c`, which returns null for an invalid handle, or the standard ABI's
    /// `MPI_Type_fromint`.
    type_f2c: Option<unsafe extern "C" fn(c_int) -> usize>,
    /// `MPI_Type_size_c`, or `MPI_Type_size_x` before MPI 4.
    type_size: Option<unsafe extern "C" fn(usize, *mut i64) -> c_int>,
    /// The address of Fortran's `MPI_IN_PLACE` in Open MPI. In Fortran it is a variable.
    in_place: Option<usize>,
    /// The address of `MPI_IN_PLACE` in MPICH's `mpi_f08`.
    in_place_f08: Option<usize>,
    /// The address of the pointer in which MPICH's older Fortran bindings store the address of
    /// `MPI_IN_PLACE` on first use.
    in_place_pointer: Option<usize>,
}

impl Sizes {
    /// Finds the library's types and functions. Call this only after MPI has started.
    pub fn new(libraries: &Libraries) -> Self {
        let address = |name| libraries.find(name).map(|symbol| symbol.addr().get());
        let abi = libraries.abi();
        let is_open_mpi = matches!(abi, MpiAbi::OpenMpi { .. });
        let mut sizes = Self {
            abi,
            predefined: Predefined::EMPTY,
            // SAFETY: those are the functions' signatures. Every handle fits in a word.
            type_f2c: unsafe {
                libraries.function(if is_open_mpi {
                    c"PMPI_Type_f2c"
                } else {
                    c"PMPI_Type_fromint"
                })
            },
            // SAFETY: both functions have this signature.
            type_size: unsafe {
                libraries
                    .function(c"PMPI_Type_size_c")
                    .or_else(|| libraries.function(c"PMPI_Type_size_x"))
            },
            in_place: is_open_mpi.then(|| address(c"mpi_fortran_in_place_")).flatten(),
            in_place_f08: address(c"MPIR_F08_MPI_IN_PLACE"),
            in_place_pointer: address(c"MPIR_F_MPI_IN_PLACE"),
        };
        if is_open_mpi && let Some(f2c) = sizes.type_f2c {
            // Handle 0 is `MPI_DATATYPE_NULL`. Only predefined types are static variables.
            // SAFETY: once MPI has started, any integer may be passed.
            let types = (1..PREDEFINED_SLOTS as c_int).map(|handle| unsafe { f2c(handle) });
            for datatype in types.filter(|&datatype| libraries.is_static(datatype)) {
                sizes.predefined.insert(datatype);
            }
        }
        sizes
    }

    /// The size of a call that is about to be made.
    ///
    /// # Safety
    /// `arguments` are those of a call of `entry`.
    #[inline(always)]
    pub unsafe fn at_entry(&self, entry: &WrapperEntry, arguments: &[usize]) -> Size {
        // SAFETY: by this function's contract.
        let Some(items) = (unsafe { self.items(entry, arguments) }) else { return Size::Unknown };
        let size_of = |datatype: u64| match (self.abi, entry.binding) {
            (MpiAbi::OpenMpi { .. }, Binding::C)
                if !self.predefined.contains(datatype as usize) =>
            {
                None
            }
            // SAFETY: the type is predefined.
            (MpiAbi::OpenMpi { .. }, Binding::C) => unsafe { self.read_size(datatype) },
            // SAFETY: any integer may be converted, and the result is null or valid.
            (MpiAbi::OpenMpi { .. }, _) => unsafe {
                self.read_size(self.type_f2c?(datatype as c_int) as u64)
            },
            (abi, _) => abi.size(datatype, |_| None),
        };
        items.bytes(size_of).map_or(Size::KnownOnSuccess, Size::Bytes)
    }

    /// The size of a call that has returned.
    ///
    /// # Safety
    /// `arguments` are those of a call of `entry` that succeeded.
    pub unsafe fn on_success(&self, entry: &WrapperEntry, arguments: &[usize]) -> Option<u64> {
        // SAFETY: `items` leaves out types that MPI ignores, so MPI has accepted this one.
        keeping_errno(|| unsafe {
            self.items(entry, arguments)?.bytes(|handle| {
                let datatype = match (self.abi, entry.binding) {
                    (MpiAbi::Mpich, _) | (_, Binding::C) => handle,
                    _ => self.type_f2c?(handle as c_int) as u64,
                };
                self.read_size(datatype).or_else(|| self.ask_size(datatype))
            })
        })
    }

    /// The size of a datatype, without calling MPI. In Open MPI, `datatype` must be null or valid.
    #[inline(always)]
    unsafe fn read_size(&self, datatype: u64) -> Option<u64> {
        // SAFETY: the address is that of the size in a valid type.
        self.abi
            .size(datatype, |address| (datatype != 0).then(|| unsafe { *(address as *const u64) }))
    }

    /// Asks MPI for a datatype's size. The type must be valid, or MPI would call an error handler.
    unsafe fn ask_size(&self, datatype: u64) -> Option<u64> {
        let (ask, mut size) = (self.type_size.filter(|_| datatype != 0)?, -1);
        // SAFETY: by this function's contract.
        unsafe { ask(datatype as usize, &raw mut size) };
        u64::try_from(size).ok()
    }

    /// The count and the datatype that a call sends. A Fortran datatype is not converted to C.
    #[inline(always)]
    unsafe fn items(&self, entry: &WrapperEntry, arguments: &[usize]) -> Option<Items> {
        let (signature, is_large) = (&entry.signature, entry.function.is_large());
        let word = |position: u8| arguments.get(usize::from(position)).copied();
        if entry.binding == Binding::C {
            let is_in_place = || Some(self.abi.is_in_place(word(0)? as u64));
            return signature.items(self.abi, is_large, is_in_place, |it| Some(word(it)? as u64));
        }
        // SAFETY: Fortran passes a reference to each of these. With eight-byte default integers,
        // the first four bytes are the value, since our processors are little-endian.
        unsafe {
            let value = |position| match is_large && position == signature.count {
                true => read::<u64>(word(position)?),
                false => read::<u32>(word(position)?).map(u64::from),
            };
            signature.items(
                self.abi,
                is_large,
                || self.is_fortran_in_place(entry.binding, word(0)?),
                value,
            )
        }
    }

    /// Whether a Fortran buffer is `MPI_IN_PLACE`. `None` if that variable's address is not known.
    unsafe fn is_fortran_in_place(&self, binding: Binding, buffer: usize) -> Option<bool> {
        // SAFETY: a descriptor begins with an address, and MPICH's variable holds one.
        unsafe {
            Some(match binding {
                Binding::FortranDescriptors => {
                    read::<usize>(buffer)? == self.in_place.or(self.in_place_f08)?
                }
                _ => {
                    let stored = || read::<usize>(self.in_place_pointer?).filter(|&at| at != 0);
                    buffer == self.in_place.or_else(stored)?
                }
            })
        }
    }
}

/// The addresses of Open MPI's predefined types, in a hash set that is never full.
struct Predefined([usize; PREDEFINED_SLOTS]);

impl Predefined {
    const EMPTY: Self = Self([0; PREDEFINED_SLOTS]);

    fn insert(&mut self, datatype: usize) {
        self.0[self.slot(datatype)] = datatype;
    }

    #[inline(always)]
    fn contains(&self, datatype: usize) -> bool {
        self.0[self.slot(datatype)] != 0
    }

    /// The slot that holds the type, or the free slot where it would go. Types that a copy
    /// relocation has moved into the executable can collide, hence the linear probing.
    #[inline(always)]
    fn slot(&self, datatype: usize) -> usize {
        let mut slot = datatype / 512 % PREDEFINED_SLOTS;
        while self.0[slot] != datatype && self.0[slot] != 0 {
            slot = (slot + 1) % PREDEFINED_SLOTS;
        }
        slot
    }
}

/// Reads a `T`, unless `address` is null. Any other address must be that of a `T`.
#[inline(always)]
unsafe fn read<T>(address: usize) -> Option<T> {
    // SAFETY: by this function's contract.
    (address != 0).then(|| unsafe { (address as *const T).read_unaligned() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_that_share_a_slot_are_all_found() {
        let [first, second, absent] = [1, 2, 3].map(|lap| (lap * PREDEFINED_SLOTS - 1) * 512);
        let mut predefined = Predefined::EMPTY;
        predefined.insert(first);
        predefined.insert(second);
        let found = [first, second, absent, 0].map(|datatype| predefined.contains(datatype));
        assert_eq!(found, [true, true, false, false]);
    }
}
