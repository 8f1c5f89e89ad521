/* Passes for an MPI library, and does what no real one does. It needs no MPI.
 *
 *   crowd   becomes 400 processes, makes the file "ready", and waits for the file "go"
 *   flood   when the file "start" is there, starts MPI and makes the file "ready". When "go" is
 *           there, it starts MPI 8,000 times more, and then calls it from a new thread.
 *   threads when the file "start" is there, starts MPI and calls it from 160 live threads.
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

static pthread_barrier_t all_have_called;

static void *call_and_stay(void *unused) {
    PMPI_Barrier();
    pthread_barrier_wait(&all_have_called);
    return unused;
}

static void threads(void) {
    enum { THREADS = 160 };
    pthread_t thread[THREADS];
    await("start");
    PMPI_Init();
    pthread_barrier_init(&all_have_called, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) pthread_create(&thread[i], NULL, call_and_stay, NULL);
    for (int i = 0; i < THREADS; i++) pthread_join(thread[i], NULL);
}

int main(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "crowd") == 0) crowd();
    else if (argc > 1 && strcmp(argv[1], "threads") == 0) threads();
    else flood();
    return 0;
}
