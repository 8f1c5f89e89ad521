/* Ranks that mostly sleep, in a program that imports dlopen, as HDF5 and Python do. Such a program
 * could call any MPI function. */
#include "common.h"
#include <dlfcn.h>

int main(int argc, char **argv) {
    if (argc != 2) usage("crowd BARRIERS");
    start_mpi();
    dlclose(dlopen(NULL, RTLD_NOW));
    for (long left = atol(argv[1]); left; left--) sleepy_barrier(20000);
    MPI_Finalize();
}
