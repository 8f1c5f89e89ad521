//! The exported functions. `build/main.rs` lists them from the table.
#![expect(non_snake_case, reason = "the names are MPI's")]

use crate::entry::{Binding, WrapperEntry};
use crate::next::NEXT;

macro_rules! word {
    ($argument:ident) => {
        usize
    };
}

macro_rules! wrapper {
    ($name:ident($($argument:ident),*), $symbol:literal, $index:literal, $($hooks:ident)::+, $entry:expr) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn $name() {
            crate::thread::note_return_address!($name::wrapper)
        }

        mod $name {
            use super::{Binding, WrapperEntry, NEXT};

            pub unsafe extern "C-unwind" fn wrapper($($argument: usize),*) -> usize {
                static ENTRY: WrapperEntry = $entry;
                type Same = unsafe extern "C-unwind" fn($(word!($argument)),*) -> usize;
                let arguments = [$($argument),*];
                // SAFETY: the program passed what MPI requires of a function with this name, and
                // the next definition of that name has the same signature.
                unsafe {
                    let Some(next) = NEXT[$index].get($symbol) else {
                        return ENTRY.refuse($symbol, &arguments);
                    };
                    crate::$($hooks)::+::before(&ENTRY, &arguments);
                    let result = std::mem::transmute::<*mut libc::c_void, Same>(next.as_ptr())($($argument),*);
                    crate::$($hooks)::+::after(&ENTRY, &arguments, result);
                    result
                }
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/wrappers.rs"));
