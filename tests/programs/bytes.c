/* Calls whose bytes are not their count times their type's size, or whose type is derived. It also
 * notes the facts `messages` and `bytes`, for what it sends to the other rank.
 */
#include "ledger.h"

#define INTS(count) ((long long)(count) * (long long)sizeof(int))
#define IGNORE MPI_STATUS_IGNORE

enum { MANY = 500, LARGE = 1 << 16 };

static int peer, out[LARGE], in[4 * LARGE];
static long long messages, bytes;

static long long message(long long length) {
    messages++;
    bytes += length;
    return length;
}

static void to_nobody(void) {
    MPI_Request request;
    MPI_Win window;
    int to = rank ? MPI_PROC_NULL : 1, from = rank ? 0 : MPI_PROC_NULL;
    CALL(Sendrecv, rank ? 0 : message(INTS(11)), out, 11, MPI_INT, to, 0, in, 11, MPI_INT, from, 0, WORLD, IGNORE);
    CALL(Isend, 0, out, 13, MPI_INT, MPI_PROC_NULL, 0, WORLD, &request);
    CALL(Wait, NO_BYTES, &request, IGNORE);
    CALL(Win_create, NO_BYTES, in, sizeof in, sizeof *in, MPI_INFO_NULL, WORLD, &window);
    CALL(Win_fence, NO_BYTES, 0, window);
    CALL(Put, rank ? 0 : INTS(17), out, 17, MPI_INT, to, 0, 17, MPI_INT, window);
    CALL(Win_fence, NO_BYTES, 0, window);
    CALL(Win_free, NO_BYTES, &window);
}

/* Rank 0 is the root, and its send arguments are garbage where MPI ignores them. */
static void between_groups(void) {
    MPI_Comm inter;
    CALL(Intercomm_create, NO_BYTES, MPI_COMM_SELF, 0, WORLD, peer, 7, &inter);
    int root = rank ? 0 : MPI_ROOT, count = rank ? 19 : 12345;
    long long sent = rank ? INTS(19) : 0;
    CALL(Gather, sent, out, count, MPI_INT, in, 19, MPI_INT, root, inter);
    CALL(Gatherv, sent, out, count, MPI_INT, in, (int[]){19}, (int[]){0}, MPI_INT, root, inter);
    CALL(Reduce, sent, out, in, 19, MPI_INT, MPI_SUM, root, inter);
    CALL(Bcast, INTS(23), out, 23, MPI_INT, root, inter);
    CALL(Comm_free, NO_BYTES, &inter);
}

/* MPICH keeps its first few types in one place and the rest in another. */
static void derived_types(void) {
    MPI_Datatype types[40];
    for (int i = 0; i < 40; i++) {
        MPI_Type_vector(i + 1, 2, 3, MPI_INT, &types[i]);
        MPI_Type_commit(&types[i]);
        CALL(Sendrecv, message(INTS(2 * 2 * (i + 1))), out, 2, types[i], peer, 0, in, 999, MPI_INT, peer, 0, WORLD, IGNORE);
    }
    for (int i = 0; i < 40; i++) MPI_Type_free(&types[i]);

    /* A struct with padding, the same resized, and a predefined pair type. */
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){8, 16}, (MPI_Datatype[]){MPI_DOUBLE, MPI_CHAR}, &types[0]);
    MPI_Type_create_resized(types[0], -8, 64, &types[1]);
    types[2] = MPI_DOUBLE_INT;
    for (int i = 0; i < 3; i++) {
        if (i < 2) MPI_Type_commit(&types[i]);
        CALL(Sendrecv, message(3 * (i < 2 ? 9 : 12)), out, 3, types[i], peer, 0, in, 3, types[i], peer, 0, WORLD, IGNORE);
    }
    for (int i = 0; i < 2; i++) MPI_Type_free(&types[i]);
}

static void finish(int count, MPI_Request *requests) {
    for (int i = 0; i < count; i++) CALL(Wait, NO_BYTES, &requests[i], IGNORE);
}

static void release(int count, MPI_Request *requests) {
    for (int i = 0; i < count; i++) CALL(Request_free, NO_BYTES, &requests[i]);
}

/* The second turn is likely to reuse the first's request handles, with other sizes and
 * directions. */
static void persistent(void) {
    static MPI_Request requests[2 * MANY + 1];
    for (int turn = 0; turn < 2; turn++) {
        int pairs = turn ? 1 : MANY;
        MPI_Datatype triple;
        MPI_Type_contiguous(3, MPI_INT, &triple);
        MPI_Type_commit(&triple);
        for (int i = 0; i < pairs; i++) {
            CALL(Send_init, NO_BYTES, out, 1 + turn, triple, peer, i, WORLD, &requests[2 * i]);
            CALL(Recv_init, NO_BYTES, &in[8 * i], 8, MPI_INT, peer, i, WORLD, &requests[2 * i + 1]);
        }
        CALL(Send_init, NO_BYTES, out, 29, MPI_INT, MPI_PROC_NULL, 0, WORLD, &requests[2 * pairs]);
        MPI_Type_free(&triple);
        for (int round = 0; round < 2; round++) {
            long long sum = 0;
            for (int i = 0; i < pairs; i++) sum += message(INTS(3 * (1 + turn)));
            CALL(Startall, sum, 2 * pairs + 1, requests);
            finish(2 * pairs + 1, requests);
        }
        release(2 * pairs + 1, requests);
    }
}

/* Open MPI gives a request a new handle if it is started while its last message is still buffered. */
static void buffered(void) {
    static char buffer[8 * sizeof out];
    MPI_Request request;
    MPI_Buffer_attach(buffer, sizeof buffer);
    CALL(Bsend_init, NO_BYTES, out, LARGE, MPI_INT, peer, 0, WORLD, &request);
    for (int round = 0; round < 3; round++) {
        CALL(Start, message(sizeof out), &request);
        finish(1, &request);
    }
    for (int round = 0; round < 3; round++) CALL(Recv, NO_BYTES, in, LARGE, MPI_INT, peer, 0, WORLD, IGNORE);
    release(1, &request);
    CALL(Barrier, NO_BYTES, WORLD);
}

static void since_mpi_4(void) {
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Request requests[2];
    CALL(Precv_init, NO_BYTES, in, 4, 31, MPI_INT, peer, 0, WORLD, MPI_INFO_NULL, &requests[0]);
    CALL(Psend_init, NO_BYTES, out, 4, 31, MPI_INT, peer, 0, WORLD, MPI_INFO_NULL, &requests[1]);
    CALL(Startall, message(INTS(4 * 31)), 2, requests);
    CALL(Pready_range, NO_BYTES, 0, 3, requests[1]);
    finish(2, requests);
    release(2, requests);

    CALL(Allreduce_init, NO_BYTES, out, in, 37, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[0]);
    CALL(Start, INTS(37), &requests[0]);
    finish(1, requests);
    release(1, requests);
#endif
}

int main(void) {
    begin(MPI_THREAD_SINGLE);
    peer = 1 - rank;
    derived_types();
    to_nobody();
    between_groups();
    persistent();
    buffered();
    since_mpi_4();
    fact("messages", messages);
    fact("bytes", bytes);
    return end();
}
