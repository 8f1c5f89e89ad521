//! A file's symbols, by address and by name.

use std::ops::Range;
use std::{fmt, io};

use cpp_demangle::{DemangleOptions, DemangleWrite, Symbol};
use object::{LittleEndian as LE, elf};

use super::image::Image;

const MAX_SYMBOL_BYTES: usize = 2048;
/// The limit on a demangled name. A short C++ symbol can expand to a name of any length.
const MAX_NAME_BYTES: usize = 256;

/// The sections of the full symbol table and of its strings. Stripping removes them.
pub const FULL: (&str, &str) = (".symtab", ".strtab");
/// The sections of the dynamic symbol table and of its strings.
pub const DYNAMIC: (&str, &str) = (".dynsym", ".dynstr");

/// A symbol table and its strings, as they are in the file.
#[derive(Default)]
pub struct RawSymbols {
    table: Vec<u8>,
    strings: Vec<u8>,
}

impl RawSymbols {
    /// Reads [`FULL`] or [`DYNAMIC`]. `None` if the file lacks either section.
    pub fn read(image: &Image, (table, strings): (&str, &str)) -> io::Result<Option<Self>> {
        let (Some(table), Some(strings)) = (image.section(table), image.section(strings)) else {
            return Ok(None);
        };
        Ok(Some(Self { table: image.read(table)?, strings: image.read(strings)? }))
    }

    /// The symbols in the file's order. Empty if the table is malformed.
    pub fn entries(&self) -> &[elf::Sym64<LE>] {
        object::pod::slice_from_all_bytes(&self.table).unwrap_or_default()
    }

    /// The strings from the start of a symbol's name onwards. The caller finds the name's end.
    pub fn name_onwards(&self, symbol: &elf::Sym64<LE>) -> &[u8] {
        self.strings.get(symbol.st_name.get(LE) as usize..).unwrap_or_default()
    }
}

/// A file's functions and variables, for look-ups by address and by name.
#[derive(Default)]
pub(crate) struct SymbolTable {
    /// The functions and variables that the file defines, in order of address.
    symbols: Vec<elf::Sym64<LE>>,
    strings: Vec<u8>,
}

impl SymbolTable {
    /// Reads `.symtab`, or `.dynsym` if the file is stripped. Empty if both are missing or
    /// malformed.
    pub fn read(image: &Image) -> Self {
        let read = |sections| {
            let raw = RawSymbols::read(image, sections).ok()??;
            let entries = Some(raw.entries()).filter(|entries| !entries.is_empty())?;
            let is_wanted = |symbol: &&elf::Sym64<LE>| {
                symbol.st_shndx.get(LE) != elf::SHN_UNDEF
                    && symbol.st_size.get(LE) > 0
                    && [elf::STT_FUNC, elf::STT_OBJECT].contains(&symbol.st_type())
            };
            let mut symbols: Vec<_> = entries.iter().filter(is_wanted).copied().collect();
            // Look-ups use the last of several names for one address, so sort global after weak.
            symbols.sort_by_key(|it| (it.st_value.get(LE), it.st_bind() == elf::STB_GLOBAL));
            Some(Self { symbols, strings: raw.strings })
        };
        [FULL, DYNAMIC].into_iter().find_map(read).unwrap_or_default()
    }

    /// The start and the symbol of the function that holds an address in the file.
    pub fn function_at(&self, address: u64) -> Option<(u64, &str)> {
        let after = self.symbols.partition_point(|symbol| symbol.st_value.get(LE) <= address);
        let symbol = self.symbols.get(after.checked_sub(1)?)?;
        let start = symbol.st_value.get(LE);
        let holds = symbol.st_type() == elf::STT_FUNC && address - start < symbol.st_size.get(LE);
        Some((start, self.name(symbol).filter(|_| holds)?))
    }

    pub fn address_of(&self, name: &str) -> Option<u64> {
        let symbol = self.symbols.iter().find(|symbol| self.name(symbol) == Some(name))?;
        Some(symbol.st_value.get(LE))
    }

    /// Each function and variable that the file exports, with its addresses.
    pub fn exports(image: &Image, visit: impl FnMut(&[u8], Range<u64>)) {
        Self::each_in(image, DYNAMIC, true, visit);
    }

    /// The same of all that the file defines. A stripped file has none.
    pub fn definitions(image: &Image, visit: impl FnMut(&[u8], Range<u64>)) {
        Self::each_in(image, FULL, true, visit);
    }

