//! The only table of MPI functions. Probes, wrappers, reports and metrics are all derived from it.
//!
//! Local queries such as `MPI_Comm_rank` and `MPI_Wtime` are left out: they never wait, and a probe
//! would cost a hundred times the call. A row's position is its index in shared memory, so changing
//! the rows needs a new [`VERSION`](crate::shim::VERSION).

use crate::CallKind::{
    self, Collective, Finalize, Init, Io, OneSided, Poll, Post, PostCollective, Receive, Send,
    Setup, Wait,
};
use crate::Persistence::{self, Frees, PreparesBuffered, PreparesIdle, Starts, StartsAll};
use crate::signature::Signature;

pub(crate) struct FunctionRow {
    pub(crate) stem: &'static str,
    pub(crate) kind: CallKind,
    pub(crate) signature: Signature,
    pub(crate) has_large_form: bool,
    pub(crate) common: bool,
    pub(crate) synchronises: bool,
}

const fn row(stem: &'static str, kind: CallKind) -> FunctionRow {
    FunctionRow {
        stem,
        kind,
        signature: Signature::PLAIN,
        has_large_form: false,
        common: false,
        synchronises: false,
    }
}

impl FunctionRow {
    const fn large(self) -> Self {
        Self { has_large_form: true, ..self }
    }

    const fn sends(mut self, count: u8) -> Self {
        self.signature.count = count;
        self
    }

    /// Marks a point-to-point send, given the communicator's position. The receiver's rank follows
    /// the datatype.
    const fn to(mut self, communicator: u8) -> Self {
        self.signature.communicator = communicator;
        let receiver = self.signature.count + 2;
        self.rank(receiver)
    }

    /// Gives the position of a one-sided call's target, or of a broadcast's root.
    const fn rank(mut self, rank: u8) -> Self {
        self.signature.rank = rank;
        self
    }

    /// Gives the position of the root, for a collective whose data goes to the root.
    const fn towards(mut self, root: u8) -> Self {
        self.signature.root_receives = true;
        self.rank(root)
    }

    const fn unless_in_place(mut self) -> Self {
        self.signature.void_in_place = true;
        self
    }

    const fn partitioned(mut self) -> Self {
        self.signature.is_partitioned = true;
        self
    }

    /// Marks a function that returns a persistent request through the argument at this position.
    const fn prepares(mut self, request: u8) -> Self {
        self.signature.request = request;
        self.persistence(Persistence::Prepares)
    }

    const fn persistence(mut self, persistence: Persistence) -> Self {
        self.signature.persistence = persistence;
        self
    }

    const fn synchronises(self) -> Self {
        Self { synchronises: true, ..self }
    }

    const fn common(self) -> Self {
        Self { common: true, ..self }
    }
}

