//! A BPF program that keeps a CPU's perf event from sampling any process but one.

use std::io;
use std::os::fd::OwnedFd;

use aya_obj::generated::{bpf_func_id, bpf_insn, bpf_prog_type};
use lockstep_sys::process::sees_all_pids;

use crate::bpf::load_program;

/// Opcodes, from RFC 9669. All of them act on `r0` and an immediate.
const CALL: u8 = 0x85;
const SHIFT_RIGHT: u8 = 0x77;
const JUMP_IF_EQUAL: u8 = 0x15;
const MOVE: u8 = 0xb7;
const EXIT: u8 = 0x95;

/// The kernel drops a sample, before it copies anything, if the event's program returns 0. The
/// program is written out here since it needs no maps, and must also load where the probes cannot.
pub(super) fn sample_filter(pid: u32) -> io::Result<OwnedFd> {
    if !sees_all_pids() {
        return Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "BPF knows the process by another id",
        ));
    }
    let instructions = [
        (CALL, 0, bpf_func_id::BPF_FUNC_get_current_pid_tgid as i32),
        (SHIFT_RIGHT, 0, 32),
        (JUMP_IF_EQUAL, 1, pid.cast_signed()),
        (MOVE, 0, 0),
        (EXIT, 0, 0),
    ]
    .map(|(code, off, imm)| bpf_insn {
        code,
        _bitfield_align_1: [],
        _bitfield_1: bpf_insn::new_bitfield_1(0, 0),
        off,
        imm,
    });
    let program_type = bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT;
    load_program("lockstep_filter", program_type, None, &instructions, c"")
}
