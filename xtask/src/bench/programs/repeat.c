/* A library to preload into a program that has no loop of its own, to make one long run of it. It
 * calls main() for ever, and keeps MPI initialised in between. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>

typedef int Main(int, char **, char **);
typedef int Start(Main *, int, char **, void *, void *, void *, void *);

static Main *program;

static int repeat(int argc, char **argv, char **environment) {
    int status = PMPI_Init(&argc, &argv);
    while (!status) status = program(argc, argv, environment);
    return status;
}

int __libc_start_main(Main *entry, int argc, char **argv, void *init, void *fini, void *exit, void *stack) {
    program = entry;
    return ((Start *)dlsym(RTLD_NEXT, "__libc_start_main"))(repeat, argc, argv, init, fini, exit, stack);
}

int MPI_Init(int *argc, char ***argv) { return MPI_SUCCESS; }
int MPI_Finalize(void) { return MPI_SUCCESS; }
