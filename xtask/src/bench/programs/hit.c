/* Rank 0 times empty sends, while all other ranks sleep. */
#include "common.h"

enum { ROUNDS = 501, CALLS = 200, SLEEP_US = 200000 };

int main(void) {
    static double seconds[ROUNDS];
    int word = 0, rank = start_mpi();
    sleepy_barrier(SLEEP_US);
    if (rank == 0) {
        for (int round = 0; round < ROUNDS; round++) {
            double start = now();
            for (int i = 0; i < CALLS; i++) MPI_Send(&word, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_WORLD);
            seconds[round] = (now() - start) / CALLS;
        }
        printf("calls=%d call_ns=%f\n", ROUNDS * CALLS, median(seconds, ROUNDS) * 1e9);
    }
    sleepy_barrier(SLEEP_US);
    MPI_Finalize();
}
