/* Two ranks call every family of MPI functions, with sizes that tell the arguments apart. */
#include "ledger.h"

#define INTS(count) ((count) * (long long)sizeof(int))
#define IGNORE MPI_STATUS_IGNORE

static int peer, out[256], in[256];
static MPI_Request requests[2];
static MPI_Status statuses[2];

/* Polls slowly, to stay within the calls that the budget allows at a rank's start. */
#define POLL(done, call) \
    for (done = 0; call, !done;) usleep(10000)

static void post_receive(void) { CALL(Irecv, NO_BYTES, in, 256, MPI_INT, peer, 0, WORLD, &requests[0]); }
static void wait_for(int which) { CALL(Wait, NO_BYTES, &requests[which], IGNORE); }
static void wait_for_both(void) { CALL(Waitall, NO_BYTES, 2, requests, statuses); }
static void barrier(void) { CALL(Barrier, NO_BYTES, WORLD); }

static void blocking(void) {
    static char buffer[4096];
    void *detached;
    int detached_size;
    post_receive();
    CALL(Send, INTS(3 + rank), out, 3 + rank, MPI_INT, peer, 0, WORLD);
    wait_for(0);
    post_receive();
    CALL(Send, 0, out, 0, MPI_INT, peer, 0, WORLD);
    wait_for(0);
    post_receive();
    barrier();
    CALL(Rsend, INTS(5), out, 5, MPI_INT, peer, 0, WORLD);
    wait_for(0);
    MPI_Buffer_attach(buffer, sizeof buffer);
    CALL(Bsend, 7 * sizeof(short), out, 7, MPI_SHORT, peer, 0, WORLD);
    CALL(Probe, NO_BYTES, peer, 0, WORLD, IGNORE);
    CALL(Recv, NO_BYTES, in, 256, MPI_SHORT, peer, 0, WORLD, IGNORE);
    CALL(Buffer_detach, NO_BYTES, &detached, &detached_size);
    CALL(Sendrecv, 9 * sizeof(double), out, 9, MPI_DOUBLE, peer, 0, in, 50, MPI_DOUBLE, peer, 0, WORLD, IGNORE);
    CALL(Sendrecv_replace, 11, in, 11, MPI_BYTE, peer, 0, peer, 0, WORLD, IGNORE);
}

static void waits_and_tests(void) {
    int done, index, indices[2];
    MPI_Message message;
    CALL(Isend, INTS(13), out, 13, MPI_INT, peer, 0, WORLD, &requests[1]);
    POLL(done, CALL(Iprobe, NO_BYTES, peer, 0, WORLD, &done, IGNORE));
    CALL(Mprobe, NO_BYTES, peer, 0, WORLD, &message, IGNORE);
    CALL(Mrecv, NO_BYTES, in, 256, MPI_INT, &message, IGNORE);
    POLL(done, CALL(Test, NO_BYTES, &requests[1], &done, IGNORE));

    post_receive();
    CALL(Issend, INTS(15), out, 15, MPI_INT, peer, 0, WORLD, &requests[1]);
    CALL(Waitany, NO_BYTES, 2, requests, &index, IGNORE);
    CALL(Waitsome, NO_BYTES, 2, requests, &done, indices, statuses);

    post_receive();
    CALL(Isend, INTS(17), out, 17, MPI_INT, peer, 0, WORLD, &requests[1]);
    POLL(done, CALL(Testany, NO_BYTES, 2, requests, &index, &done, IGNORE));
    CALL(Testsome, NO_BYTES, 2, requests, &done, indices, statuses);
    POLL(done, CALL(Testall, NO_BYTES, 2, requests, &done, statuses));
}

static void persistent(void) {
    CALL(Recv_init, NO_BYTES, in, 256, MPI_INT, peer, 0, WORLD, &requests[0]);
    CALL(Send_init, NO_BYTES, out, 19, MPI_INT, peer, 0, WORLD, &requests[1]);
    for (int round = 0; round < 3; round++) {
        CALL(Startall, INTS(19), 2, requests);
        wait_for_both();
    }
    for (int which = 0; which < 2; which++) CALL(Start, INTS(19 * which), &requests[which]);
    wait_for_both();
    for (int which = 0; which < 2; which++) CALL(Request_free, NO_BYTES, &requests[which]);
}

static void collectives(void) {
    int counts[2] = {4, 4}, offsets[2] = {0, 4};
    CALL(Bcast, INTS(21), in, 21, MPI_INT, 1, WORLD);
    CALL(Reduce, INTS(23), out, in, 23, MPI_INT, MPI_SUM, 1, WORLD);
    CALL(Allreduce, 5 * sizeof(long), out, in, 5, MPI_LONG, MPI_MAX, WORLD);
    CALL(Allreduce, 2 * (sizeof(double) + sizeof(int)), out, in, 2, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD);
    CALL(Scan, INTS(25), out, in, 25, MPI_INT, MPI_SUM, WORLD);
    CALL(Exscan, INTS(27), out, in, 27, MPI_INT, MPI_SUM, WORLD);
    CALL(Gather, INTS(29), out, 29, MPI_INT, in, 29, MPI_INT, 0, WORLD);
    CALL(Gatherv, INTS(4), out, 4, MPI_INT, in, counts, offsets, MPI_INT, 0, WORLD);
    CALL(Allgather, INTS(31), out, 31, MPI_INT, in, 31, MPI_INT, WORLD);
    CALL(Alltoall, INTS(33), out, 33, MPI_INT, in, 33, MPI_INT, WORLD);
    CALL(Alltoallv, NO_BYTES, out, counts, offsets, MPI_INT, in, counts, offsets, MPI_INT, WORLD);
    CALL(Scatter, NO_BYTES, out, 4, MPI_INT, in, 4, MPI_INT, 0, WORLD);
    CALL(Reduce_scatter, NO_BYTES, out, in, counts, MPI_INT, MPI_SUM, WORLD);
    CALL(Ibarrier, NO_BYTES, WORLD, &requests[0]);
    CALL(Ibcast, INTS(35), in, 35, MPI_INT, 0, WORLD, &requests[1]);
    wait_for_both();
    CALL(Iallreduce, INTS(37), out, in, 37, MPI_INT, MPI_SUM, WORLD, &requests[0]);
    wait_for(0);
    CALL(Ialltoall, INTS(39), out, 39, MPI_INT, in, 39, MPI_INT, WORLD, &requests[0]);
    wait_for(0);
}

