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

/// The word at an address in the rank.
#[inline(always)]
pub fn read_word(address: u64) -> Option<u64> {
    // SAFETY: the helper checks the address, and any bits are a valid `u64`.
    unsafe { bpf_probe_read_user(address as *const u64) }.ok()
}

/// A call's arguments, as they stand in their registers or on the stack.
pub struct CallArguments {
    in_registers: [u64; layout::ARGUMENTS.len()],
    frame: u64,
}

impl CallArguments {
    #[inline(always)]
    pub fn first(&self) -> u64 {
        self.in_registers[0]
    }

    /// The one at a position from 0.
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

    /// The arguments of the call that has just begun with this frame.
    #[inline(always)]
    pub fn arguments(&self, frame: u64) -> CallArguments {
        // All are copied, since the verifier allows only constant offsets into the context.
        CallArguments { in_registers: layout::ARGUMENTS.map(|position| self.get(position)), frame }
    }

    /// Where the call that has just begun with this frame will return to.
    #[inline(always)]
    pub fn return_address(&self, frame: u64) -> u64 {
        match layout::LINK {
            Some(link) => self.get(link),
            None => read_word(frame.wrapping_sub(8)).unwrap_or(0),
        }
    }

    /// Whether an outer call may still be on the stack. arm64 has no fixed place to look.
    #[inline(always)]
    pub fn frame_is_live(frame: u64, return_address: u64) -> bool {
        layout::LINK.is_some() || read_word(frame.wrapping_sub(8)) == Some(return_address)
    }
}
