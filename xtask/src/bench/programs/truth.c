/* Two ranks alternate computing with exchanges, and measure their own MPI time and calls. */
#include "common.h"

enum { EXCHANGES_PER_ROUND = 100 };

/* The cost of reading the clock, which every measured interval includes once. */
static double reading_cost(void) {
    enum { TRIES = 101, READINGS = 1000 };
    double seconds[TRIES];
    for (int i = 0; i < TRIES; i++) {
        double start = now();
        for (int j = 1; j < READINGS; j++) now();
        seconds[i] = (now() - start) / READINGS;
    }
    return median(seconds, TRIES);
}

int main(int argc, char **argv) {
    if (argc != 3) usage("truth ITERATIONS_PER_STEP SECONDS");
    long iterations = atol(argv[1]), rounds = 0;
    double reading = reading_cost(), inside = 0;
    int rank = start_mpi(), peer = 1 - rank;
    double start = now(), end = start + atof(argv[2]);
    uint64_t out = rank, in = 0;
    for (int is_over = 0; !is_over; rounds++) {
        for (int i = 0; i < EXCHANGES_PER_ROUND; i++) {
            out = work(out + in, iterations);
            double entered = now();
            MPI_Sendrecv(&out, 1, MPI_UINT64_T, peer, 0, &in, 1, MPI_UINT64_T, peer, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            inside += now() - entered - reading;
        }
        double entered = now();
        int is_late = entered > end;
        MPI_Allreduce(&is_late, &is_over, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        inside += now() - entered - reading;
    }
    printf("share_%d=%f MPI_Sendrecv_%d=%ld MPI_Allreduce_%d=%ld\n", rank, inside / (now() - start),
           rank, rounds * EXCHANGES_PER_ROUND, rank, rounds);
    MPI_Finalize();
}
