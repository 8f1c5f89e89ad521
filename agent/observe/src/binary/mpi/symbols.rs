//! What a file has to do with MPI, judging by its symbols.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use lockstep_abi::{CallKind, Function, FunctionSet};
use object::{LittleEndian as LE, elf};

use super::globals::MpiGlobals;
use super::library::MpiLibrary;
use crate::binary::elf::image::Image;
use crate::binary::elf::symbols::{DYNAMIC, FULL, RawSymbols};

/// A program smaller than this cannot hold an MPI library.
const MIN_STATIC_MPI_BYTES: u64 = 1 << 20;
/// The most MPI-like symbols that one file may have.
const MAX_SYMBOLS: usize = 1 << 19;

/// What one file defines and imports of MPI.
#[derive(Debug, Default)]
pub(crate) struct MpiSymbols {
    /// Set if the file is an MPI library: it defines `PMPI_Init` or `PMPI_Init_thread`.
    pub library: Option<Arc<MpiLibrary>>,
    /// Set if the file has Open MPI's predefined objects but not its functions, as version 6's
    /// `libopen_mpi` does.
    pub backend: Option<MpiGlobals>,
    /// The MPI functions that the file imports, by their C or Fortran names, or names for `dlsym`.
    pub imports: FunctionSet,
    /// Whether the file imports a `PMPI_` name, as a profiling tool does.
    pub calls_pmpi: bool,
    /// Whether the file imports `dlopen`, and so may have plug-ins.
    pub loads_code: bool,
    /// Whether the file imports `MPI_Op_create`, so that MPI may run the program's own code.
    pub creates_operators: bool,
    /// Whether the file is an MPI's Fortran layer, which imports every function but calls one only
    /// when the program does.
    pub is_binding: bool,
    /// Whether the file seems to be a stripped program with MPI linked in.
    pub has_stripped_mpi: bool,
}

/// The symbols of one table that pass [`name_of_interest`].
#[derive(Default)]
struct MpiNames {
    defined: HashMap<String, u64>,
    imported: Vec<String>,
}

impl MpiNames {
    fn read(image: &Image, sections: (&str, &str)) -> io::Result<Option<Self>> {
        let Some(raw) = RawSymbols::read(image, sections)? else { return Ok(None) };
        let mut symbols = Self::default();
        for entry in raw.entries() {
            let Some(name) = name_of_interest(raw.name_onwards(entry)) else { continue };
            if symbols.defined.len() + symbols.imported.len() >= MAX_SYMBOLS {
                return Err(io::Error::other(format!("it has over {MAX_SYMBOLS} MPI symbols")));
            } else if entry.st_shndx.get(LE) == elf::SHN_UNDEF {
                symbols.imported.push(name.to_owned());
            } else {
                symbols.defined.insert(name.to_owned(), entry.st_value.get(LE));
            }
        }
        Ok(Some(symbols))
    }

    fn address_of(&self, name: &str) -> Option<u64> {
        self.defined.get(name).copied()
    }

    fn is_mpi(&self) -> bool {
        defines_mpi(|name| self.defined.contains_key(name))
    }
}

/// Whether a file is an MPI library, or has one linked in, given whether it `defines` a symbol.
pub fn defines_mpi(defines: impl Fn(&str) -> bool) -> bool {
    // A static link includes only the one of these that the program calls.
    defines("PMPI_Init") || defines("PMPI_Init_thread")
}

/// The MPI function that an `MPI_` or `PMPI_` symbol names.
pub fn function_named(symbol: &str) -> Option<Function> {
    Function::from_stem(symbol.strip_prefix('P').unwrap_or(symbol).strip_prefix("MPI_")?)
}

/// The symbol name at the start of `strings`, if it may be MPI's, `dlopen` or `dlsym`.
pub fn name_of_interest(strings: &[u8]) -> Option<&str> {
    const PREFIXES: [&[u8]; 7] =
        [b"MPI", b"PMPI", b"mpi", b"pmpi", b"ompi_mpi_", b"dlopen", b"dlsym"];
    const MAX_NAME_BYTES: usize = 64;
    if !PREFIXES.iter().any(|prefix| strings.starts_with(prefix)) {
        return None;
    }
    let length = strings.iter().take(MAX_NAME_BYTES).position(|&byte| byte == 0)?;
    str::from_utf8(&strings[..length]).ok()
}

impl MpiSymbols {
    pub fn read(image: &Image) -> io::Result<Self> {
        let dynamic = MpiNames::read(image, DYNAMIC)?.unwrap_or_default();
        let mut object = Self {
            imports: dynamic.imported.iter().flat_map(|name| functions_behind(name)).collect(),
            calls_pmpi: dynamic.imported.iter().any(|name| name.starts_with("PMPI_")),
            loads_code: dynamic.imported.iter().any(|name| name.starts_with("dlopen")),
            creates_operators: (dynamic.imported.iter())
                .any(|name| name.to_ascii_lowercase().contains("op_create")),
            is_binding: !image.is_program
                && ["mpi_init_", "mpi_init_f08_"]
                    .iter()
                    .any(|&name| dynamic.defined.contains_key(name)),
            ..Self::default()
        };
        if object.calls_mpi()
            && !dynamic.is_mpi()
            && dynamic.imported.iter().any(|it| it == "dlsym")
        {
            object.imports = object.imports | functions_in_strings(image);
        }
        let is_large = image.section(".text").is_some_and(|text| text.size >= MIN_STATIC_MPI_BYTES);
        if image.is_program && object.imports.is_empty() {
            match MpiNames::read(image, FULL)? {
                Some(all) if all.is_mpi() => {
                    object.library =
                        Some(Arc::new(MpiLibrary::new(image, |name| all.address_of(name))))
                }
                Some(_) => {}
                None => {
                    object.has_stripped_mpi = is_large && !dynamic.is_mpi() && mentions_mpi(image)
                }
            }
        }
        if object.library.is_none() && dynamic.is_mpi() {
            object.library =
                Some(Arc::new(MpiLibrary::new(image, |name| dynamic.address_of(name))));
        } else if dynamic.defined.contains_key("ompi_mpi_comm_world_addr") && !image.is_program {
            object.backend = Some(MpiGlobals::find(image, |name| dynamic.address_of(name)));
        }
        Ok(object)
    }

