//! Tells the C library, OpenMP runtimes and GPU runtimes from the program's own files, and finds the
//! functions in them that say what a thread is doing.
//!
//! These libraries are mostly stripped, so only their names and what they export can be relied on.

use std::collections::BTreeMap;
use std::ops::Range;

use lockstep_abi::shim;
use lockstep_model::TimePart;

use super::linked_openmp::{self, RuntimeCode};
use crate::binary::{Image, SymbolTable};

/// The libraries whose time belongs to their caller, by the start of their names.
const SYSTEM: &str = "libc.so libm.so libmvec libpthread librt.so libdl.so ld-linux ld-musl libgcc_s \
    libstdc++ libc++ libgfortran libquadmath libimf libsvml libintlc libirc libifcore libaio";
/// The parts of GPU runtimes that export none of their calls, by the start of their names.
const DEVICE: &str = "libpocl libnvidia- libhsa-runtime libamdocl libigdrcl libze_";
const OPENMP_EXPORTS: &str = "GOMP_barrier __kmpc_barrier";
/// The calls of CUDA, HIP and OpenCL that wait for the device, by the start of their names.
const SYNCHRONISING: &str = "cudaDeviceSynchronize cudaStreamSynchronize cudaEventSynchronize \
    cudaThreadSynchronize cudaMemcpy cuCtxSynchronize cuStreamSynchronize cuEventSynchronize cuMemcpy \
    hipDeviceSynchronize hipStreamSynchronize hipEventSynchronize hipMemcpy clFinish clWaitForEvents \
    clEnqueueRead clEnqueueWrite clEnqueueMap";
/// The C library's functions that are not computing, by what they are.
const C_FUNCTIONS: [(TimePart, &str); 3] = [
    (
        TimePart::Io,
        "read write pread pwrite pread64 pwrite64 readv writev preadv pwritev preadv2 pwritev2 open \
         open64 openat creat close fsync fdatasync sync syncfs msync sync_file_range ftruncate truncate \
         fallocate posix_fallocate unlink rename mkdir stat fstat fstatat lseek getdents64 sendfile \
         copy_file_range _IO_file_read _IO_file_write _IO_file_open _IO_file_close",
    ),
    (
        TimePart::ThreadIdle,
        "sched_yield pthread_cond_wait pthread_cond_timedwait pthread_cond_clockwait \
         pthread_barrier_wait pthread_spin_lock pthread_join sem_wait sem_timedwait",
    ),
    (TimePart::Sleep, "nanosleep clock_nanosleep"),
];
/// Parts of the names of the functions that turn numbers into text or back.
const FORMATTING: [&str; 4] = ["printf", "scanf", "strtod", "_gfortran_transfer_"];
/// The most functions that are remembered of one file.
const MAX_LANDMARKS: usize = 16_384;

/// What a file's code is to a thread that runs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum CodeKind {
    /// The executable, or a library that works for it.
    #[default]
    Program,
    /// The C library, a language's runtime, or the kernel's own pages.
    System,
    OpenMp,
    Device,
    /// MPI, its transports and its language bindings.
    Mpi,
    /// Our PMPI library.
    Shim,
}

#[derive(Debug, Default)]
pub(super) struct Landmarks {
    pub kind: CodeKind,
    /// What some functions mean, by their start in the file, each with its end.
    functions: BTreeMap<u64, (u64, TimePart)>,
    /// The C library's functions that turn numbers into text or back, in the same way.
    formatters: BTreeMap<u64, u64>,
    /// The functions of an OpenMP runtime that is linked into the program, in the same way.
    linked_openmp: BTreeMap<u64, u64>,
    /// The stubs through which the file calls other files.
    pub stubs: Vec<Range<u64>>,
    /// The name and the version, if the file is an MPI library that gives them.
    pub mpi_version: Option<String>,
}

fn starts_with_any(name: &[u8], prefixes: &str) -> bool {
    prefixes.split(' ').any(|prefix| name.starts_with(prefix.as_bytes()))
}

fn contains_any(name: &[u8], words: &[&str]) -> bool {
    words.iter().any(|word| memchr::memmem::find(name, word.as_bytes()).is_some())
}

fn is_within(functions: &BTreeMap<u64, u64>, address: u64) -> bool {
    functions.range(..=address).next_back().is_some_and(|(_, &end)| address < end)
}

fn is_any(name: &[u8], names: &str) -> bool {
    names.split(' ').any(|it| it.as_bytes() == name)
}

/// Whether a name is like `cudaMalloc` or `clFinish`.
fn is_device_call(name: &[u8]) -> bool {
    let rest = |prefix: &&str| name.strip_prefix(prefix.as_bytes())?.first();
    ["cuda", "cu", "hip", "cl"].iter().filter_map(rest).any(u8::is_ascii_uppercase)
}

