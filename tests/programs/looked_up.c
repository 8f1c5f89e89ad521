/* Waits in MPI_Barrier, which it finds with dlsym and does not import.
 *
 * With -DCOMPUTED, the name is put together at run time.
 */
#define _GNU_SOURCE
#include <dlfcn.h>

#include "ledger.h"

#ifdef COMPUTED
static volatile char first = 'B';
static char name[] = "MPI_?arrier";
#else
static const char *const name = "MPI_Barrier";
#endif

int main(void) {
    begin(MPI_THREAD_SINGLE);
#ifdef COMPUTED
    name[4] = first;
#endif
    int (*barrier)(MPI_Comm) = (int (*)(MPI_Comm))dlsym(RTLD_DEFAULT, name);
    for (int i = 0; i < 150; i++) {
        if (rank == 0) usleep(20000);
        book(name, NO_BYTES), enter_mpi(), barrier(WORLD), leave_mpi();
    }
    return end();
}
