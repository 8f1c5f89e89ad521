/* Calls MPI_Sendrecv as fast as it can, with a rare MPI_Allreduce in between.
 *
 *   brief   stop after 20,000 calls; otherwise go on for two seconds
 *   paced   work for 20 microseconds between calls, and go on for four seconds
 *   cool    then call it slowly for some seconds, and last of all send 25 messages of 4 KiB
 */
#include "ledger.h"

static void send_to_self(int bytes) {
    static char out[4096], in[4096];
    CALL(Sendrecv, bytes, out, bytes, MPI_BYTE, 0, 0, in, bytes, MPI_BYTE, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
}

static void send_slowly(int count, int bytes) {
    for (; count > 0; count--) {
        usleep(20000);
        send_to_self(bytes);
    }
}

int main(int argc, char **argv) {
    int brief = has_argument(argv, "brief"), paced = has_argument(argv, "paced");
    begin(MPI_THREAD_SINGLE);
    for (int round = 0; round < 20; round++) {
        double until = now() + (paced ? 0.2 : 0.1);
        for (int calls = 0; brief ? calls < 1000 : now() < until; calls++) {
            for (double ready = paced ? now() + 20e-6 : 0; paced && now() < ready;) continue;
            send_to_self(8);
        }
        int sum;
        CALL(Allreduce, sizeof rank, &rank, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    }
    if (has_argument(argv, "cool")) {
        send_slowly(200, 8);
        send_slowly(25, 4096);
    }
    return end();
}
