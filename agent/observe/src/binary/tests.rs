//! Each test assembles a file that no compiler would write, or that is easy to misread.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::Arc;

use lockstep_abi::Function;

use super::*;

/// The assembly source of a function that has an entry in the unwind table.
pub(crate) fn function(name: &str, body: &str) -> String {
    format!(".globl {name}\n{name}: .cfi_startproc\n{body}\n.cfi_endproc\n")
}

pub(crate) fn assemble(text: &str, kind: &str) -> File {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("f.s"), text).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(&dir).args(["f.s", "-nostdlib", "-Wl,-e,0,-z,noexecstack", kind]);
    assert!(cc.status().unwrap().success());
    File::open(dir.path().join("a.out")).unwrap()
}

fn library(file: &File) -> Arc<MpiLibrary> {
    MpiSymbols::read(&Image::parse(file).unwrap()).unwrap().library.unwrap()
}

fn plans(file: &File) -> Vec<Arc<ProbePlan>> {
    library(file).plan(file, Function::all().collect()).unwrap()
}

/// The functions that can be probed, in a library whose `MPI_Send` has this body.
fn probed_beside(send: &str) -> Vec<&'static str> {
    let file = assemble(&(function("PMPI_Init", "ret") + &function("PMPI_Send", send)), "-shared");
    plans(&file).iter().map(|plan| plan.function.stem()).collect()
}

#[test]
fn an_alias_gets_one_set_of_probes_at_its_offsets_in_the_file() {
    let init = function("PMPI_Init", "push %rbx; .cfi_def_cfa_offset 16; pop %rbx; ret");
    // In a static program, addresses differ greatly from file offsets.
    let file = assemble(&format!("{init}.weak MPI_Init; MPI_Init = PMPI_Init\n"), "-static");
    let [plan] = &plans(&file)[..] else { panic!("not one plan") };
    let opcode = |&(offset, _): &(u64, _)| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, offset).map(|()| byte[0]).unwrap()
    };
    assert_eq!(plan.sites.iter().map(opcode).collect::<Vec<_>>(), [0x53, 0xc3]);
}

#[test]
fn a_file_that_is_not_the_library_cannot_give_its_plans() {
    let [real, swapped] =
        ["ret", "nop; ret"].map(|body| assemble(&function("PMPI_Init", body), "-shared"));
    let (library, all) = (library(&real), Function::all().collect());
    assert!(library.plan(&swapped, all).is_err());
    assert_eq!(library.plan(&real, all).unwrap()[0].sites, plans(&real)[0].sites);
}

#[test]
fn a_function_of_a_million_returns_gets_no_probes() {
    assert_eq!(probed_beside("nop; ret"), ["Init", "Send"]);
    assert_eq!(probed_beside(".fill 1000000, 1, 0xc3"), ["Init"]);
}

#[test]
fn a_long_unwind_entry_is_not_run_for_every_jump() {
    let rules = ".rept 200000\n.cfi_def_cfa_offset 16\n.endr\n";
    let jumps = ".fill 400000, 2, 0xe0ff";
    assert_eq!(probed_beside(&format!("nop\n{rules}{jumps}\nret")), ["Init", "Send"]);
}

#[test]
fn nothing_is_allocated_for_a_section_that_the_file_lacks() {
    let file = assemble(&function("f", "ret"), "-shared");
    let claimed = Section { address: 0, offset: 0, size: 200 << 20 };
    let error = Image::parse(&file).unwrap().read(&claimed).unwrap_err();
    assert_eq!(error.to_string(), "a section reaches past the end of the file");
}

#[test]
fn a_device_is_not_opened() {
    let error = open_regular("/dev/null".as_ref()).unwrap_err();
    assert_eq!(error.to_string(), "it is not a regular file");
}
