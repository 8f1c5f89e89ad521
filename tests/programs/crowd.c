/* Any number of ranks that mostly sleep, until the test makes the file $JOB.go.
 *
 * Each rank keeps the file $JOB.RANK.ready up to date. Its fact `probed` says whether the rank's
 * MPI_Sendrecv has a breakpoint. While the file $JOB.hot exists, the rank calls that flat out.
 */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "ledger.h"

static int is_probed(void) {
    static unsigned char original[256];
    const unsigned char *code = dlsym(RTLD_DEFAULT, "PMPI_Sendrecv");
    Dl_info library;
    REQUIRE(dladdr(code, &library));
    /* In these libraries, code has the same offset in the file as in memory. */
    FILE *file = fopen(library.dli_fname, "r");
    REQUIRE(file && fseek(file, code - (unsigned char *)library.dli_fbase, SEEK_SET) == 0);
    REQUIRE(fread(original, sizeof original, 1, file) == 1 && fclose(file) == 0);
    return memcmp(code, original, sizeof original) != 0;
}

static int is_hot(void) {
    char path[256];
    snprintf(path, sizeof path, "%s.hot", job_name());
    return access(path, F_OK) == 0;
}

int main(void) {
    begin(MPI_THREAD_SINGLE);
    while (!released()) {
        for (int calls = is_hot() ? 2000 : 1; calls > 0; calls--) {
            int copy;
            CALL(Sendrecv, sizeof rank, &rank, 1, MPI_INT, 0, 0, &copy, 1, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
        }
        ledger.facts[0] = 0;
        fact("probed", is_probed());
        write_ledger("ready");
        usleep(30000);
    }
    return end();
}
