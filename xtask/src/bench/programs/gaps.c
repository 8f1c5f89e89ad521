/* Spins, and notes each time for which it did not run, on the clock that all hosts share.
 * Each rank writes PREFIX.RANK: a line for each gap, with when it began and ended. */
#include "common.h"

#define MAX_GAPS 65536

static double wall(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec % 1000000 + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    static double gaps[MAX_GAPS][2];
    if (argc != 4) usage("gaps PREFIX SECONDS SHORTEST_GAP_S");
    int rank = start_mpi(), count = 0;
    double end = wall() + atof(argv[2]), shortest = atof(argv[3]);
    for (double last = wall(), time; (time = wall()) < end && count < MAX_GAPS; last = time) {
        if (time - last < shortest) continue;
        gaps[count][0] = last;
        gaps[count++][1] = time;
    }
    char path[4096];
    snprintf(path, sizeof path, "%s.%d", argv[1], rank);
    FILE *file = fopen(path, "w");
    if (!file) usage("PREFIX must be a path that can be written");
    for (int gap = 0; gap < count; gap++) fprintf(file, "%.7f %.7f\n", gaps[gap][0], gaps[gap][1]);
    fclose(file);
    return MPI_Finalize();
}
