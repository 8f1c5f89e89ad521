/* Passes for an MPI library, and does what no real one does. It needs no MPI.
 *
 *   crowd   becomes 400 processes, makes the file "ready", and waits for the file "go"
 *   flood   when the file "start" is there, starts MPI and makes the file "ready". When "go" is
 *           there, it starts MPI 8,000 times more, and then calls it from a new thread.
 */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static volatile int starts, barriers;

__attribute__((noinline)) int PMPI_Init(void) { return starts++; }
__attribute__((noinline)) int PMPI_Barrier(void) { return barriers++; }

static void await(const char *file) {
    while (access(file, F_OK) != 0) usleep(5000);
}

static void make(const char *file) { fclose(fopen(file, "w")); }

static void crowd(void) {
    for (int processes = 1; processes < 400; processes++) {
        if (fork() != 0) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (;;) pause();
    }
    make("ready");
    await("go");
}

static void *call(void *unused) {
    PMPI_Barrier();
    return unused;
}

static void flood(void) {
    pthread_t thread;
    await("start");
    PMPI_Init();
    PMPI_Barrier();
    make("ready");
    await("go");
    while (starts <= 8000) PMPI_Init();
    pthread_create(&thread, NULL, call, NULL);
    pthread_join(thread, NULL);
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "crowd") == 0) crowd();
    else flood();
    return 0;
}
