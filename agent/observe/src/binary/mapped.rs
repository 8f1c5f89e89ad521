//! An opened file that a process maps, and the naming of addresses in it.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use lockstep_model::Location;

use super::elf::image::{Image, open_regular};
use super::elf::lines;
use super::elf::symbols::{SymbolTable, demangle};
use super::mapping::Mapping;

/// A program or library as one process maps it. The file stays readable after the process has
/// exited.
#[derive(Debug)]
pub(crate) struct Binary {
    pub file: File,
    pub name: String,
    /// The addresses of the file's code in the process.
    pub addresses: Range<u64>,
    /// The load bias: what is added to an address in the file to get one in the process.
    pub bias: u64,
}

impl Binary {
    pub fn open(pid: u32, mapping: &Mapping) -> io::Result<Self> {
        let file = open_mapped(pid, mapping)?;
        let bias = Image::parse(&file)?
            .load_bias(&mapping.addresses, mapping.offset)
            .ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { file, name: mapping.name.clone(), addresses: mapping.addresses.clone(), bias })
    }

    /// Finds the function and the source line of each address, reading the file once. For a call
    /// site, pass the return address minus 1.
    pub fn locate(&self, addresses: &[u64]) -> Vec<Location> {
        let offsets: Vec<u64> = addresses.iter().map(|it| it.wrapping_sub(self.bias)).collect();
        let image = Image::parse(&self.file).ok();
        let names = image.as_ref().map(SymbolTable::read).unwrap_or_default();
        let lines = image.as_ref().map(|image| lines::find(image, &offsets)).unwrap_or_default();
        let locate = |offset| {
            let (file, line) = lines.get(&offset).cloned().unzip();
            let function = names.function_at(offset).map(|(_, symbol)| demangle(symbol));
            Location { object: self.name.clone(), offset, function, file, line }
        };
        offsets.iter().copied().map(locate).collect()
    }
}

/// Opens the file behind a mapping. Only root may follow the link in `/proc/PID/map_files`. Other
/// users open the path that the link names, and check that it is still the same inode.
fn open_mapped(pid: u32, mapping: &Mapping) -> io::Result<File> {
    let link = mapping.path(pid);
    match open_regular(&link) {
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
            let file = open_regular(&fs::read_link(link)?)?;
            let is_same = file.metadata()?.ino() == mapping.file.1;
            if is_same { Ok(file) } else { Err(io::ErrorKind::NotFound.into()) }
        }
        opened => opened,
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const SOURCE: &str =
        "\n\nint answer(void) { return 42; }\nint main(void) { return answer(); }\n";

    /// Compiles `SOURCE`, and returns the program with the address of its function `answer`.
    fn build(flags: &[&str]) -> (Binary, u64) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("deep.c"), SOURCE).unwrap();
        let mut cc = Command::new("cc");
        assert!(cc.current_dir(&dir).arg("deep.c").args(flags).status().unwrap().success());
        let file = File::options().read(true).write(true).open(dir.path().join("a.out")).unwrap();
        let address =
            SymbolTable::read(&Image::parse(&file).unwrap()).address_of("answer").unwrap();
        (Binary { file, name: "a.out".into(), addresses: 0..0, bias: 0x7000 }, address + 0x7000)
    }

    #[test]
    fn every_version_of_dwarf_gives_the_line() {
        for version in ["-gdwarf-3", "-gdwarf-4", "-gdwarf-5"] {
            let (binary, address) = build(&[version]);
            assert_eq!(binary.locate(&[address + 1])[0].to_string(), "answer (deep.c:3)");
        }
    }

    #[test]
    fn without_a_line_table_the_offset_stands_in() {
        let (binary, address) = build(&[]);
        let shown: Vec<_> =
            binary.locate(&[address, 0x7001]).iter().map(|it| it.to_string()).collect();
        assert_eq!(shown, [format!("answer (a.out+{:#x})", address - 0x7000), "a.out+0x1".into()]);
    }

    #[test]
    fn a_damaged_file_still_gives_each_address_back() {
        let (binary, address) = build(&["-g"]);
        let mut whole = vec![0; binary.file.metadata().unwrap().len() as usize];
        binary.file.read_exact_at(&mut whole, 0).unwrap();
        // The symbol and debug tables are at the end of the file.
        let damage = prop::collection::vec((whole.len() * 3 / 4..whole.len(), any::<u8>()), 1..80);
        let config = Config { cases: 500, rng_seed: RngSeed::Fixed(1), ..Config::default() };
        proptest!(config, |(damage in damage)| {
            let mut bytes = whole.clone();
            for (at, byte) in damage {
                bytes[at] = byte;
            }
            binary.file.write_all_at(&bytes, 0).unwrap();
            prop_assert_eq!(binary.locate(&[address])[0].offset, address - 0x7000);
        });
    }
}
