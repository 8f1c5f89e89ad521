//! The calling conventions of x86-64 and arm64.

use aya_ebpf::helpers::bpf_probe_read_user;
use aya_ebpf::programs::ProbeContext;

/// Positions in the kernel's `pt_regs`, in words.
#[cfg(bpf_target_arch = "x86_64")]
mod layout {
    pub const ARGUMENTS: [usize; 6] = [14, 13, 12, 11, 9, 8];
    pub const STACK_POINTER: usize = 19;
    pub const FRAME_POINTER: usize = 4;
    pub const FLAGS: usize = 18;
    pub const LINK: Option<usize> = None;
}

#[cfg(bpf_target_arch = "aarch64")]
mod layout {
    pub const ARGUMENTS: [usize; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
    pub const STACK_POINTER: usize = 31;
    pub const FRAME_POINTER: usize = 29;
    pub const FLAGS: usize = 33;
    pub const LINK: Option<usize> = Some(30);
}

/// Reads eight bytes of the rank's memory. `None` if the page is not present.
#[inline(always)]
pub fn read_word(address: u64) -> Option<u64> {
    // SAFETY: the helper checks the address, and any bits are a valid `u64`.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}

/// An MPI call's arguments: the first few in registers, and the rest on the stack.
pub struct CallArguments {
    in_registers: [u64; layout::ARGUMENTS.len()],
    frame: u64,
}

impl CallArguments {
    #[inline(always)]
    pub fn first(&self) -> u64 {
        self.in_registers[0]
    }

    /// The argument at a position, counted from 0.
    #[inline(always)]
    pub fn get(&self, position: u8) -> Option<u64> {
        let position = core::hint::black_box(usize::from(position));
        match self.in_registers.get(position) {
            Some(&value) => Some(value),
            None => {
                read_word(self.frame.wrapping_add((position - self.in_registers.len()) as u64 * 8))
            }
        }
    }
}

/// The rank's registers before the probed instruction.
pub struct ProbeRegisters<'a>(&'a ProbeContext);

impl<'a> ProbeRegisters<'a> {
    #[inline(always)]
    pub fn of(context: &'a ProbeContext) -> Self {
        Self(context)
    }

    #[inline(always)]
    fn get(&self, position: usize) -> u64 {
        // SAFETY: every position in `layout` is inside `pt_regs`.
        unsafe { self.0.regs.cast::<u64>().add(position).read_volatile() }
    }

    #[inline(always)]
    pub fn stack_pointer(&self) -> u64 {
        self.get(layout::STACK_POINTER)
    }

    #[inline(always)]
    pub fn frame_pointer(&self) -> u64 {
        self.get(layout::FRAME_POINTER)
    }

    #[inline(always)]
    pub fn flags(&self) -> u64 {
        self.get(layout::FLAGS)
    }

    /// The arguments of a call at its entry. `frame` is the stack pointer from before the call.
    #[inline(always)]
    pub fn arguments(&self, frame: u64) -> CallArguments {
        // Copy every argument register, since the verifier allows only constant offsets into the
        // context.
        CallArguments { in_registers: layout::ARGUMENTS.map(|position| self.get(position)), frame }
    }

    /// The return address of a call at its entry. `frame` is the stack pointer from before the
    /// call.
    #[inline(always)]
    pub fn return_address(&self, frame: u64) -> u64 {
        match layout::LINK {
            Some(link) => self.get(link),
            None => read_word(frame.wrapping_sub(8)).unwrap_or(0),
        }
    }

    /// Whether an outer call's return address is still in its place on the stack. Always true on
    /// arm64, where a return address has no fixed place.
    #[inline(always)]
    pub fn frame_is_live(frame: u64, return_address: u64) -> bool {
        layout::LINK.is_some() || read_word(frame.wrapping_sub(8)) == Some(return_address)
    }
}
