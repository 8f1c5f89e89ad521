// A task for `lockstep farm`: an MPI program, or with -DENTRY=NAME a library for split mode.
//
// Each rank says where it runs, and then does as its first argument says.
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int calls;

static int first_cpu(void) {
    cpu_set_t set;
    sched_getaffinity(0, sizeof set, &set);
    for (int cpu = 0;; cpu++)
        if (CPU_ISSET(cpu, &set)) return cpu;
}

static int task(int argc, char **argv, MPI_Comm comm) {
    const char *action = argc > 1 ? argv[1] : "";
    int rank, size, one = 1, sum;
    char host[64];
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    gethostname(host, sizeof host);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm);
    printf("rank=%d sum=%d pid=%d cpu=%d host=%s calls=%d\n", rank, sum, getpid(), first_cpu(), host,
           ++calls);
    fflush(stdout);
    fprintf(stderr, "error output of rank %d\n", rank);
    MPI_Barrier(comm);

    if (!strcmp(action, "fail")) return 3;
    if (!strcmp(action, "system") && system(argv[2])) return 4;
    if (!strcmp(action, "crash") && rank == size - 1) raise(SIGSEGV);
    if (!strcmp(action, "exit") && rank == 0) exit(0);
    if (!strcmp(action, "hang") && rank == 0)
        for (;;) pause();
    // Rank 0 works while the others wait.
    if (!strcmp(action, "skew") && rank == 0) usleep(500000);
    MPI_Barrier(comm);
    return 0;
}

#ifdef ENTRY
int ENTRY(int argc, char **argv, void *comm) { return task(argc, argv, *(MPI_Comm *)comm); }
#else
int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int result = task(argc, argv, MPI_COMM_WORLD);
    MPI_Finalize();
    return result;
}
#endif
