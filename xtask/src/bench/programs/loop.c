/* The hottest loops that two ranks can run, timed in blocks of some 50 microseconds.
 *
 * A loop's speed wanders too much between runs to show a cost of 1%. But it is steady over 100 ms,
 * so the mean block over the median block of its stretch shows what interrupts the loop. */
#include "common.h"

#define USAGE "loop pingpong|poll SECONDS"
#define STRETCH_S 0.1

enum { ROUND_TRIPS = 100, POLLS = 1500, MAX_BLOCKS = 1 << 16 };

static int rank;
static MPI_Request never;

/* Each block function is told whether rank 0's time is up, and returns whether it was the last
 * block. */
static int pingpong(int is_last) {
    for (int i = 0; i < ROUND_TRIPS; i++) {
        if (rank == 0) MPI_Send(&is_last, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
        MPI_Recv(&is_last, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(&is_last, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    }
    return is_last;
}

static int polling(int is_last) {
    for (int i = 0, is_done; i < POLLS; i++) MPI_Test(&never, &is_done, MPI_STATUS_IGNORE);
    return is_last;
}

int main(int argc, char **argv) {
    if (argc != 3 || (strcmp(argv[1], "pingpong") && strcmp(argv[1], "poll"))) usage(USAGE);
    int (*block)(int) = strcmp(argv[1], "poll") ? pingpong : polling;
    rank = start_mpi();
    int unused;
    MPI_Irecv(&unused, 1, MPI_INT, 1 - rank, 1, MPI_COMM_WORLD, &never);
    MPI_Barrier(MPI_COMM_WORLD);

    static double seconds[MAX_BLOCKS];
    struct { double taken, undisturbed, blocks; } mine = {0}, both;
    double end = now() + atof(argv[2]);
    for (int is_over = 0; !is_over;) {
        /* Sorting has cooled the caches, so this block is not timed. */
        if (block(0)) break;
        size_t count = 0;
        double start = now(), last = start;
        while (!is_over && count < MAX_BLOCKS && last - start < STRETCH_S) {
            is_over = block(last > end);
            double time = now();
            seconds[count++] = time - last;
            last = time;
        }
        /* In ping-pong, rank 0's times cover both ranks, so rank 1 must not stop to sort. */
        if (block == pingpong && rank == 1) continue;
        mine.taken += last - start;
        mine.undisturbed += count * median(seconds, count);
        mine.blocks += count;
    }

    MPI_Reduce(&mine, &both, 3, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("block_s=%.9f interrupted=%f\n", both.taken / both.blocks, both.taken / both.undisturbed);
    }
    MPI_Cancel(&never);
    MPI_Wait(&never, MPI_STATUS_IGNORE);
    MPI_Finalize();
}
