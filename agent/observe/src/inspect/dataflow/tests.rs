//! Each test assembles a function, and gives it a frame that is at the call marked `stop:`.

use std::fs;
use std::process::Command;

use super::*;
use crate::inspect::unwind_rules::{Registers, STACK_POINTER};

const CODE: u64 = 0x1000;
const STACK: u64 = 0x8000;
const RBX: usize = 3;

struct Fake {
    code: Vec<u8>,
    words: Vec<(u64, u64)>,
}

impl ProcessMemory for Fake {
    fn instruction_bytes(&self, address: u64, _: u64) -> Option<Vec<u8>> {
        Some(self.code.get(address.checked_sub(CODE)? as usize..)?.to_vec())
    }

    fn word(&self, address: u64) -> Option<u64> {
        let in_code = || self.instruction_bytes(address, 8)?.first_chunk().copied();
        let set = self.words.iter().find(|(at, _)| *at == address).map(|&(_, word)| word);
        set.or_else(|| in_code().map(u64::from_le_bytes))
    }

    fn is_one_piece(&self, _: u64, _: u64) -> bool {
        true
    }
}

/// Assembles a function. Returns it as memory, with the return address of its marked call.
fn assemble(text: &str, words: &[(u64, u64)]) -> (Fake, u64) {
    let dir = tempfile::tempdir().unwrap();
    let text = text.replace("stop:", "call *%r11; int3; int3; int3; int3; int3; ret;");
    fs::write(dir.path().join("f.s"), text + "\n.quad 0\n").unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", "as f.s -o f.o && objcopy -O binary -j .text f.o f"]);
    assert!(shell.current_dir(&dir).status().unwrap().success());
    let code = fs::read(dir.path().join("f")).unwrap();
    let resume = CODE + memchr::memmem::find(&code, &[0xcc; 5]).unwrap() as u64;
    (Fake { code, words: words.into() }, resume)
}

/// Recovers the function's fourth argument, an `int`.
fn fourth(text: &str, rbx: u64, words: &[(u64, u64)]) -> Option<u64> {
    let (memory, resume) = assemble(text, words);
    let mut registers = Registers::default();
    (registers[RBX], registers[STACK_POINTER]) = (Some(rbx), Some(STACK));
    let frames = [StackFrame { resume, inside: resume - 1, registers }];
    arguments(&memory, CODE, &frames, 0, 1 << 3)[3]
}

#[test]
fn an_argument_is_found_in_a_register_on_the_stack_or_in_a_request() {
    assert_eq!(fourth("push %rbx; movslq %ecx,%rbx; stop:", 5, &[]), Some(5));
    assert_eq!(fourth("sub $24,%rsp; mov %ecx,12(%rsp); stop:", 5, &[(STACK + 12, 6)]), Some(6));
    let request = "mov (%rdi),%rax; mov %ecx,80(%rax); lea 16(%rax),%rbx; stop:";
    assert_eq!(fourth(request, 0x500, &[(0x540, 7)]), Some(7));
}

#[test]
fn what_may_have_been_overwritten_is_not_believed() {
    let words = [(STACK + 8, 5), (STACK, 5), (5, 5)];
    for text in [
        "stop:",
        "call *%rax; mov %ecx,%ebx; stop:",
        "mov %ecx,%ebx; test %esi,%esi; je 1f; inc %ebx; 1: stop:",
        "mov %ecx,%ebx; cmovne %esi,%ebx; stop:",
        "mov %cx,%bx; stop:",
        "mov %ecx,%ebx; 1: dec %esi; jz 2f; mov %edi,%ebx; jmp 1b; 2: stop:",
        "sub $24,%rsp; mov %ecx,8(%rsp); movups %xmm0,(%rsp); stop:",
        "push %rcx; stop:",
        "mov %ecx,(%rbx); mov 8(%rbx),%rbx; stop:",
        "push %rbx; mov %ecx,%ebx; test %esi,%esi; je 1f; jmp *%rdx; 1: stop:",
    ] {
        assert_eq!(fourth(text, 5, &words), None, "{text}");
    }
}

#[test]
fn a_constant_counts_only_if_every_path_gives_it() {
    let fourth = |text| {
        let (memory, resume) = assemble(text, &[]);
        constants(&memory, CODE, resume, 0)[3]
    };
    assert_eq!(fourth("mov $-2,%ebx; call *%rax; mov %ebx,%ecx; stop:"), Some(0xffff_fffe));
    assert_eq!(fourth("xor %ecx,%ecx; test %edi,%edi; je 1f; mov $0,%ecx; 1: stop:"), Some(0));
    assert_eq!(fourth("xor %ecx,%ecx; test %edi,%edi; sete %cl; stop:"), None);
    assert_eq!(fourth("xor %ecx,%ecx; test %edi,%edi; je 1f; mov $1,%ecx; 1: stop:"), None);
}

#[test]
fn copies_must_agree() {
    let text = "sub $8,%rsp; mov %ecx,%ebx; mov %ecx,(%rsp); stop:";
    assert_eq!(fourth(text, 5, &[(STACK, 5)]), Some(5));
    assert_eq!(fourth(text, 5, &[(STACK, 6)]), None);
}

#[test]
fn every_case_of_a_switch_counts() {
    let switch = |second_case: &str| {
        format!(
            "push %rbx; mov %ecx,%ebx; cmp $1,%esi; ja 1f; lea 3f(%rip),%rdx;
             movslq (%rdx,%rsi,4),%rax; add %rdx,%rax; jmp *%rax;
             2: {second_case}; 1: stop: 3: .long 1b-3b, 2b-3b"
        )
    };
    assert_eq!(fourth(&switch("nop"), 5, &[]), Some(5));
    assert_eq!(fourth(&switch("xor %ebx,%ebx"), 5, &[]), None);
}
