/* Two ranks go through a cycle of phases a fixed number of times, so their counts are known.
 *
 * A phase FUNCTION:CALLS:BYTES does ITERATIONS of work before each call. In `work:STEPS:0` there is
 * only the work, and `clock:MS:0` works until the wall clock reaches a multiple of MS. */
#include "common.h"

#define USAGE "phases ITERATIONS CYCLES NAME:COUNT:BYTES..."

enum { MAX_BYTES = 1 << 20 };

static long wall_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static void run_phase(const char *phase, long iterations, int peer) {
    static char out[MAX_BYTES], in[MAX_BYTES];
    char name[32];
    int count, bytes;
    if (sscanf(phase, "%31[^:]:%d:%d", name, &count, &bytes) != 3 || bytes > MAX_BYTES) usage(USAGE);
    if (!strcmp(name, "clock")) {
        for (long period = wall_ms() / count; wall_ms() / count == period;) work(1, iterations);
        return;
    }
    for (int i = 0; i < count; i++) {
        work(i, iterations);
        if (!strcmp(name, "MPI_Sendrecv")) {
            MPI_Sendrecv(out, bytes, MPI_BYTE, peer, 0, in, bytes, MPI_BYTE, peer, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);
        } else if (!strcmp(name, "MPI_Allreduce")) {
            MPI_Allreduce(out, in, bytes, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD);
        } else if (!strcmp(name, "MPI_Bcast")) {
            MPI_Bcast(out, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
        } else if (strcmp(name, "work")) {
            usage(USAGE);
        }
    }
}

int main(int argc, char **argv) {
    if (argc < 4) usage(USAGE);
    int peer = 1 - start_mpi();
    for (long left = atol(argv[2]); left; left--) {
        for (int phase = 3; phase < argc; phase++) run_phase(argv[phase], atol(argv[1]), peer);
    }
    MPI_Finalize();
}
