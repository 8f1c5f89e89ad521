/* The hottest loops that two ranks can run. They mark their progress after each block of calls, and
 * run until they are killed. */
#include "marks.h"

enum { ROUND_TRIPS = 20, POLLS = 500 };

static int rank, word;
static MPI_Request never;

static void pingpong(void) {
    for (int i = 0; i < ROUND_TRIPS; i++) {
        if (rank == 0) MPI_Send(&word, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(&word, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(&word, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    }
}

static void polling(void) {
    for (int i = 0; i < POLLS; i++) MPI_Test(&never, &word, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    if (argc != 2 || (strcmp(argv[1], "pingpong") && strcmp(argv[1], "poll"))) usage("loop pingpong|poll");
    void (*block)(void) = strcmp(argv[1], "poll") ? pingpong : polling;
    rank = start_mpi();
    int unused;
    MPI_Irecv(&unused, 1, MPI_INT, 1 - rank, 1, MPI_COMM_WORLD, &never);
    for (;;) block(), mark(EVEN | PROGRESS);
}
