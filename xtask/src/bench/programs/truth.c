/* Two ranks alternate computing with an MPI call, and measure their own share of time in MPI. */
#include "common.h"

enum { CALLS_PER_ROUND = 100, FRAME_BYTES = 8192 };

static long iterations;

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

/* A reduction operator that takes four steps' work. Its frame puts the MPI call far up the stack. */
static void slow_sum(void *in, void *sum, int *count, MPI_Datatype *type) {
    char frame[FRAME_BYTES];
    __asm__ volatile("" : : "r"(frame) : "memory");
    *(uint64_t *)sum += work(*(uint64_t *)in, 4 * iterations);
}

int main(int argc, char **argv) {
    if (argc != 4) usage("truth exchange|operator ITERATIONS_PER_STEP SECONDS");
    int is_exchange = !strcmp(argv[1], "exchange");
    iterations = atol(argv[2]);
    double reading = reading_cost(), inside = 0;
    int rank = start_mpi(), peer = 1 - rank;
    MPI_Op operator;
    MPI_Op_create(slow_sum, 1, &operator);
    double start = now(), end = start + atof(argv[3]);
    uint64_t out = rank, in = 0;
    for (int is_over = 0; !is_over;) {
        for (int i = 0; i < CALLS_PER_ROUND; i++) {
            out = work(out + in, iterations);
            double entered = now();
            if (is_exchange) {
                MPI_Sendrecv(&out, 1, MPI_UINT64_T, peer, 0, &in, 1, MPI_UINT64_T, peer, 0,
                             MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            } else {
                MPI_Allreduce(&out, &in, 1, MPI_UINT64_T, operator, MPI_COMM_WORLD);
            }
            inside += now() - entered - reading;
        }
        double entered = now();
        int is_late = entered > end;
        MPI_Allreduce(&is_late, &is_over, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        inside += now() - entered - reading;
    }
    printf("share_%d=%f\n", rank, inside / (now() - start));
    MPI_Finalize();
}