    /// The name of each function and variable that the file imports.
    pub fn imports(image: &Image, mut visit: impl FnMut(&[u8])) {
        Self::each_in(image, DYNAMIC, false, |name, _| visit(name));
    }

    fn each_in(
        image: &Image,
        sections: (&str, &str),
        defined: bool,
        mut visit: impl FnMut(&[u8], Range<u64>),
    ) {
        let raw = RawSymbols::read(image, sections).ok().flatten().unwrap_or_default();
        let is_wanted = |it: &&elf::Sym64<LE>| (it.st_shndx.get(LE) != elf::SHN_UNDEF) == defined;
        for symbol in raw.entries().iter().filter(is_wanted) {
            let (rest, start) = (raw.name_onwards(symbol), symbol.st_value.get(LE));
            if let Some(length) = memchr::memchr(0, &rest[..rest.len().min(MAX_SYMBOL_BYTES)]) {
                visit(&rest[..length], start..start.saturating_add(symbol.st_size.get(LE)));
            }
        }
    }

    fn name(&self, symbol: &elf::Sym64<LE>) -> Option<&str> {
        let rest = self.strings.get(symbol.st_name.get(LE) as usize..)?;
        let length = memchr::memchr(0, &rest[..rest.len().min(MAX_SYMBOL_BYTES)])?;
        str::from_utf8(&rest[..length]).ok()
    }
}

/// The name of a C, C++ or Fortran function as it is in the source, without parameters.
pub fn demangle(symbol: &str) -> String {
    // Compilers add `.cold` or `.constprop.0` to the parts and copies that they make, and linkers
    // a version such as `@@GLIBC_2.17`.
    let symbol = symbol.split(['.', '@']).next().filter(|it| !it.is_empty()).unwrap_or(symbol);
    let name =
        demangle_cpp(symbol).or_else(|| demangle_fortran(symbol)).unwrap_or_else(|| symbol.into());
    name[..name.floor_char_boundary(MAX_NAME_BYTES)].into()
}

/// Undoes what gfortran, Intel's compilers and flang make of a procedure's name.
fn demangle_fortran(symbol: &str) -> Option<String> {
    // They all write names in lower case, with one underscore after any that is in no module.
    let is_plain = |name: &&str| {
        name.starts_with(|it: char| it.is_ascii_lowercase())
            && !name.ends_with('_')
            && !name.contains(|it: char| it.is_ascii_uppercase())
    };
    let external = symbol.strip_suffix('_').filter(is_plain);
    let in_module = (symbol.strip_prefix("__").and_then(|rest| rest.split_once("_MOD_")))
        .or_else(|| symbol.strip_prefix("_QM")?.split_once('P'))
        .or_else(|| external?.split_once("_mp_"));
    in_module
        .map(|(module, procedure)| format!("{module}::{procedure}"))
        .or(external.map(Into::into))
}

fn demangle_cpp(symbol: &str) -> Option<String> {
    struct Capped(String);

    impl DemangleWrite for Capped {
        fn write_string(&mut self, piece: &str) -> fmt::Result {
            self.0.push_str(piece);
            if self.0.len() > MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
        }
    }

    // Require the `_Z` prefix, or a C function `f` would be demangled as the type `float`.
    let parsed = Symbol::new(symbol.starts_with("_Z").then_some(symbol)?).ok()?;
    let mut name = Capped(String::new());
    let options = DemangleOptions::new().no_params().no_return_type();
    let is_whole = parsed.structured_demangle(&mut name, &options).is_ok();
    (is_whole || name.0.len() > MAX_NAME_BYTES).then_some(name.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_language_gets_its_own_names_back() {
        let symbols = [
            "_ZN9LAMMPS_NS9CommBrick12forward_commEi",
            "__halo_MOD_swap",
            "f",
            "step.isra.0",
            "_Z",
        ];
        let names = ["LAMMPS_NS::CommBrick::forward_comm", "halo::swap", "f", "step", "_Z"];
        assert_eq!(symbols.map(demangle), names);
        let symbols = ["mp_sum_", "halo_mp_swap_", "_QMhaloPswap", "MAIN__", "step_._omp_fn.0"];
        assert_eq!(symbols.map(demangle), ["mp_sum", "halo::swap", "halo::swap", "MAIN__", "step"]);
        assert_eq!(demangle("clock_nanosleep@@GLIBC_2.17"), "clock_nanosleep");
    }
}