impl Landmarks {
    /// `name` is the file's soname, or else its base name.
    pub fn read(image: &Image, name: &str) -> Self {
        let stubs = [".plt", ".plt.sec", ".plt.got"].iter().filter_map(|name| image.section(name));
        let stubs = stubs.map(|section| section.addresses()).collect();
        let kind = match name.as_bytes() {
            _ if name.starts_with(shim::FILE_NAME) => CodeKind::Shim,
            name if starts_with_any(name, SYSTEM) => CodeKind::System,
            name if starts_with_any(name, DEVICE) => CodeKind::Device,
            _ if image.is_program => return Self { stubs, ..Self::of_program(image) },
            _ => CodeKind::Program,
        };
        let c_functions = C_FUNCTIONS.iter().filter(|_| kind == CodeKind::System);
        let c_functions: BTreeMap<&[u8], TimePart> = c_functions
            .flat_map(|&(part, names)| names.split(' ').map(move |name| (name.as_bytes(), part)))
            .collect();
        let (mut found, mut mpi) = (Self { kind, stubs, ..Self::default() }, MpiVersion::default());
        SymbolTable::exports(image, |name, addresses| {
            let part = match name {
                _ if kind == CodeKind::System => {
                    if contains_any(name, &FORMATTING) && found.formatters.len() < MAX_LANDMARKS {
                        found.formatters.insert(addresses.start, addresses.end);
                    }
                    c_functions.get(name).copied()
                }
                [b'c' | b'h', ..] if is_device_call(name) => {
                    let waits = starts_with_any(name, SYNCHRONISING)
                        && memchr::memmem::find(name, b"Async").is_none();
                    found.kind = if waits { CodeKind::Device } else { found.kind };
                    Some(if waits { TimePart::Device } else { TimePart::Compute })
                }
                // Such as `omp_get_wtime`, which a program may call all the time.
                [b'o', b'm', b'p', b'_', ..] if memchr::memmem::find(name, b"lock").is_none() => {
                    Some(TimePart::Compute)
                }
                [b'G', b'O', ..] | [b'_', b'_', b'k', ..] if is_any(name, OPENMP_EXPORTS) => {
                    found.kind = CodeKind::OpenMp;
                    None
                }
                b"PyInit_MPI" => {
                    found.kind = CodeKind::Mpi;
                    None
                }
                _ => {
                    mpi.add(name, addresses.start);
                    None
                }
            };
            if let Some(part) = part.filter(|_| found.functions.len() < MAX_LANDMARKS) {
                found.functions.insert(addresses.start, (addresses.end, part));
            }
        });
        Self { mpi_version: mpi.read(image), ..found }
    }

    fn of_program(image: &Image) -> Self {
        let mut found = Self::default();
        for (Range { start, end }, code) in
            linked_openmp::functions(image).into_iter().take(MAX_LANDMARKS)
        {
            if code != RuntimeCode::MaySpin {
                found.linked_openmp.insert(start, end);
            }
            let part = match code {
                RuntimeCode::Query => TimePart::Compute,
                RuntimeCode::MaySpin => TimePart::Unknown,
                RuntimeCode::Internal => continue,
            };
            found.functions.insert(start, (end, part));
        }
        found
    }

    /// What the code at this address of the file is.
    pub fn kind_at(&self, address: u64) -> CodeKind {
        if is_within(&self.linked_openmp, address) { CodeKind::OpenMp } else { self.kind }
    }

    /// What a thread is doing in the function at this address of the file, if that is known.
    pub fn part_at(&self, address: u64) -> Option<TimePart> {
        let (_, &(end, part)) = self.functions.range(..=address).next_back()?;
        (address < end).then_some(part)
    }

    pub fn formats_at(&self, address: u64) -> bool {
        is_within(&self.formatters, address)
    }
}

/// What a library's exports say about which MPI it is.
#[derive(Default)]
struct MpiVersion {
    /// The family's name, and the address of the string with its version.
    string: Option<(&'static str, u64)>,
    /// The name of an MPI that is made from MPICH, and may give the version of that.
    derived: Option<&'static str>,
}

impl MpiVersion {
    fn add(&mut self, name: &[u8], address: u64) {
        match name {
            b"ompi_version_string" => self.string = Some(("Open MPI", address)),
            b"MPII_Version_string" => self.string = Some(("MPICH", address)),
            [b'I', b'_', b'M', b'P', b'I', b'_', ..] => self.derived = Some("Intel MPI"),
            [b'm', b'v', b'2' | b'p', b'_', ..] => self.derived = Some("MVAPICH"),
            _ => {}
        }
    }

    fn read(&self, image: &Image) -> Option<String> {
        let (family, address) = self.string?;
        let bytes = image.read_data(address, 32)?;
        let version =
            bytes.iter().take_while(|byte| byte.is_ascii_graphic()).map(|&it| char::from(it));
        Some(
            self.derived
                .map_or_else(|| format!("{family} {}", String::from_iter(version)), Into::into),
        )
    }
}
