//! Where each wrapper forwards its call to.

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::errno::keeping_errno;
use crate::loader::Libraries;

// Defines `WRAPPERS`, the number of wrappers, and `C_FUNCTIONS`, which lists each C function's name
// and its index in `NEXT`.
include!(concat!(env!("OUT_DIR"), "/next.rs"));

/// One element for each wrapper, at the index that `build/main.rs` gives the wrapper.
pub static NEXT: [Next; WRAPPERS] = [const { Next(AtomicPtr::new(ptr::null_mut())) }; WRAPPERS];

/// The address of the definition that a wrapper interposes on: another tool's, or MPI's own.
pub struct Next(AtomicPtr<c_void>);

impl Next {
    /// Looks `name` up on first use, as the dynamic linker would.
    #[inline(always)]
    pub fn get(&self, name: &CStr) -> Option<NonNull<c_void>> {
        match NonNull::new(self.0.load(Acquire)) {
            None => self.look_up(name),
            bound => bound,
        }
    }

    #[cold]
    #[inline(never)]
    fn look_up(&self, name: &CStr) -> Option<NonNull<c_void>> {
        keeping_errno(|| self.bind(name, &Libraries::now()))
    }

    pub fn bind(&self, name: &CStr, libraries: &Libraries) -> Option<NonNull<c_void>> {
        let next = libraries.next(name)?;
        self.0.store(next.as_ptr(), Release);
        Some(next)
    }
}
