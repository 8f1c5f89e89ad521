//! Loads a task's shared library, or an MPI library, with `dlopen`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};

use anyhow::{Context, Result, anyhow};

/// A task's entry point. It takes `argc`, `argv` and a pointer to an `MPI_Comm`. A C++ exception
/// that escapes it aborts the rank.
pub type EntryPoint = unsafe extern "C-unwind" fn(c_int, *mut *mut c_char, *mut c_void) -> c_int;

pub struct SharedLibrary(NonNull<c_void>);

impl SharedLibrary {
    /// `scope` is `RTLD_LOCAL` or `RTLD_GLOBAL`.
    pub fn open(path: &Path, scope: c_int) -> Result<Self> {
        let name = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: `name` is a C string. Loading runs the library's constructors, and the user has
        // asked us to run this library.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | scope) };
        NonNull::new(handle).map(Self).ok_or_else(|| {
            // SAFETY: after a failed `dlopen`, `dlerror` returns a C string, which is copied at
            // once.
            anyhow!("cannot load {}", unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy())
        })
    }

    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is open, and the name is a C string.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }

    /// Finds `dll_main`, which MPIScheduler calls, or else `exportable_main`, which its manual
    /// names.
    pub fn entry_point(&self) -> Result<EntryPoint> {
        let symbol = self.symbol(c"dll_main").or_else(|| self.symbol(c"exportable_main"));
        let symbol = symbol.context(
            "the library has neither dll_main nor exportable_main (C++ needs extern \"C\")",
        )?;
        // SAFETY: by MPIScheduler's convention, a function of either name is an `EntryPoint`.
        Ok(unsafe { std::mem::transmute::<NonNull<c_void>, EntryPoint>(symbol) })
    }

    /// Flushes C's output streams, and those of the C++ and Fortran runtimes if the library uses
    /// them.
    pub fn flush_output(&self) {
        let flush = |function: &CStr, stream: *mut c_void| {
            if let Some(function) = self.symbol(function) {
                type Flush = unsafe extern "C" fn(*mut c_void);
                // SAFETY: `std::ostream::flush` and gfortran's flush each take one pointer: the
                // stream, or null for all Fortran units.
                unsafe { std::mem::transmute::<NonNull<c_void>, Flush>(function)(stream) };
            }
        };
        // `std::cout` is constructed only in programs that use it. Until then its first word, the
        // vtable pointer, is null.
        // SAFETY: `std::cout` is larger than one word.
        let is_live = |cout: &NonNull<c_void>| unsafe { cout.cast::<usize>().read() } != 0;
        if let Some(cout) = self.symbol(c"_ZSt4cout").filter(is_live) {
            flush(c"_ZNSo5flushEv", cout.as_ptr());
        }
        flush(c"_gfortran_flush_i4", null_mut());
        // SAFETY: `fflush` accepts null, which means every open stream.
        unsafe { libc::fflush(null_mut()) };
    }
}

impl Drop for SharedLibrary {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is closed once.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

/// Looks a symbol up in the global scope: the executable and all `RTLD_GLOBAL` libraries.
pub fn global_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}
