//! The rank's persistent requests, by handle. The lock is never held across a call into MPI.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use lockstep_abi::{Addressee, MpiAbi, Persistence, Prepared, ThreadBlock};

use crate::entry::{Binding, WrapperEntry};
use crate::peers::FORTRAN;

pub struct PersistentRequests {
    abi: MpiAbi,
    table: Mutex<RequestTable>,
}

#[derive(Default)]
struct RequestTable {
    by_handle: BTreeMap<u64, Prepared>,
    /// Requests whose handles a start in progress may change, keyed by the address of the handle.
    moving: BTreeMap<usize, Prepared>,
}

impl PersistentRequests {
    pub fn new(abi: MpiAbi) -> Self {
        Self { abi, table: Mutex::default() }
    }

    fn table(&self) -> MutexGuard<'_, RequestTable> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_int_handles(&self, entry: &WrapperEntry) -> bool {
        entry.binding != Binding::C || self.abi == MpiAbi::Mpich
    }

    /// Reads a request handle. `address` must point to a request in the entry's language binding.
    unsafe fn handle_at(&self, entry: &WrapperEntry, address: usize) -> u64 {
        // Only MPICH has the same handles in both languages.
        let language = if self.abi == MpiAbi::Mpich { 0 } else { FORTRAN };
        // SAFETY: by this function's contract.
        unsafe {
            match self.has_int_handles(entry) {
                true => language | u64::from((address as *const u32).read_unaligned()),
                false => (address as *const u64).read_unaligned(),
            }
        }
    }

    /// The addresses of the requests that a call starts or frees. Empty for a null pointer, which
    /// is an error that MPI has yet to report.
    unsafe fn addresses(
        &self,
        entry: &WrapperEntry,
        arguments: &[usize],
    ) -> impl Iterator<Item = usize> + use<> {
        let (count, first) = match (entry.signature.persistence, arguments) {
            (Persistence::StartsAll, &[count, first, ..]) if entry.binding == Binding::C => {
                (count as i32, first)
            }
            (Persistence::StartsAll, &[count, first, ..]) => {
                // SAFETY: Fortran passes a reference to the count.
                (unsafe { *(count as *const i32) }, first)
            }
            _ => (1, arguments.first().copied().unwrap_or(0)),
        };
        let width = if self.has_int_handles(entry) { 4 } else { 8 };
        let count = if first == 0 { 0 } else { usize::try_from(count).unwrap_or(0) };
        (0..count).map(move |index| first + index * width)
    }

    /// Remembers the request that a call has just returned.
    ///
    /// # Safety
    /// `arguments` are those of a call of `entry` that succeeded.
    #[cold]
    pub unsafe fn on_prepared(
        &self,
        entry: &WrapperEntry,
        arguments: &[usize],
        bytes: Option<u64>,
        addressee: Option<Addressee>,
    ) {
        let Some(&address) = arguments.get(usize::from(entry.signature.request)) else { return };
        let may_move = entry.signature.persistence == Persistence::PreparesBuffered
            && matches!(self.abi, MpiAbi::OpenMpi { .. });
        // SAFETY: MPI has just written the request there.
        let handle = unsafe { self.handle_at(entry, address) };
        self.table().by_handle.insert(handle, Prepared::new(bytes, addressee, may_move));
    }

    /// Forgets the request that a call is about to free.
    ///
    /// # Safety
    /// `arguments` are those of a call of `entry`.
    pub unsafe fn on_free(&self, entry: &WrapperEntry, arguments: &[usize]) {
        // SAFETY: by this function's contract.
        unsafe {
            for address in self.addresses(entry, arguments) {
                self.table().by_handle.remove(&self.handle_at(entry, address));
            }
        }
    }

    /// Records the messages of the requests that a call is about to start. Returns their bytes, if
    /// all are known.
    ///
    /// # Safety
    /// `arguments` are those of a call of `entry`.
    pub unsafe fn on_start(
        &self,
        entry: &WrapperEntry,
        arguments: &[usize],
        block: &ThreadBlock,
    ) -> Option<u64> {
        let (mut table, mut total) = (self.table(), Some(0_u64));
        // SAFETY: by this function's contract.
        for address in unsafe { self.addresses(entry, arguments) } {
            // SAFETY: the address is that of one of the call's requests.
            let handle = unsafe { self.handle_at(entry, address) };
            let prepared = table.by_handle.get(&handle).copied();
            let bytes = prepared.and_then(|prepared| prepared.start(block));
            total = total.zip(bytes).map(|(total, bytes)| total.wrapping_add(bytes));
            if let Some(prepared) = prepared.filter(Prepared::may_move) {
                table.by_handle.remove(&handle);
                table.moving.insert(address, prepared);
            }
        }
        total
    }

    /// Stores the requests whose handles the start may have changed, under their new handles.
    ///
    /// # Safety
    /// `arguments` are those of a call of `entry` that has returned.
    pub unsafe fn on_started(&self, entry: &WrapperEntry, arguments: &[usize]) {
        let mut table = self.table();
        // SAFETY: by this function's contract.
        for address in unsafe { self.addresses(entry, arguments) } {
            if let Some(prepared) = table.moving.remove(&address) {
                // SAFETY: the address is that of one of the call's requests.
                table.by_handle.insert(unsafe { self.handle_at(entry, address) }, prepared);
            }
        }
    }
}
