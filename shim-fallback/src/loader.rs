//! Finds symbols in the libraries that the process has loaded, whatever their scope.

use std::cell::OnceCell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::ops::Range;
use std::ptr::NonNull;

use libc::{Elf64_Phdr, PT_LOAD, RTLD_DEFAULT, RTLD_LAZY, RTLD_NEXT, RTLD_NOLOAD};
use lockstep_abi::MpiAbi;

type Symbol = NonNull<c_void>;

/// A loaded program or library.
pub struct LoadedObject {
    name: CString,
    /// The load bias: what is added to an address in the file to get its address in memory.
    pub base: usize,
    headers: Vec<Elf64_Phdr>,
}

impl LoadedObject {
    /// The addresses and flags of the segments of one type.
    pub fn segments(&self, kind: u32) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.headers.iter().filter(move |header| header.p_type == kind).map(|header| {
            let start = self.base.wrapping_add(header.p_vaddr as usize);
            (start..start + header.p_memsz as usize, header.p_flags)
        })
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments(PT_LOAD).any(|(range, _)| range.contains(&address))
    }

    /// Whether the object is this library.
    pub fn is_own(&self) -> bool {
        self.contains(for_each_object as *const () as usize)
    }
}

/// Visits the loaded objects in load order. The loader's lock is held meanwhile, so none can be
/// unloaded, and `visit` must not call the loader.
pub fn for_each_object(mut visit: &mut dyn FnMut(LoadedObject)) {
    unsafe extern "C" fn each(
        info: *mut libc::dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes a live object, and passes on the pointer given below.
        unsafe {
            let info = &*info;
            (*visit.cast::<&mut dyn FnMut(LoadedObject)>())(LoadedObject {
                name: CStr::from_ptr(info.dlpi_name).into(),
                base: info.dlpi_addr as usize,
                headers: std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()).into(),
            });
        }
        0
    }
    // SAFETY: `each` gets the closure that it expects.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
}

/// Looks symbols up in the loaded objects. The objects are listed only if `dlsym` alone cannot
/// answer.
#[derive(Default)]
pub struct Libraries {
    objects: OnceCell<Vec<LoadedObject>>,
    /// The objects loaded after this library that define or link MPI, with their indexes in
    /// `objects`.
    late: OnceCell<Vec<(usize, LibraryHandle)>>,
}

impl Libraries {
    pub fn now() -> Self {
        Self::default()
    }

    /// The definition that would be used if ours did not exist.
    pub fn next(&self, name: &CStr) -> Option<Symbol> {
        look_up(RTLD_NEXT, name).or_else(|| self.find_late(name)).or_else(|| {
            // An MPI linked into the executable precedes us in the search order, so `RTLD_NEXT`
            // misses it. Use its `PMPI_` name.
            let is_c = name.to_bytes().starts_with(b"MPI_");
            let prefix: &[u8] = if is_c { b"P" } else { b"p" };
            look_up(RTLD_DEFAULT, &CString::new([prefix, name.to_bytes()].concat()).ok()?)
        })
    }

    /// Looks up a symbol that this library does not define. The global scope is searched first,
    /// since a copy relocation can move a library's variable into the executable.
    pub fn find(&self, name: &CStr) -> Option<Symbol> {
        look_up(RTLD_DEFAULT, name).or_else(|| self.find_late(name))
    }

    /// Looks up a function that this library does not define.
    ///
    /// # Safety
    /// `T` is the function's type.
    pub unsafe fn function<T>(&self, name: &CStr) -> Option<T> {
        // SAFETY: by this function's contract.
        self.find(name).map(|symbol| unsafe { std::mem::transmute_copy(&symbol) })
    }

    pub fn abi(&self) -> MpiAbi {
        let read = |name: &CStr, offset: u8| {
            // SAFETY: the names are of Open MPI's predefined types, which are 512 bytes long.
            Some(unsafe { self.find(name)?.byte_add(offset.into()).cast::<u64>().read() })
        };
        MpiAbi::recognise(|name| self.find(name).is_some(), read)
    }

