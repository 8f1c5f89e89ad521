//! How each family of MPI libraries encodes its arguments.

/// A binary interface, recognised by a library's symbols and never by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpiAbi {
    /// Calls are counted and timed, but sizes are unknown.
    Unknown,
    /// MPICH and its derivatives (Intel MPI, Cray MPICH, MVAPICH): handles are integers.
    Mpich,
    /// The standard ABI of MPI 5: predefined handles are small constants.
    Standard,
    /// Open MPI: handles point to structures.
    OpenMpi {
        /// The offset of the size in a datatype object. It differs in debug builds.
        size_offset: u8,
    },
}

impl MpiAbi {
    /// The ABI of a library, given whether it `defines` a symbol. See [`open_mpi`](Self::open_mpi)
    /// for `read`.
    pub fn recognise(
        defines: impl Fn(&core::ffi::CStr) -> bool,
        read: impl Fn(&core::ffi::CStr, u8) -> Option<u64>,
    ) -> Self {
        // Every MPI 5 library has `fromint`, but the standard ABI leaves out the `f2c` calls.
        if defines(c"PMPI_Comm_fromint") && !defines(c"PMPI_Status_f2c") {
            Self::Standard
        } else if defines(c"MPIR_Dup_fn") || defines(c"MPIR_Err_create_code") {
            Self::Mpich
        } else {
            Self::open_mpi(read)
        }
    }

    /// Open MPI's ABI, if a known layout gives `MPI_INT` and `MPI_DOUBLE` their true sizes.
    ///
    /// `read` returns the word at an offset into the object with the given symbol.
    pub fn open_mpi(read: impl Fn(&core::ffi::CStr, u8) -> Option<u64>) -> Self {
        let fits = |&offset: &u8| {
            read(c"ompi_mpi_int", offset) == Some(4) && read(c"ompi_mpi_double", offset) == Some(8)
        };
        [24, 48]
            .into_iter()
            .find(fits)
            .map_or(Self::Unknown, |size_offset| Self::OpenMpi { size_offset })
    }

    /// The ABI packed into one word, for shared memory.
    pub const fn to_word(self) -> u64 {
        match self {
            Self::Unknown => 0,
            Self::Mpich => 1,
            Self::Standard => 2,
            Self::OpenMpi { size_offset } => 3 | (size_offset as u64) << 8,
        }
    }

    /// The inverse of [`to_word`](Self::to_word).
    #[inline(always)]
    pub const fn from_word(word: u64) -> Self {
        match word & 0xff {
            1 => Self::Mpich,
            2 => Self::Standard,
            3 => Self::OpenMpi { size_offset: (word >> 8) as u8 },
            _ => Self::Unknown,
        }
    }

    /// The handles of `MPI_COMM_WORLD` and `MPI_COMM_SELF`, where they are constants.
    pub const fn predefined_communicators(self) -> Option<[u64; 2]> {
        match self {
            Self::Mpich => Some([0x4400_0000, 0x4400_0001]),
            Self::Standard => Some([0x101, 0x102]),
            Self::Unknown | Self::OpenMpi { .. } => None,
        }
    }

    /// The handle in an argument register. MPICH's is an `int`, so the upper half is masked off.
    #[inline(always)]
    pub const fn handle(self, register: u64) -> u64 {
        if matches!(self, Self::Mpich) { register & 0xffff_ffff } else { register }
    }

    /// Whether a buffer argument is `MPI_IN_PLACE`.
    #[inline(always)]
    pub const fn is_in_place(self, buffer: u64) -> bool {
        buffer == if matches!(self, Self::Mpich) { u64::MAX } else { 1 }
    }

    /// The value of `MPI_PROC_NULL`.
    #[inline(always)]
    pub const fn proc_null(self) -> Option<i32> {
        match self {
            Self::Unknown => None,
            Self::Mpich => Some(-1),
            Self::OpenMpi { .. } => Some(-2),
            Self::Standard => Some(-3),
        }
    }

    /// The size in bytes of the datatype whose handle is in an argument register. Outside Open MPI
    /// this covers predefined types only: [`Datatypes`](crate::mpich::Datatypes) has the derived.
    ///
    /// `read` returns the word at an address in the rank.
    #[inline(always)]
    pub fn size(self, datatype: u64, read: impl FnOnce(u64) -> Option<u64>) -> Option<u64> {
        match self {
            Self::Unknown => None,
            Self::Mpich => mpich_size(datatype as u32),
            Self::Standard => standard_size(datatype),
            Self::OpenMpi { size_offset } => read(datatype.wrapping_add(size_offset.into())),
        }
    }
}

/// The size of an MPICH datatype. Built-in handles carry it in bits 8 to 15; derived ones do not.
#[inline(always)]
fn mpich_size(handle: u32) -> Option<u64> {
    match handle {
        _ if handle >> 24 == 0x4c => Some(u64::from(handle >> 8 & 0xff)),
        // `MPI_FLOAT_INT`, `MPI_DOUBLE_INT`, `MPI_LONG_INT`, `MPI_SHORT_INT` and
        // `MPI_LONG_DOUBLE_INT`. The constant holds their sizes, one in each byte.
        0x8c00_0000..=0x8c00_0004 => Some(0x14_06_0c_0c_08 >> (8 * (handle & 7)) & 0xff),
        _ => None,
    }
}

/// The size of a predefined datatype of the standard ABI. A fixed-size type's handle carries the
/// logarithm of its size, and C's types are listed. Fortran's default kinds are left out, since
/// their sizes depend on the compiler.
#[inline(always)]
fn standard_size(handle: u64) -> Option<u64> {
    match handle {
        0x240..=0x27f | 0x2c0..=0x2ff => Some(1 << (handle >> 3 & 7)),
        0x207 | 0x238 | 0x239 => Some(1),
        0x208 | 0x20c => Some(2),
        0x22c => Some(6),
        0x209 | 0x20d | 0x210 | 0x23c => Some(4),
        0x201..=0x203 | 0x20a | 0x20b | 0x20e | 0x20f | 0x212..=0x214 | 0x228 | 0x22b => Some(8),
        0x229 | 0x22a => Some(12),
        0x216 | 0x217 | 0x220 => Some(16),
        0x22d => Some(20),
        0x224 | 0x225 => Some(32),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(abi: MpiAbi, count: u64, datatype: u64) -> Option<u64> {
        crate::Items { count, datatype }.bytes(|it| abi.size(it, |at| (at == 0x1018).then_some(12)))
    }

    #[test]
    fn each_abi_gives_sizes_its_own_way() {
        assert_eq!(bytes(MpiAbi::Mpich, 3, 0x4c00_080b), Some(24));
        assert_eq!(bytes(MpiAbi::Mpich, 3, 0x8c00_0001), Some(36));
        assert_eq!(bytes(MpiAbi::Mpich, 3, 0xcc00_0000), None);
        assert_eq!(bytes(MpiAbi::Standard, 3, 0x209), Some(12));
        assert_eq!(bytes(MpiAbi::Standard, 3, 0x214), Some(24));
        assert_eq!(bytes(MpiAbi::Standard, 3, 0x247), Some(3));
        assert_eq!(bytes(MpiAbi::OpenMpi { size_offset: 24 }, 3, 0x1000), Some(36));
        assert_eq!(bytes(MpiAbi::Unknown, 3, 0x4c00_080b), None);
    }
}
