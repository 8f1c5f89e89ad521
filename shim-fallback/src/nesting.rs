//! Tells a nested MPI call from the first call after a `longjmp` or an exception left the previous
//! one.
//!
//! In both cases the new call can be deeper on the stack than the recorded one, so addresses cannot
//! tell them apart, and the old stack may be unmapped. The unwinder can tell, and reads only live
//! frames. Unwinding takes microseconds, but only MPI calls from callbacks need it.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use crate::errno::keeping_errno;

const CONTINUE: c_int = 0;
const STOP: c_int = 4;

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        state: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    /// During a backtrace, this is the visited frame's stack pointer.
    fn _Unwind_GetCFA(context: *mut c_void) -> usize;
}

struct FrameSearch<'a> {
    code: &'a Range<usize>,
    inner: usize,
    outer: usize,
    found: bool,
}

/// Whether a function in `code` has a live frame above `inner` and not above `outer`.
#[cold]
pub fn has_frame_between(code: &Range<usize>, inner: usize, outer: usize) -> bool {
    let mut search = FrameSearch { code, inner, outer, found: false };
    // SAFETY: `visit` gets the `FrameSearch` that it expects.
    keeping_errno(|| unsafe { _Unwind_Backtrace(visit, (&raw mut search).cast()) });
    search.found
}

unsafe extern "C" fn visit(context: *mut c_void, search: *mut c_void) -> c_int {
    // SAFETY: the unwinder passes a live context and the pointer that it was given.
    let (search, instruction, stack) = unsafe {
        (&mut *search.cast::<FrameSearch>(), _Unwind_GetIP(context), _Unwind_GetCFA(context))
    };
    if stack > search.outer {
        return STOP;
    }
    search.found = stack > search.inner && search.code.contains(&instruction);
    if search.found { STOP } else { CONTINUE }
}
