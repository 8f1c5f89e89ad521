//! What a wrapper knows about its function.

use std::ffi::{CStr, c_int};
use std::io::Write;
use std::ptr::NonNull;

use lockstep_abi::{CallKind, Function, MpiAbi, Signature};

use crate::errno::keeping_errno;
use crate::loader::Libraries;

/// How arguments are passed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Binding {
    /// By value.
    C,
    /// By reference, and handles are integers.
    Fortran,
    /// As `Fortran`, but a buffer is a descriptor whose first word is its address (TS 29113).
    FortranDescriptors,
}

/// An MPI function in one language binding. It holds no pointer, so that loading the library does
/// not have to relocate one for each wrapper.
pub struct WrapperEntry {
    pub function: Function,
    pub kind: CallKind,
    pub signature: Signature,
    pub binding: Binding,
    /// The position of `ierror` in Fortran.
    error: u8,
}

impl WrapperEntry {
    pub const fn new(index: usize, binding: Binding, error: u8) -> Self {
        let function = Function::from_index(index).expect("the index comes from the table");
        Self { function, kind: function.kind(), signature: function.signature(), binding, error }
    }

    /// The function's row of the table.
    #[inline(always)]
    pub fn row(&self) -> usize {
        self.function.index() / 2
    }

    /// Whether a call that has returned reported success.
    ///
    /// # Safety
    /// `arguments` are those of the call.
    pub unsafe fn succeeded(&self, arguments: &[usize], result: usize) -> bool {
        match self.binding {
            Binding::C => result as c_int == 0,
            // SAFETY: `ierror` is the caller's integer.
            _ => self.ierror(arguments).is_none_or(|ierror| unsafe { ierror.read() } == 0),
        }
    }

    /// Fails a call that no library defines, with `MPI_ERR_UNSUPPORTED_OPERATION`.
    ///
    /// # Safety
    /// `arguments` are those of the call.
    #[cold]
    pub unsafe fn refuse(&self, name: &CStr, arguments: &[usize]) -> usize {
        let code = keeping_errno(|| {
            let line = format!("lockstep: no loaded library defines {}\n", name.to_string_lossy());
            let _ = std::io::stderr().write_all(line.as_bytes());
            match Libraries::now().abi() {
                MpiAbi::Mpich => 44,
                MpiAbi::OpenMpi { .. } => 52,
                MpiAbi::Standard | MpiAbi::Unknown => 55,
            }
        });
        if let Some(ierror) = self.ierror(arguments) {
            // SAFETY: `ierror` is the caller's integer.
            unsafe { ierror.write(code) };
        }
        code as usize
    }

    /// The address of Fortran's `ierror`. `None` in C, and where an `mpi_f08` caller has omitted
    /// it.
    fn ierror(&self, arguments: &[usize]) -> Option<NonNull<c_int>> {
        let address = arguments.get(usize::from(self.error)).filter(|_| self.binding != Binding::C);
        NonNull::new(*address? as *mut c_int)
    }
}
