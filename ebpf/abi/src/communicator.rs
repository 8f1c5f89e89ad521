//! Turns a rank of any communicator into a world rank, by reading the library's own structures.
//!
//! Those structures are private to the library and change between builds. The agent finds their
//! offsets in each process from `MPI_COMM_WORLD` and `MPI_COMM_SELF`, whose contents are known. The
//! same code then runs in a probe at each send, and in the agent on a copy of the process's memory.

use crate::mpi::MpiAbi;
use crate::mpich::{COMMUNICATOR, ObjectPool};
use crate::word::{Word, halves};

/// How a library keeps a communicator's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum CommShape {
    /// The agent has not examined the process yet.
    Pending,
    /// The agent examined the process and recognised no layout.
    Unknown,
    /// Open MPI: a group with an array of processes, each of which has its name.
    Processes,
    /// MPICH's ch4 device up to version 4, and Intel MPI: a formula or a table in the communicator.
    RankMap,
    /// MPICH 5: a formula or a table in its group.
    Group,
}

/// Where to find a communicator's members in one process.
#[derive(Debug, Default)]
#[repr(C)]
pub struct CommLayout {
    /// A [`CommShape`]. The agent writes it last, so that a probe never uses a partial layout.
    pub shape: Word,
    /// The handle of `MPI_COMM_WORLD`.
    pub world: Word,
    /// The handle of `MPI_COMM_SELF`.
    pub own: Word,
    /// The offset in a communicator of its remote group (Open MPI), its rank map (MPICH 4) or its
    /// local group (MPICH 5).
    pub members: Word,
    /// MPICH 5: the offset in a communicator of the remote group, which is null except in an
    /// intercommunicator.
    pub remote: Word,
    /// MPICH: the size of a communicator object in bytes.
    pub stride: Word,
    /// MPICH: the address of the pool's direct array, which holds the first few communicators.
    pub direct: Word,
    /// MPICH: the address of the pointer to the pool's indirect blocks, which hold the rest.
    pub indirect: Word,
    /// Open MPI: the offset of the size in a group.
    pub group_size: Word,
    /// Open MPI: the offset of the process name (job id and rank) in a process object.
    pub name: Word,
    /// Open MPI: the job id in the name of every process of this world.
    pub job: Word,
}

/// One rank of a communicator, or of an intercommunicator's remote group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CommMember {
    /// The member's rank in `MPI_COMM_WORLD`.
    World(u32),
    /// The rank asked for is past the end of the group.
    Beyond,
}

impl CommLayout {
    /// Whether the layout has this shape.
    #[inline(always)]
    pub fn is(&self, shape: CommShape) -> bool {
        self.shape.get() == shape as u64
    }

    /// Looks up one rank of a communicator. `None` for a process of another world, and if the
    /// structures are not as expected.
    ///
    /// `read` returns the word at an address in the process. The caller must handle
    /// `MPI_COMM_WORLD` and `MPI_COMM_SELF` itself.
    #[inline(always)]
    pub fn member(
        &self,
        abi: MpiAbi,
        handle: u64,
        rank: u32,
        read: impl Fn(u64) -> Option<u64>,
    ) -> Option<CommMember> {
        let members = self.members.get();
        if self.is(CommShape::Processes) {
            return self.in_processes(read(handle.wrapping_add(members))?, rank, read);
        }
        let is_rank_map = self.is(CommShape::RankMap);
        if !is_rank_map && !self.is(CommShape::Group) {
            return None;
        }
        let (stride, direct, indirect) =
            (self.stride.get(), self.direct.get(), self.indirect.get());
        let object = ObjectPool { kind: COMMUNICATOR, stride, direct, indirect }
            .object(abi, handle, &read)?;
        if is_rank_map {
            return in_rank_map(object.wrapping_add(members), rank, read);
        }
        let group = match read(object.wrapping_add(self.remote.get()))? {
            0 => read(object.wrapping_add(members))?,
            remote => remote,
        };
        in_group(group, rank, read)
    }

