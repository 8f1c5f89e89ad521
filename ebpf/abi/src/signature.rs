//! Which of a function's arguments say what it sends, and when MPI ignores them.

use crate::mpi::MpiAbi;

/// What a function has to do with persistent requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Persistence {
    /// The function does not handle persistent requests.
    None,
    /// Prepares a request. Each start of the request sends what this call's arguments say.
    Prepares,
    /// Prepares a buffered send, whose handle Open MPI can change at any start.
    PreparesBuffered,
    /// Prepares a request that sends nothing, such as a receive.
    PreparesIdle,
    /// `MPI_Start`.
    Starts,
    /// `MPI_Startall`.
    StartsAll,
    /// `MPI_Request_free`.
    Frees,
}

/// The positions of the arguments that say what a function sends. Positions count from 0, and since
/// none of these arguments is ever the first, 0 means that the function has no such argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Signature {
    /// The send count. The datatype is the next argument.
    pub count: u8,
    /// The rank of the receiver, the target or the root. If it is `MPI_PROC_NULL`, nothing is sent.
    pub rank: u8,
    /// The communicator, if the function sends one message to `rank`.
    pub communicator: u8,
    /// The output argument that receives a persistent request.
    pub request: u8,
    /// What the function does with persistent requests.
    pub persistence: Persistence,
    /// Whether `MPI_IN_PLACE` as the first argument leaves the count and type undefined.
    pub void_in_place: bool,
    /// Whether the root of an intercommunicator collective (`MPI_ROOT`) only receives.
    pub root_receives: bool,
    /// Whether this is a partitioned send, whose count is 64 bits wide and is per partition.
    pub is_partitioned: bool,
}

/// The count and the datatype of a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Items {
    /// The number of items. If it is 0, the datatype can be garbage.
    pub count: u64,
    /// The datatype's handle, as passed in its register.
    pub datatype: u64,
}

impl Items {
    const NONE: Self = Self { count: 0, datatype: 0 };

    /// The total size in bytes. `size_of` is not called for a count of 0, whose datatype MPI
    /// ignores.
    #[inline(always)]
    pub fn bytes(self, size_of: impl FnOnce(u64) -> Option<u64>) -> Option<u64> {
        if self.count == 0 {
            Some(0)
        } else {
            Some(self.count.wrapping_mul(size_of(self.datatype)?))
        }
    }
}

/// The count in an argument register. Unless `is_wide`, it is an `int` and the upper half is
/// undefined. `None` if it is negative.
#[inline(always)]
pub fn count_in(register: u64, is_wide: bool) -> Option<u64> {
    u64::try_from(if is_wide { register.cast_signed() } else { i64::from(register as i32) }).ok()
}

impl Signature {
    /// The signature of a function whose arguments give no size.
    pub const PLAIN: Self = Self {
        count: 0,
        rank: 0,
        communicator: 0,
        request: 0,
        persistence: Persistence::None,
        void_in_place: false,
        root_receives: false,
        is_partitioned: false,
    };

    /// Whether the function starts persistent requests.
    #[inline(always)]
    pub const fn starts(&self) -> bool {
        matches!(self.persistence, Persistence::Starts | Persistence::StartsAll)
    }

    /// What a call sends, or prepares a request to send. `None` if its arguments do not say.
    ///
    /// `argument` gives the value at a position, and `is_large` says that counts have 64 bits.
    #[inline(always)]
    pub fn items(
        &self,
        abi: MpiAbi,
        is_large: bool,
        is_in_place: impl FnOnce() -> Option<bool>,
        argument: impl Fn(u8) -> Option<u64>,
    ) -> Option<Items> {
        if self.persistence == Persistence::PreparesIdle {
            return Some(Items::NONE);
        } else if self.count == 0 {
            return None;
        }
        let nobody = abi.proc_null()?;
        if self.rank != 0 {
            let rank = argument(self.rank)? as i32;
            if rank == nobody || rank < 0 && self.root_receives {
                return Some(Items::NONE);
            }
        }
        if self.void_in_place && is_in_place()? {
            return None;
        }
        let mut count = count_in(argument(self.count)?, is_large | self.is_partitioned)?;
        if self.is_partitioned {
            count = count.wrapping_mul(count_in(argument(1)?, false)?);
        }
        Some(Items { count, datatype: argument(self.count.wrapping_add(1))? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Function;

    fn count(stem: &str, abi: MpiAbi, arguments: &[i64]) -> Option<u64> {
        let function = Function::from_stem(stem).unwrap();
        let argument = |position: u8| Some(arguments[usize::from(position)].cast_unsigned());
        let is_in_place = || Some(abi.is_in_place(argument(0)?));
        Some(function.signature().items(abi, function.is_large(), is_in_place, argument)?.count)
    }

    #[test]
    fn what_mpi_ignores_counts_for_nothing() {
        let open_mpi = MpiAbi::OpenMpi { size_offset: 24 };
        for (abi, null, root) in
            [(MpiAbi::Mpich, -1, -3), (open_mpi, -2, -4), (MpiAbi::Standard, -3, -4)]
        {
            let counts = |stem, before: &[i64]| {
                [1, null, root].map(|rank| count(stem, abi, &[before, &[rank]].concat()).unwrap())
            };
            for stem in ["Send", "Isendrecv_replace", "Ssend_init", "Put", "Raccumulate"] {
                assert_eq!(counts(stem, &[8, 5, 9])[..2], [5, 0], "{stem}");
            }
            assert_eq!(counts("Bcast", &[8, 5, 9]), [5, 0, 5]);
            assert_eq!(counts("Ireduce", &[8, 8, 5, 9, 9]), [5, 0, 0]);
            assert_eq!(counts("Gather", &[8, 5, 9, 8, 7, 9]), [5, 0, 0]);
            assert_eq!(counts("Gatherv_init", &[8, 5, 9, 8, 8, 8, 9]), [5, 0, 0]);
            assert_eq!(counts("Psend_init", &[8, 4, 5, 9])[..2], [20, 0]);
        }
        assert_eq!(count("Allgather", MpiAbi::Mpich, &[-1, 5, 9]), None);
        assert_eq!(count("Send", MpiAbi::Unknown, &[8, 5, 9, 1]), None);
    }

    #[test]
    fn an_int_count_ignores_the_upper_half_and_a_large_one_does_not() {
        let arguments = [8, 1 << 32 | 5, 9, 1];
        assert_eq!(count("Send", MpiAbi::Mpich, &arguments), Some(5));
        assert_eq!(count("Send_c", MpiAbi::Mpich, &arguments), Some(1 << 32 | 5));
        assert_eq!(count("Send", MpiAbi::Mpich, &[8, u32::MAX.into(), 9, 1]), None);
    }
}
