/* What the benchmark programs share. Each prints its results as NAME=VALUE words. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Work is counted in iterations, not time, so a rank that is frozen or descheduled makes no
 * progress. */
static inline uint64_t work(uint64_t state, long iterations) {
    for (long i = 0; i < iterations; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        state ^= state >> 29;
        __asm__ volatile("" : "+r"(state));
    }
    return state;
}

static inline int compare_doubles(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Sorts `values` in place. */
static inline double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_doubles);
    return values[count / 2];
}

static inline int start_mpi(void) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
}

static inline void usage(const char *text) {
    fprintf(stderr, "usage: %s\n", text);
    exit(2);
}

/* A barrier that sleeps between polls, so that any number of ranks fits on two cores. */
static inline void sleepy_barrier(int sleep_us) {
    MPI_Request request;
    MPI_Ibarrier(MPI_COMM_WORLD, &request);
    for (int is_done = 0; !is_done;) {
        usleep(sleep_us);
        MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    }
}
