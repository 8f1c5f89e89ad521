/* Sends messages through every kind of communicator, and records them by the receiver's world rank.
 * It learns those ranks by asking the other processes, and not the library. Run it with 4 ranks.
 *
 *   persistent   also send through a persistent request
 */
#include "ledger.h"

enum { RANKS = 4, KINDS_OF_SEND = 4 };

static long long messages[RANKS], bytes[RANKS];

/* Each call has a distinct size, so that messages counted for the wrong peer cannot cancel out. */
static void shift(MPI_Comm comm, int to, int from) {
    static char out[4096], in[4096];
    static int calls;
    int world_ranks[RANKS], length = 1 + 7 * calls + rank;
    MPI_Allgather(&rank, 1, MPI_INT, world_ranks, 1, MPI_INT, comm);

    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    int kind = calls++ % KINDS_OF_SEND;
    if (kind < 2) MPI_Irecv(in, sizeof in, MPI_BYTE, from, 0, comm, &requests[0]);
    if (kind == 0) MPI_Send(out, length, MPI_BYTE, to, 0, comm);
    if (kind == 1) MPI_Isend(out, length, MPI_BYTE, to, 0, comm, &requests[1]);
    if (kind == 2) MPI_Sendrecv(out, length, MPI_BYTE, to, 0, in, sizeof in, MPI_BYTE, from, 0, comm, MPI_STATUS_IGNORE);
    if (kind == 3) MPI_Sendrecv_replace(in, length -= rank, MPI_BYTE, to, 0, from, 0, comm, MPI_STATUS_IGNORE);
    for (int i = 0; i < 2; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    if (to != MPI_PROC_NULL) {
        messages[world_ranks[to]]++;
        bytes[world_ranks[to]] += length;
    }
}

static void ring(MPI_Comm comm) {
    int own, members;
    MPI_Comm_rank(comm, &own);
    MPI_Comm_size(comm, &members);
    for (int kind = 0; kind < KINDS_OF_SEND; kind++) shift(comm, (own + 1) % members, (own + members - 1) % members);
}

static MPI_Comm split(int colour, int key) {
    MPI_Comm comm;
    MPI_Comm_split(WORLD, colour, key, &comm);
    return comm;
}

static void grid(MPI_Comm parent) {
    MPI_Comm cart;
    MPI_Cart_create(parent, 2, (int[]){2, 2}, (int[]){1, 0}, 1, &cart);
    for (int axis = 0, from, to; axis < 2; axis++) {
        MPI_Cart_shift(cart, axis, 1, &from, &to);
        shift(cart, to, from);
    }
    MPI_Comm_free(&cart);
}

static void between_groups(MPI_Comm alternate) {
    MPI_Comm inter;
    MPI_Intercomm_create(alternate, 0, WORLD, 1 - rank % 2, 7, &inter);
    shift(inter, 1 - rank / 2, 1 - rank / 2);
    MPI_Comm_free(&inter);
}

static void shift_persistently(MPI_Comm comm) {
    int own, members, world_ranks[RANKS], received[5];
    MPI_Request requests[2];
    MPI_Comm_rank(comm, &own);
    MPI_Comm_size(comm, &members);
    int to = (own + 1) % members, sent[5] = {0};
    MPI_Recv_init(received, 5, MPI_INT, (own + members - 1) % members, 0, comm, &requests[0]);
    MPI_Send_init(sent, 5, MPI_INT, to, 0, comm, &requests[1]);
    MPI_Allgather(&rank, 1, MPI_INT, world_ranks, 1, MPI_INT, comm);
    for (int round = 0; round < 3; round++) {
        MPI_Startall(2, requests);
        for (int i = 0; i < 2; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        messages[world_ranks[to]]++;
        bytes[world_ranks[to]] += sizeof sent;
        usleep(20000);
    }
    for (int i = 0; i < 2; i++) MPI_Request_free(&requests[i]);
}

int main(int argc, char **argv) {
    begin(MPI_THREAD_SINGLE);
    REQUIRE(size == RANKS);
    /* These sends can come before the agent has read the library. The communicator must stay alive
     * until it has. */
    MPI_Comm shuffled = split(0, (int[]){2, 0, 3, 1}[rank]);
    ring(shuffled);
    shift_persistently(shuffled);
    usleep(500000);

    MPI_Comm alternate = split(rank % 2, rank), halves = split(rank / 2, rank), copies[8];
    MPI_Comm all[] = {WORLD, MPI_COMM_SELF, shuffled, alternate, halves};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) ring(all[i]);
    grid(shuffled);
    between_groups(alternate);
    /* MPICH keeps its first few communicators in one place and the rest in another. */
    for (int i = 0; i < 8; i++) MPI_Comm_dup(MPI_COMM_SELF, &copies[i]);
    /* Each communicator is likely to reuse the handle of the one before. */
    for (int turn = 0; turn < 3; turn++) {
        MPI_Comm brief = split(0, rank ^ turn);
        shift(brief, (rank ^ turn) ^ 1, (rank ^ turn) ^ 1);
        shift(brief, 3 - (rank ^ turn), 3 - (rank ^ turn));
        MPI_Comm_free(&brief);
    }
    shift_persistently(alternate);

    for (int peer = 0; peer < RANKS; peer++) {
        char name[32];
        snprintf(name, sizeof name, "messages_to_%d", peer);
        fact(name, messages[peer]);
        snprintf(name, sizeof name, "bytes_to_%d", peer);
        fact(name, bytes[peer]);
    }
    return end();
}
