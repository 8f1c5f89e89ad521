/* Two ranks whose threads call MPI at once.
 *
 *   churn     also start 600 short-lived threads, more than Lockstep has room for at one time. They
 *             come in waves of 100, each when the test has made the file wave.NUMBER
 *   overlap   instead, all of rank 0's threads wait through the same second
 */
#include "ledger.h"

enum { THREADS = 4, WAVES = 6, WAVE_THREADS = 100 };

static void swap(int count, int peer, int tag, MPI_Comm comm) {
    int out[THREADS] = {tag}, in[THREADS];
    CALL(Sendrecv, count * sizeof(int), out, count, MPI_INT, peer, tag, in, count, MPI_INT, peer, tag, comm,
         MPI_STATUS_IGNORE);
    REQUIRE(in[0] == tag);
}

static void *exchange(void *index) {
    for (int round = 0; round < 25; round++) swap((long)index + 1, 1 - rank, (long)index, WORLD);
    return NULL;
}

static void *talk_to_self(void *index) {
    swap(1, 0, (long)index, MPI_COMM_SELF);
    return NULL;
}

static void *wait_a_second(void *index) {
    int word = 0;
    if (rank == 0) {
        CALL(Recv, NO_BYTES, &word, 1, MPI_INT, 1, (long)index, WORLD, MPI_STATUS_IGNORE);
    } else {
        sleep(1);
        CALL(Send, sizeof word, &word, 1, MPI_INT, 0, (long)index, WORLD);
    }
    return NULL;
}

static void in_threads(void *(*work)(void *)) {
    pthread_t threads[THREADS];
    for (long i = 0; i < THREADS; i++) REQUIRE(!pthread_create(&threads[i], NULL, work, (void *)i));
    for (long i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void churn(void) {
    for (int wave = 0; wave < WAVES; wave++) {
        char path[32];
        snprintf(path, sizeof path, "wave.%d", wave);
        while (access(path, F_OK) != 0) usleep(2000);
        for (int started = 0; started < WAVE_THREADS; started += THREADS) in_threads(talk_to_self);
    }
}

int main(int argc, char **argv) {
    begin(MPI_THREAD_MULTIPLE);
    CALL(Barrier, NO_BYTES, WORLD);
    in_threads(has_argument(argv, "overlap") ? wait_a_second : exchange);
    if (has_argument(argv, "churn")) churn();
    return end();
}
