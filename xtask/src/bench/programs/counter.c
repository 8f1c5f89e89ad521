/* A scavenger that counts its work: it prints the time of day after each 5 ms of it.
 *
 *   counter ITERATIONS_PER_US
 */
#include "common.h"

int main(int argc, char **argv) {
    if (argc != 2) usage("counter ITERATIONS_PER_US");
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (struct timespec time;;) {
        work(1, 5000 * atof(argv[1]));
        clock_gettime(CLOCK_REALTIME, &time);
        printf("%.6f\n", time.tv_sec + time.tv_nsec * 1e-9);
    }
}
