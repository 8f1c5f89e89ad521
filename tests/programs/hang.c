/* Gets stuck, or seems to, in the way that its first argument names. With `hot` as well, it first
 * makes a million fast calls. Tests find the lines that are marked with a name in brackets.
 */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define SCENARIO __attribute__((noinline)) static void

static int rank, size, next, word;
static char large[1 << 20];

SCENARIO cycle(void) {
    MPI_Recv(&word, 1, MPI_INT, next, 7, WORLD, MPI_STATUS_IGNORE); /* [cycle] */
}

SCENARIO sends(void) {
    MPI_Send(large, sizeof large, MPI_BYTE, next, 3, WORLD); /* [sends] */
}

SCENARIO tags(void) {
    if (rank == 0) MPI_Ssend(&word, 1, MPI_INT, 1, 8, WORLD);
    else cycle();
}

SCENARIO anyone(void) {
    MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
}

SCENARIO mismatch(void) {
    if (rank == 0) MPI_Barrier(WORLD); /* [barrier] */
    else MPI_Bcast(&word, 1, MPI_INT, 0, WORLD); /* [bcast] */
}

SCENARIO gone(void) {
    if (rank == 0) cycle();
}

SCENARIO reversed(void) {
    MPI_Comm backwards;
    MPI_Comm_split(WORLD, 0, -rank, &backwards);
    MPI_Recv(&word, 1, MPI_INT, size - 1 - next, 7, backwards, MPI_STATUS_IGNORE);
}

SCENARIO requests(void) {
    MPI_Request request;
    MPI_Irecv(&word, 1, MPI_INT, next, 7, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE); /* [wait] */
}

SCENARIO polls(void) {
    for (int found = 0; !found;) MPI_Iprobe(next, 7, WORLD, &found, MPI_STATUS_IGNORE);
}

SCENARIO crunch(void) {
    for (volatile int forever = 1; forever;) continue;
}

SCENARIO straggler(void) {
    if (rank == 1) crunch();
    MPI_Allreduce(MPI_IN_PLACE, &word, 1, MPI_INT, MPI_SUM, WORLD); /* [allreduce] */
}

SCENARIO sleeper(void) {
    while (rank == 1) pause(); /* [pause] */
    cycle();
}

static void *await_message(void *unused) {
    cycle();
    return unused;
}

/* Not provably a deadlock: each rank's main thread could still send what the other's second thread
 * waits for. */
SCENARIO listener(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, await_message, NULL);
    for (;;) pause();
}

/* Healthy, although every sample finds the rank in the same call from the same place. */
SCENARIO barriers(void) {
    for (;;) MPI_Barrier(WORLD);
}

static const struct {
    const char *name;
    void (*play)(void);
} SCENARIOS[] = {
    {"cycle", cycle},       {"sends", sends},         {"tags", tags},         {"anyone", anyone},
    {"mismatch", mismatch}, {"gone", gone},           {"reversed", reversed}, {"requests", requests},
    {"polls", polls},       {"straggler", straggler}, {"sleeper", sleeper},   {"listener", listener},
    {"barriers", barriers},
};

int main(int argc, char **argv) {
    int provided, is_threaded = strcmp(argv[1], "listener") == 0;
    MPI_Init_thread(&argc, &argv, is_threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size;
    /* The fast calls send to the rank itself, so that a crowded machine does not slow them. */
    for (int calls = 0; argc > 2 && calls < 1000000; calls += 2) {
        MPI_Request request;
        MPI_Isend(&rank, 1, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
        MPI_Recv(&word, 1, MPI_INT, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }

    char name[256];
    snprintf(name, sizeof name, "%s.%d.pid", getenv("JOB") ? getenv("JOB") : "job", rank);
    FILE *file = fopen(name, "w");
    fprintf(file, "%d\n", getpid());
    fclose(file);

    for (size_t index = 0; index < sizeof SCENARIOS / sizeof *SCENARIOS; index++)
        if (strcmp(argv[1], SCENARIOS[index].name) == 0) SCENARIOS[index].play(); /* [main] */
    return MPI_Finalize();
}