    /// Whether an address is in a program or library, and so not on a heap.
    pub fn is_static(&self, address: usize) -> bool {
        self.objects().iter().any(|object| object.contains(address))
    }

    /// The addresses of this library.
    pub fn own_range(&self) -> Range<usize> {
        let own = self.objects().iter().filter(|object| object.is_own());
        let segments = own.flat_map(|object| object.segments(PT_LOAD)).map(|(range, _)| range);
        segments.reduce(|first, last| first.start..last.end).unwrap_or_default()
    }

    /// Searches libraries loaded with `RTLD_LOCAL`, as Python and Julia load MPI.
    fn find_late(&self, name: &CStr) -> Option<Symbol> {
        // `dlopen` can run a library's constructors early. If MPI is in the global scope, a C name
        // that was not found there does not exist, so skip the search.
        let is_c = name.to_bytes().first().is_some_and(u8::is_ascii_uppercase);
        if is_c && look_up(RTLD_DEFAULT, c"PMPI_Init").is_some() {
            return None;
        }
        self.late().iter().find_map(|(index, handle)| {
            let object = &self.objects()[*index];
            // `dlsym` also searches the handle's dependencies, which may include this library.
            let symbol = handle.look_up(name).filter(|at| object.contains(at.addr().get()))?;
            // The caller keeps the address, so leak a reference that stops the library from
            // unloading.
            std::mem::forget(LibraryHandle::open(&object.name));
            Some(symbol)
        })
    }

    fn late(&self) -> &[(usize, LibraryHandle)] {
        self.late.get_or_init(|| {
            // Skip the objects before this library. A tool among them forwards its calls to us, so
            // forwarding to that tool would recurse for ever.
            let later =
                self.objects().iter().enumerate().skip_while(|(_, object)| !object.is_own());
            let open = |(index, object): (_, &LoadedObject)| {
                Some((index, LibraryHandle::open(&object.name)?))
            };
            let reaches_mpi = |handle: &LibraryHandle| {
                // The last name is for Open MPI 6, which has its predefined objects in a separate
                // library.
                [c"MPI_Init", c"PMPI_Init", c"mpi_init_", c"ompi_mpi_int"]
                    .iter()
                    .any(|name| handle.look_up(name).is_some())
            };
            later.skip(1).filter_map(open).filter(|(_, handle)| reaches_mpi(handle)).collect()
        })
    }

    fn objects(&self) -> &[LoadedObject] {
        self.objects.get_or_init(|| {
            let mut objects = Vec::new();
            for_each_object(&mut |object| objects.push(object));
            objects
        })
    }
}

/// A reference to a library that was already loaded.
struct LibraryHandle(NonNull<c_void>);

impl LibraryHandle {
    fn open(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string, and `RTLD_NOLOAD` brings in no new code.
        checked(unsafe { libc::dlopen(name.as_ptr(), RTLD_LAZY | RTLD_NOLOAD) }).map(Self)
    }

    fn look_up(&self, name: &CStr) -> Option<Symbol> {
        look_up(self.0.as_ptr(), name)
    }
}

impl Drop for LibraryHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is open, and is closed once.
        unsafe { libc::dlclose(self.0.as_ptr()) };
    }
}

fn look_up(scope: *mut c_void, name: &CStr) -> Option<Symbol> {
    // SAFETY: `scope` is an open handle or a pseudo-handle, and the name is a C string.
    checked(unsafe { libc::dlsym(scope, name.as_ptr()) })
}

/// Clears `dlerror` after a failed look-up, since the program would take the error for its own.
fn checked(result: *mut c_void) -> Option<Symbol> {
    if result.is_null() {
        // SAFETY: the message belongs to this thread.
        unsafe { libc::dlerror() };
    }
    NonNull::new(result)
}