#[rustfmt::skip]
pub(crate) const ROWS: &[FunctionRow] = &[
    row("Init", Init).common(),
    row("Init_thread", Init).common(),
    row("Session_init", Init).common(),
    row("Finalize", Finalize).common(),
    row("Abort", Finalize).common(),
    // Point to point. The bytes of a persistent or partitioned request are counted at each start.
    row("Send", Send).large().sends(1).to(5).common(),
    row("Ssend", Send).large().sends(1).to(5),
    row("Bsend", Send).large().sends(1).to(5),
    row("Rsend", Send).large().sends(1).to(5),
    row("Sendrecv", Send).large().sends(1).to(10).common(),
    row("Sendrecv_replace", Send).large().sends(1).to(7),
    row("Recv", Receive).large().common(),
    row("Mrecv", Receive).large(),
    row("Probe", Receive),
    row("Mprobe", Receive),
    row("Isend", Post).large().sends(1).to(5).common(),
    row("Issend", Post).large().sends(1).to(5),
    row("Ibsend", Post).large().sends(1).to(5),
    row("Irsend", Post).large().sends(1).to(5),
    row("Isendrecv", Post).large().sends(1).to(10),
    row("Isendrecv_replace", Post).large().sends(1).to(7),
    row("Irecv", Post).large().common(),
    row("Imrecv", Post).large(),
    row("Send_init", Post).large().sends(1).to(5).prepares(6),
    row("Ssend_init", Post).large().sends(1).to(5).prepares(6),
    row("Bsend_init", Post).large().sends(1).to(5).prepares(6).persistence(PreparesBuffered),
    row("Rsend_init", Post).large().sends(1).to(5).prepares(6),
    row("Recv_init", Post).large().prepares(6).persistence(PreparesIdle),
    row("Psend_init", Post).sends(2).partitioned().to(6).prepares(8),
    row("Precv_init", Post).prepares(8).persistence(PreparesIdle),
    row("Pready", Post),
    row("Pready_range", Post),
    row("Pready_list", Post),
    row("Start", Post).persistence(Starts),
    row("Startall", Post).persistence(StartsAll),
    row("Cancel", Post),
    row("Request_free", Post).persistence(Frees),
    row("Wait", Wait).common(),
    row("Waitall", Wait).common(),
    row("Waitany", Wait).common(),
    row("Waitsome", Wait),
    row("Buffer_detach", Wait).large(),
    row("Test", Poll).common(),
    row("Testall", Poll),
    row("Testany", Poll),
    row("Testsome", Poll),
    row("Iprobe", Poll),
    row("Improbe", Poll),
    row("Parrived", Poll),
    row("Request_get_status", Poll),
    // Collectives. A scatter's send count is defined only at the root, so scatters have no size.
    row("Barrier", Collective).synchronises().common(),
    row("Bcast", Collective).large().sends(1).rank(3).common(),
    row("Reduce", Collective).large().sends(2).towards(5).common(),
    row("Allreduce", Collective).synchronises().large().sends(2).common(),
    row("Scan", Collective).large().sends(2),
    row("Exscan", Collective).large().sends(2),
    row("Gather", Collective).large().sends(1).unless_in_place().towards(6).common(),
    row("Gatherv", Collective).large().sends(1).unless_in_place().towards(7),
    row("Allgather", Collective).synchronises().large().sends(1).unless_in_place().common(),
    row("Allgatherv", Collective).large().sends(1).unless_in_place(),
    row("Alltoall", Collective).synchronises().large().sends(1).unless_in_place().common(),
    row("Alltoallv", Collective).large().common(),
    row("Alltoallw", Collective).large(),
    row("Scatter", Collective).large(),
    row("Scatterv", Collective).large(),
    row("Reduce_scatter", Collective).large(),
    row("Reduce_scatter_block", Collective).synchronises().large(),
    row("Neighbor_allgather", Collective).large().sends(1),
    row("Neighbor_allgatherv", Collective).large().sends(1),
    row("Neighbor_alltoall", Collective).large().sends(1),
    row("Neighbor_alltoallv", Collective).large(),
    row("Neighbor_alltoallw", Collective).large(),
    row("Ibarrier", PostCollective),
    row("Ibcast", PostCollective).large().sends(1).rank(3),
    row("Ireduce", PostCollective).large().sends(2).towards(5),
    row("Iallreduce", PostCollective).large().sends(2),
    row("Iscan", PostCollective).large().sends(2),
    row("Iexscan", PostCollective).large().sends(2),
    row("Igather", PostCollective).large().sends(1).unless_in_place().towards(6),
    row("Igatherv", PostCollective).large().sends(1).unless_in_place().towards(7),
    row("Iallgather", PostCollective).large().sends(1).unless_in_place(),
    row("Iallgatherv", PostCollective).large().sends(1).unless_in_place(),
    row("Ialltoall", PostCollective).large().sends(1).unless_in_place(),
    row("Ialltoallv", PostCollective).large(),
    row("Ialltoallw", PostCollective).large(),
    row("Iscatter", PostCollective).large(),
    row("Iscatterv", PostCollective).large(),
    row("Ireduce_scatter", PostCollective).large(),
    row("Ireduce_scatter_block", PostCollective).large(),
    row("Ineighbor_allgather", PostCollective).large().sends(1),
    row("Ineighbor_allgatherv", PostCollective).large().sends(1),
    row("Ineighbor_alltoall", PostCollective).large().sends(1),
    row("Ineighbor_alltoallv", PostCollective).large(),
    row("Ineighbor_alltoallw", PostCollective).large(),
    row("Barrier_init", PostCollective).prepares(2).persistence(PreparesIdle),
    row("Bcast_init", PostCollective).large().sends(1).rank(3).prepares(6),
    row("Reduce_init", PostCollective).large().sends(2).towards(5).prepares(8),
    row("Allreduce_init", PostCollective).large().sends(2).prepares(7),
    row("Scan_init", PostCollective).large().sends(2).prepares(7),
    row("Exscan_init", PostCollective).large().sends(2).prepares(7),
    row("Gather_init", PostCollective).large().sends(1).unless_in_place().towards(6).prepares(9),
    row("Gatherv_init", PostCollective).large().sends(1).unless_in_place().towards(7).prepares(10),
    row("Allgather_init", PostCollective).large().sends(1).unless_in_place().prepares(8),
    row("Allgatherv_init", PostCollective).large().sends(1).unless_in_place().prepares(9),
    row("Alltoall_init", PostCollective).large().sends(1).unless_in_place().prepares(8),
    row("Alltoallv_init", PostCollective).large().prepares(10),
    row("Alltoallw_init", PostCollective).large().prepares(10),
    row("Scatter_init", PostCollective).large().prepares(9),
    row("Scatterv_init", PostCollective).large().prepares(10),
    row("Reduce_scatter_init", PostCollective).large().prepares(7),
    row("Reduce_scatter_block_init", PostCollective).large().prepares(7),
    row("Neighbor_allgather_init", PostCollective).large().sends(1).prepares(8),
    row("Neighbor_allgatherv_init", PostCollective).large().sends(1).prepares(9),
    row("Neighbor_alltoall_init", PostCollective).large().sends(1).prepares(8),
    row("Neighbor_alltoallv_init", PostCollective).large().prepares(10),
    row("Neighbor_alltoallw_init", PostCollective).large().prepares(10),
    // One-sided. Fetching accumulates have no size, since `MPI_NO_OP` leaves their origin
    // undefined.
    row("Put", OneSided).large().sends(1).rank(3),
    row("Rput", OneSided).large().sends(1).rank(3),
    row("Accumulate", OneSided).large().sends(1).rank(3),
    row("Raccumulate", OneSided).large().sends(1).rank(3),
    row("Get", OneSided).large(),
    row("Rget", OneSided).large(),
    row("Get_accumulate", OneSided).large(),
    row("Rget_accumulate", OneSided).large(),
    row("Fetch_and_op", OneSided),
    row("Compare_and_swap", OneSided),
    row("Win_fence", OneSided),
    row("Win_post", OneSided),
    row("Win_start", OneSided),
    row("Win_complete", OneSided),
    row("Win_wait", OneSided),
    row("Win_test", OneSided),
    row("Win_lock", OneSided),
    row("Win_lock_all", OneSided),
    row("Win_unlock", OneSided),
    row("Win_unlock_all", OneSided),
    row("Win_flush", OneSided),
    row("Win_flush_all", OneSided),
    row("Win_flush_local", OneSided),
    row("Win_flush_local_all", OneSided),
    row("Win_sync", OneSided),
    // MPI-IO.
    row("File_open", Io),
    row("File_close", Io),
    row("File_delete", Io),
    row("File_sync", Io),
    row("File_set_size", Io),
    row("File_preallocate", Io),
    row("File_set_view", Io),
    row("File_set_info", Io),
    row("File_set_atomicity", Io),
    row("File_seek", Io),
    row("File_seek_shared", Io),
    row("File_write", Io).large().sends(2),
    row("File_write_all", Io).large().sends(2),
    row("File_write_shared", Io).large().sends(2),
    row("File_write_ordered", Io).large().sends(2),
    row("File_iwrite", Io).large().sends(2),
    row("File_iwrite_all", Io).large().sends(2),
    row("File_iwrite_shared", Io).large().sends(2),
    row("File_write_all_begin", Io).large().sends(2),
    row("File_write_ordered_begin", Io).large().sends(2),
    row("File_write_at", Io).large().sends(3),
    row("File_write_at_all", Io).large().sends(3),
    row("File_iwrite_at", Io).large().sends(3),
    row("File_iwrite_at_all", Io).large().sends(3),
    row("File_write_at_all_begin", Io).large().sends(3),
    row("File_read", Io).large(),
    row("File_read_all", Io).large(),
    row("File_read_shared", Io).large(),
    row("File_read_ordered", Io).large(),
    row("File_iread", Io).large(),
    row("File_iread_all", Io).large(),
    row("File_iread_shared", Io).large(),
    row("File_read_all_begin", Io).large(),
    row("File_read_ordered_begin", Io).large(),
    row("File_read_at", Io).large(),
    row("File_read_at_all", Io).large(),
    row("File_iread_at", Io).large(),
    row("File_iread_at_all", Io).large(),
    row("File_read_at_all_begin", Io).large(),
    row("File_write_all_end", Io),
    row("File_write_ordered_end", Io),
    row("File_write_at_all_end", Io),
    row("File_read_all_end", Io),
    row("File_read_ordered_end", Io),
    row("File_read_at_all_end", Io),
    // Communicators and windows.
    row("Comm_dup", Setup),
    row("Comm_dup_with_info", Setup),
    row("Comm_idup", Setup),
    row("Comm_idup_with_info", Setup),
    row("Comm_create", Setup),
    row("Comm_create_group", Setup),
    row("Comm_create_from_group", Setup),
    row("Comm_split", Setup),
    row("Comm_split_type", Setup),
    row("Comm_free", Setup),
    row("Comm_spawn", Setup),
    row("Comm_spawn_multiple", Setup),
    row("Comm_accept", Setup),
    row("Comm_connect", Setup),
    row("Comm_join", Setup),
    row("Comm_disconnect", Setup),
    row("Intercomm_create", Setup),
    row("Intercomm_create_from_groups", Setup),
    row("Intercomm_merge", Setup),
    row("Cart_create", Setup),
    row("Cart_sub", Setup),
    row("Graph_create", Setup),
    row("Dist_graph_create", Setup),
    row("Dist_graph_create_adjacent", Setup),
    row("Win_create", Setup).large(),
    row("Win_allocate", Setup).large(),
    row("Win_allocate_shared", Setup).large(),
    row("Win_create_dynamic", Setup),
    row("Win_free", Setup),
    row("Session_finalize", Setup),
];
