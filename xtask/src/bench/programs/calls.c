/* Times empty MPI calls with and without the PMPI library, and one clock_gettime for scale. */
#include "common.h"

enum { ROUNDS = 501, CALLS = 1000 };

#define TIME(seconds, call)                                                                        \
    do {                                                                                           \
        double start = now();                                                                      \
        for (int i = 0; i < CALLS; i++) call;                                                      \
        (seconds)[round] = (now() - start) / CALLS;                                                \
    } while (0)

static double ns(double *seconds) { return median(seconds, ROUNDS) * 1e9; }

int main(void) {
    static double clock[ROUNDS], send[2][ROUNDS], test[2][ROUNDS];
    struct timespec time;
    int word = 0;
    start_mpi();
    MPI_Request request = MPI_REQUEST_NULL;
    for (int round = 0; round < ROUNDS; round++) {
        TIME(clock, clock_gettime(CLOCK_MONOTONIC, &time));
        TIME(send[0], PMPI_Send(&word, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_WORLD));
        TIME(send[1], MPI_Send(&word, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_WORLD));
        TIME(test[0], PMPI_Test(&request, &word, MPI_STATUS_IGNORE));
        TIME(test[1], MPI_Test(&request, &word, MPI_STATUS_IGNORE));
    }
    printf("calls=%d clock_ns=%f\n", ROUNDS * CALLS, ns(clock));
    printf("MPI_Send_bare_ns=%f MPI_Send_ns=%f\n", ns(send[0]), ns(send[1]));
    printf("MPI_Test_bare_ns=%f MPI_Test_ns=%f\n", ns(test[0]), ns(test[1]));
    MPI_Finalize();
}
