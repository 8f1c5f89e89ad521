//! How many arguments each function takes, from the prototypes in the MPI standard.
//!
//! Every argument is one word, so a wrapper needs only their number. The number must not be too
//! high: words read beyond the last argument can lie past the end of a coroutine's stack.

use lockstep_abi::Function;

#[rustfmt::skip]
const ARITIES: &[(usize, &str)] = &[
    (0, "Finalize"),
    (1, "Start Cancel Request_free Barrier Win_complete Win_wait Win_unlock_all Win_flush_all \
        Win_flush_local_all Win_sync File_close File_sync Comm_free Comm_disconnect Win_free \
        Session_finalize"),
    (2, "Init Abort Pready Startall Wait Buffer_detach Ibarrier Win_fence Win_test \
        Win_lock_all Win_unlock Win_flush Win_flush_local File_delete File_set_size \
        File_preallocate File_set_info File_set_atomicity Comm_dup Comm_join"),
    (3, "Session_init Pready_range Pready_list Waitall Test Parrived Request_get_status \
        Barrier_init Win_post Win_start File_seek File_seek_shared File_write_all_end \
        File_write_ordered_end File_write_at_all_end File_read_all_end File_read_ordered_end \
        File_read_at_all_end Comm_dup_with_info Comm_idup Comm_create Intercomm_merge \
        Cart_sub Win_create_dynamic"),
    (4, "Init_thread Probe Waitany Testall Win_lock File_write_all_begin \
        File_write_ordered_begin File_read_all_begin File_read_ordered_begin \
        Comm_idup_with_info Comm_create_group Comm_split"),
    (5, "Mrecv Mprobe Imrecv Waitsome Testany Testsome Iprobe Bcast File_open File_write \
        File_write_all File_write_shared File_write_ordered File_iwrite File_iwrite_all \
        File_iwrite_shared File_write_at_all_begin File_read File_read_all File_read_shared \
        File_read_ordered File_iread File_iread_all File_iread_shared File_read_at_all_begin \
        Comm_create_from_group Comm_split_type Comm_accept Comm_connect"),
    (6, "Send Ssend Bsend Rsend Improbe Allreduce Scan Exscan Reduce_scatter \
        Reduce_scatter_block Ibcast File_set_view File_write_at File_write_at_all \
        File_iwrite_at File_iwrite_at_all File_read_at File_read_at_all File_iread_at \
        File_iread_at_all Intercomm_create Cart_create Graph_create Win_create Win_allocate \
        Win_allocate_shared"),
    (7, "Recv Isend Issend Ibsend Irsend Irecv Send_init Ssend_init Bsend_init Rsend_init \
        Recv_init Reduce Allgather Alltoall Neighbor_allgather Neighbor_alltoall Iallreduce \
        Iscan Iexscan Ireduce_scatter Ireduce_scatter_block Bcast_init Fetch_and_op \
        Compare_and_swap"),
    (8, "Gather Allgatherv Scatter Neighbor_allgatherv Ireduce Iallgather Ialltoall \
        Ineighbor_allgather Ineighbor_alltoall Allreduce_init Scan_init Exscan_init \
        Reduce_scatter_init Reduce_scatter_block_init Put Get Comm_spawn \
        Intercomm_create_from_groups"),
    (9, "Sendrecv_replace Isendrecv_replace Psend_init Precv_init Gatherv Alltoallv Alltoallw \
        Scatterv Neighbor_alltoallv Neighbor_alltoallw Igather Iallgatherv Iscatter \
        Ineighbor_allgatherv Reduce_init Allgather_init Alltoall_init \
        Neighbor_allgather_init Neighbor_alltoall_init Rput Accumulate Rget \
        Comm_spawn_multiple Dist_graph_create"),
    (10, "Igatherv Ialltoallv Ialltoallw Iscatterv Ineighbor_alltoallv Ineighbor_alltoallw \
        Gather_init Allgatherv_init Scatter_init Neighbor_allgatherv_init Raccumulate \
        Dist_graph_create_adjacent"),
    (11, "Gatherv_init Alltoallv_init Alltoallw_init Scatterv_init Neighbor_alltoallv_init \
        Neighbor_alltoallw_init"),
    (12, "Sendrecv Isendrecv Get_accumulate"),
    (13, "Rget_accumulate"),
];

/// The number of arguments in C.
pub fn in_c(function: Function) -> usize {
    let lists = |stems: &str| stems.split(' ').any(|stem| stem == function.stem());
    match ARITIES.iter().find(|(_, stems)| lists(stems)) {
        Some(&(arity, _)) => arity,
        None => panic!("{function} is new in the table: add it to shim-fallback/build/arity.rs"),
    }
}

/// The position of `ierror`, which follows the C arguments other than `argc` and `argv`.
pub fn error_position(function: Function) -> usize {
    in_c(function) - if matches!(function.stem(), "Init" | "Init_thread") { 2 } else { 0 }
}

/// The number of arguments in Fortran, where compilers append the length of each string.
pub fn in_fortran(function: Function) -> usize {
    let strings = match function.stem() {
        "Comm_spawn" | "Comm_spawn_multiple" => 2,
        "Comm_accept" | "Comm_connect" | "File_open" | "File_delete" | "File_set_view" => 1,
        "Comm_create_from_group" | "Intercomm_create_from_groups" => 1,
        _ => 0,
    };
    error_position(function) + 1 + strings
}