/* With MPI_IN_PLACE a reduction's count is still valid, but a gather's send count and type are
 * garbage. */
static void in_place(void) {
    int counts[2] = {4, 4}, offsets[2] = {0, 4};
    CALL(Allreduce, INTS(41), MPI_IN_PLACE, in, 41, MPI_INT, MPI_MAX, WORLD);
    CALL(Allgatherv, NO_BYTES, MPI_IN_PLACE, 12345, MPI_DATATYPE_NULL, in, counts, offsets, MPI_INT, WORLD);
}

static void derived_type(void) {
    MPI_Datatype strided;
    MPI_Type_vector(3, 2, 5, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    post_receive();
    CALL(Ssend, INTS(4 * 3 * 2), out, 4, strided, peer, 0, WORLD);
    wait_for(0);
    MPI_Type_free(&strided);
}

static void one_sided(void) {
    int *memory;
    MPI_Win window;
    CALL(Win_allocate, NO_BYTES, INTS(256), sizeof(int), MPI_INFO_NULL, WORLD, &memory, &window);
    CALL(Win_fence, NO_BYTES, 0, window);
    CALL(Put, INTS(43), out, 43, MPI_INT, peer, 0, 43, MPI_INT, window);
    CALL(Accumulate, INTS(45), out, 45, MPI_INT, peer, 64, 45, MPI_INT, MPI_SUM, window);
    CALL(Get, NO_BYTES, in, 47, MPI_INT, peer, 128, 47, MPI_INT, window);
    CALL(Win_fence, NO_BYTES, MPI_MODE_NOSUCCEED, window);
    REQUIRE(memory[0] == peer + 1);
    CALL(Win_lock, NO_BYTES, MPI_LOCK_SHARED, peer, 0, window);
    CALL(Fetch_and_op, NO_BYTES, out, in, MPI_INT, peer, 200, MPI_SUM, window);
    CALL(Win_flush, NO_BYTES, peer, window);
    CALL(Win_unlock, NO_BYTES, peer, window);
    CALL(Win_free, NO_BYTES, &window);
}

/* The libraries build these on other MPI calls, which must not be counted. */
static void file_io(void) {
    char path[256];
    MPI_File file;
    snprintf(path, sizeof path, "%s.data", job_name());
    CALL(File_open, NO_BYTES, WORLD, path, MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    CALL(File_set_view, NO_BYTES, file, INTS(256 * rank), MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    CALL(File_write, INTS(49), file, out, 49, MPI_INT, IGNORE);
    CALL(File_write_all, INTS(51), file, out, 51, MPI_INT, IGNORE);
    CALL(File_write_at, INTS(53), file, 100, out, 53, MPI_INT, IGNORE);
    CALL(File_write_at_all, INTS(55), file, 160, out, 55, MPI_INT, IGNORE);
    CALL(File_sync, NO_BYTES, file);
    CALL(File_read_at_all, NO_BYTES, file, 160, in, 55, MPI_INT, IGNORE);
    REQUIRE(in[0] == rank + 1);
    CALL(File_close, NO_BYTES, &file);
}

static void communicators(void) {
    int periodic = 1;
    MPI_Comm made[4];
    CALL(Comm_dup, NO_BYTES, WORLD, &made[0]);
    CALL(Comm_split, NO_BYTES, WORLD, rank, 0, &made[1]);
    CALL(Comm_split_type, NO_BYTES, WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &made[2]);
    CALL(Cart_create, NO_BYTES, WORLD, 1, &size, &periodic, 0, &made[3]);
    CALL(Neighbor_allgather, INTS(57), out, 57, MPI_INT, in, 57, MPI_INT, made[3]);
    for (int which = 0; which < 4; which++) CALL(Comm_free, NO_BYTES, &made[which]);
}

static void large_counts(void) {
#if MPI_VERSION >= 4
    /* A broadcast to oneself can have a count beyond 32 bits and needs no memory. */
    MPI_Count huge = (1LL << 32) + 59;
    CALL(Bcast_c, huge, out, huge, MPI_BYTE, 0, MPI_COMM_SELF);
    CALL(Isend_c, INTS(61), out, 61, MPI_INT, peer, 0, WORLD, &requests[1]);
    CALL(Recv_c, NO_BYTES, in, 256, MPI_INT, peer, 0, WORLD, IGNORE);
    wait_for(1);
    CALL(Allreduce_c, INTS(63), out, in, 63, MPI_INT, MPI_SUM, WORLD);
#endif
}

int main(void) {
    begin(MPI_THREAD_SINGLE);
    REQUIRE(size == 2);
    peer = 1 - rank;
    out[0] = rank + 1;
    blocking();
    waits_and_tests();
    persistent();
    collectives();
    in_place();
    derived_type();
    one_sided();
    file_io();
    communicators();
    large_counts();
    return end();
}