    /// Whether mapping this file can change which probes a process needs.
    pub fn affects_probes(&self) -> bool {
        self.library.is_some()
            || self.backend.is_some()
            || self.has_stripped_mpi
            || self.calls_mpi()
    }

    /// Whether outermost MPI calls can come from this file's code.
    pub fn is_caller(&self) -> bool {
        !self.imports.is_empty() && self.library.is_none()
    }

    /// Whether the file is a part of the program that calls MPI, and not one of MPI's bindings.
    pub fn calls_mpi(&self) -> bool {
        self.is_caller() && !self.is_binding
    }
}

/// Whether the file's strings suggest an MPI library, whose error messages name its functions.
fn mentions_mpi(image: &Image) -> bool {
    let text = image.section(".rodata").and_then(|section| image.read(section).ok());
    text.is_some_and(|text| memchr::memmem::find(&text, b"MPI_Comm_rank").is_some())
}

/// The functions whose C names are strings of the file, as they are for a call of `dlsym`.
fn functions_in_strings(image: &Image) -> FunctionSet {
    let text = image.read_named(".rodata").unwrap_or_default();
    let names =
        memchr::memmem::find_iter(&text, b"MPI_").filter_map(|at| name_of_interest(&text[at..]));
    names.filter_map(function_named).collect()
}

/// The C functions that a call to this symbol can reach.
fn functions_behind(symbol: &str) -> impl Iterator<Item = Function> {
    let lower = symbol.to_ascii_lowercase();
    let is_fortran = lower == symbol || symbol.to_ascii_uppercase() == symbol;
    let stem = ["mpi_", "pmpi_", "pmpir_"].iter().find_map(|prefix| lower.strip_prefix(prefix));
    let function = stem.and_then(|stem| {
        let suffixes = ["_large", "_f08ts", "_f08", "_fts", "_f", "_cptr"];
        let stem = stem.trim_end_matches('_');
        Function::from_stem(
            suffixes.iter().fold(stem, |s, suffix| s.strip_suffix(suffix).unwrap_or(s)),
        )
    });
    function.into_iter().chain(function.filter(|_| is_fortran).and_then(Function::large))
}

/// The MPI functions that a process made of these files can call.
///
/// Each probe costs a private copy of a page, and the kernel visits every process that maps the
/// library to place or remove it. So only what the program imports is probed, where that is known.
/// A plug-in's imports are added when it is mapped, and a function whose name is put together at run
/// time when the sampler finds it.
pub(crate) fn reachable_functions<'a>(
    objects: impl Iterator<Item = &'a MpiSymbols>,
) -> FunctionSet {
    let callers = objects.filter(|object| object.calls_mpi());
    let imports = callers.fold(FunctionSet::default(), |all, object| all | object.imports);
    let is_complete = imports.iter().any(|function| function.kind() == CallKind::Init);
    Function::all()
        .filter(|&f| !is_complete || imports.contains(f) || f.kind().is_lifecycle())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(symbol: &str) -> Vec<String> {
        functions_behind(symbol).map(|function| function.to_string()).collect()
    }

    fn importing(symbols: &[&str]) -> MpiSymbols {
        MpiSymbols {
            imports: symbols.iter().flat_map(|s| functions_behind(s)).collect(),
            ..MpiSymbols::default()
        }
    }

    fn reaches_bcast(objects: &[MpiSymbols]) -> bool {
        reachable_functions(objects.iter()).contains(Function::from_stem("Bcast").unwrap())
    }

    #[test]
    fn fortran_names_lead_to_c_functions() {
        assert_eq!(names("PMPI_Send"), ["MPI_Send"]);
        assert_eq!(names("MPI_Send_c"), ["MPI_Send_c"]);
        assert_eq!(names("mpi_barrier_"), ["MPI_Barrier"]);
        assert_eq!(names("MPI_BARRIER"), ["MPI_Barrier"]);
        assert_eq!(names("mpi_send_f08ts_large_"), ["MPI_Send", "MPI_Send_c"]);
        assert!(names("MPI_Comm_rank").is_empty());
    }

    #[test]
    fn imports_narrow_the_probes_only_when_they_tell_all() {
        let program = || importing(&["MPI_Init", "MPI_Send"]);
        let binding = MpiSymbols { is_binding: true, ..importing(&["PMPI_Init", "PMPI_Bcast"]) };
        assert!(!reaches_bcast(&[program(), binding]));
        assert!(reaches_bcast(&[program(), importing(&["MPI_Bcast"])]));
        assert!(!reaches_bcast(&[MpiSymbols { loads_code: true, ..program() }]));
        assert!(reaches_bcast(&[importing(&["MPI_Send"])]));
    }
}