    #[inline(always)]
    fn in_processes(
        &self,
        group: u64,
        rank: u32,
        read: impl Fn(u64) -> Option<u64>,
    ) -> Option<CommMember> {
        let size = group.wrapping_add(self.group_size.get());
        if rank >= halves(read(size)?).0 {
            return Some(CommMember::Beyond);
        }
        let process = read(read(size.wrapping_add(16))?.wrapping_add(u64::from(rank) * 8))?;
        // Until a peer is first used, Open MPI stores its name in place of the pointer, with the
        // lowest bit set.
        let (job, world) = if process & 1 == 1 {
            let (job, world) = halves(process);
            (job & 0xffff_0000 | (job & 0xffff) >> 1, world)
        } else {
            halves(read(process.wrapping_add(self.name.get()))?)
        };
        (u64::from(job) == self.job.get()).then_some(CommMember::World(world))
    }
}

/// Looks a rank up in MPICH's `MPIDI_rank_map_t`: a mode, a world, a size, a formula, and a table.
#[inline(always)]
fn in_rank_map(map: u64, rank: u32, read: impl Fn(u64) -> Option<u64>) -> Option<CommMember> {
    let (mode, world) = halves(read(map)?);
    let (size, offset) = halves(read(map.wrapping_add(8))?);
    if rank >= size {
        return Some(CommMember::Beyond);
    }
    // Modes come in pairs: the second of each is a faster form of the first.
    let member = match mode / 2 {
        _ if world != 0 => return None,
        0 => rank,
        1 => rank.wrapping_add(offset),
        form @ (2 | 3) => {
            let (stride, block) = halves(read(map.wrapping_add(16))?);
            let block = if form == 2 { 1 } else { block };
            let whole_blocks = rank.checked_div(block)?.wrapping_mul(stride.wrapping_sub(block));
            whole_blocks.wrapping_add(rank).wrapping_add(offset)
        }
        4 => {
            let entry = read(map.wrapping_add(32))?.wrapping_add(u64::from(rank) * 4);
            (read(entry & !7)? >> ((entry & 4) * 8)) as u32
        }
        _ => return None,
    };
    Some(CommMember::World(member))
}

/// Looks a rank up in MPICH's `MPIR_Group`: a size, then a table or a formula.
#[inline(always)]
fn in_group(group: u64, rank: u32, read: impl Fn(u64) -> Option<u64>) -> Option<CommMember> {
    if rank >= halves(read(group.wrapping_add(8))?).0 {
        return Some(CommMember::Beyond);
    }
    let (has_table, first) = (read(group.wrapping_add(16))? & 0xff, read(group.wrapping_add(24))?);
    let (member, world) = halves(if has_table == 0 {
        first.wrapping_add(u64::from(rank).wrapping_mul(read(group.wrapping_add(32))?))
    } else {
        read(first.wrapping_add(u64::from(rank) * 8))?
    });
    (world == 0).then_some(CommMember::World(member))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(words: &[u64]) -> impl Fn(u64) -> Option<u64> {
        |address| words.get(address as usize / 8).copied()
    }

    /// The end-to-end jobs have too few ranks to produce such a map.
    #[test]
    fn a_rank_map_can_be_strided_in_blocks() {
        let map = [7, 5 | 10 << 32, 8 | 2 << 32];
        let members = [0, 1, 2, 3, 4].map(|rank| in_rank_map(0, rank, memory(&map)));
        assert_eq!(members, [10, 11, 18, 19, 26].map(|rank| Some(CommMember::World(rank))));
        assert_eq!(in_rank_map(0, 5, memory(&map)), Some(CommMember::Beyond));
    }

    #[test]
    fn a_process_of_another_world_has_no_world_rank() {
        assert_eq!(in_rank_map(0, 0, memory(&[1 << 32, 4])), None);
        assert_eq!(in_group(0, 0, memory(&[0, 4, 0, 1 << 32, 1])), None);

        let layout = CommLayout::default();
        layout.job.set(0xabcd_0001);
        let group = [2, 0, 24, 9 << 32 | 0xabcd_0003, 9 << 32 | 0xabcd_0005];
        assert_eq!(layout.in_processes(0, 0, memory(&group)), Some(CommMember::World(9)));
        assert_eq!(layout.in_processes(0, 1, memory(&group)), None);
    }
}
