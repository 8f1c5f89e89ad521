/* Spends its time far below the frames that say where it is, in frames larger than a sample's copy.
 *
 * A reduction's operator does the same work as the program between two reductions.
 */
#include "ledger.h"

#define BURN(seconds)                                                 \
    volatile char locals[200000];                                     \
    locals[0] = 0;                                                    \
    for (double until = now() + (seconds); now() < until;)            \
        for (int i = 0; i < 300; i++) locals[0]++

static void add(void *in, void *sum, int *count, MPI_Datatype *type) {
    (void)count, (void)type;
    BURN(30e-6);
    *(int *)sum += *(int *)in;
}

__attribute__((noinline)) static void compute(void) { BURN(20e-6); }

int main(void) {
    begin(MPI_THREAD_SINGLE);
    MPI_Op sum;
    MPI_Op_create(add, 1, &sum);
    for (int i = 0; i < 50000; i++) {
        int all;
        compute();
        CALL(Allreduce, sizeof rank, &rank, &all, 1, MPI_INT, sum, WORLD);
    }
    return end();
}
