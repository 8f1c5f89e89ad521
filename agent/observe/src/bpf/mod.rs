//! The `bpf` commands that aya 0.14 has no call for. A newer aya can replace this module.
//!
//! Programs are loaded here too: a multi-uprobe program needs its attach type at load, and aya's
//! loader parses the kernel's BTF, which we do not use and which would delay every job's start.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_prog_type};

/// Runs a command. Addresses in `attributes` must be valid for what the command does with them.
unsafe fn bpf<T>(command: bpf_cmd, attributes: &T) -> io::Result<i32> {
    // SAFETY: the kernel reads `size_of::<T>()` bytes; the caller vouches for the rest.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, attributes, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// Like [`bpf`], for a command that returns a descriptor.
unsafe fn open<T>(command: bpf_cmd, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and the new descriptor has no other owner.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn fd_word(fd: BorrowedFd) -> u64 {
    fd.as_raw_fd() as u64
}

/// Packs two 32-bit fields into one word. Attributes are built as arrays of words, so that they
/// have no uninitialised padding.
fn pair(first: u64, second: u64) -> u64 {
    first | second << 32
}

pub(crate) fn load_program(
    name: &str,
    program_type: bpf_prog_type,
    attach_type: Option<bpf_attach_type>,
    instructions: &[bpf_insn],
    license: &CStr,
) -> io::Result<OwnedFd> {
    let mut padded = [0; 16];
    for (to, from) in padded.iter_mut().take(15).zip(name.bytes()) {
        *to = from;
    }
    let name = u128::from_le_bytes(padded);
    let load = |log: &mut [u8]| {
        let attributes = [
            pair(program_type as u64, instructions.len() as u64),
            instructions.as_ptr() as u64,
            license.as_ptr() as u64,
            pair(u64::from(!log.is_empty()), log.len() as u64),
            if log.is_empty() { 0 } else { log.as_mut_ptr() as u64 },
            0,
            name as u64,
            (name >> 64) as u64,
            pair(0, attach_type.map_or(0, |attach_type| attach_type as u64)),
        ];
        // SAFETY: the instructions, the licence and the log outlive the call, at the given lengths.
        unsafe { open(bpf_cmd::BPF_PROG_LOAD, &attributes) }
    };
    load(&mut []).map_err(|error| {
        let mut log = vec![0; 16 << 20];
        drop(load(&mut log));
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        tracing::debug!("the verifier said: {log}");
        match log.lines().rev().find(|line| !line.starts_with("processed")) {
            Some(verdict) => io::Error::new(error.kind(), format!("{error}: {verdict}")),
            None => error,
        }
    })
}

/// Sets a map's element 0. `value` must have the size of the map's values.
unsafe fn set_first(map: BorrowedFd, value: &[u8]) -> io::Result<()> {
    let key = 0_u32;
    let update = [fd_word(map), &raw const key as u64, value.as_ptr() as u64, 0];
    // SAFETY: the key and the value outlive the call, and the caller vouches for the size.
    unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &update) }.map(drop)
}

/// Fills a one-element array of programs.
pub(crate) fn set_program(map: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the values of a program array are descriptors, which is what is passed.
    unsafe { set_first(map, &program.as_raw_fd().to_ne_bytes()) }
}

/// Fills a one-element map of constants and makes it read-only.
pub(crate) fn fill_constants(map: BorrowedFd, value: &[u8]) -> io::Result<()> {
    // SAFETY: the map was created from the section that `value` holds, so the sizes agree.
    unsafe { set_first(map, value) }?;
    // SAFETY: the attributes hold no address.
    unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, &[fd_word(map)]) }.map(drop)
}

pub(crate) fn attach_tracepoint(program: BorrowedFd, name: &CStr) -> io::Result<OwnedFd> {
    // SAFETY: the name outlives the call.
    unsafe { open(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &[name.as_ptr() as u64, fd_word(program)]) }
}

/// Probes each offset of a file, with its cookie, in one process, or in all if `pid` is 0. Linux 6.6.
pub(crate) fn attach_many(
    program: BorrowedFd,
    path: &CStr,
    pid: u32,
    probes: &[(u64, u64)],
) -> io::Result<OwnedFd> {
    let (offsets, cookies): (Vec<u64>, Vec<u64>) = probes.iter().copied().unzip();
    let attributes = [
        fd_word(program),
        bpf_attach_type::BPF_TRACE_UPROBE_MULTI as u64,
        path.as_ptr() as u64,
        offsets.as_ptr() as u64,
        0,
        cookies.as_ptr() as u64,
        probes.len() as u64,
        pid.into(),
    ];
    // SAFETY: the path and both arrays outlive the call, and the arrays have the given length.
    unsafe { open(bpf_cmd::BPF_LINK_CREATE, &attributes) }
}

/// Runs a program, with a cookie, on a perf event. The link keeps the event open. Linux 5.15.
pub(crate) fn attach_to_event(
    program: BorrowedFd,
    event: BorrowedFd,
    cookie: u64,
) -> io::Result<OwnedFd> {
    let attributes =
        [pair(fd_word(program), fd_word(event)), bpf_attach_type::BPF_PERF_EVENT as u64, cookie];
    // SAFETY: the attributes hold no address.
    unsafe { open(bpf_cmd::BPF_LINK_CREATE, &attributes) }
}

/// The number by which any process can open this link, for as long as it exists.
pub(crate) fn link_id(link: BorrowedFd) -> io::Result<u32> {
    let mut type_and_id = [0_u32; 2];
    let attributes = [pair(fd_word(link), 8), type_and_id.as_mut_ptr() as u64];
    // SAFETY: the kernel writes at most the eight bytes that it is told of.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &attributes) }?;
    Ok(type_and_id[1])
}

/// Fails once the link's last descriptor has been closed.
pub(crate) fn open_link(id: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attributes hold no address.
    unsafe { open(bpf_cmd::BPF_LINK_GET_FD_BY_ID, &[u64::from(id)]) }
}
