/* A rank's own record of its MPI calls, which the tests compare with Lockstep's.
 *
 * Each rank writes the file $JOB.RANK.ledger, with lines of two kinds:
 *
 *     call MPI_Send 10 400    count and bytes; "-" for no bytes
 *     fact wall_s 1.25        a number that the rank measured or computed
 */
#pragma once

#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define NO_BYTES (-1LL)

/* CALL(Send, 8, buffer, ...) records one MPI_Send of 8 bytes, and makes it. */
#define CALL(name, bytes, ...) \
    (book("MPI_" #name, bytes), enter_mpi(), MPI_##name(__VA_ARGS__), leave_mpi())

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(99)))

struct entry {
    const char *name;
    long long count, bytes;
};

static int rank, size;

static struct {
    struct entry entries[128];
    char facts[1024];
    int threads_inside;
    double started_at, entered_at, mpi_s;
} ledger;
static pthread_mutex_t ledger_lock = PTHREAD_MUTEX_INITIALIZER;

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline struct entry *entry_of(const char *name) {
    struct entry *entry = ledger.entries;
    while (entry->name && strcmp(entry->name, name)) entry++;
    entry->name = name;
    return entry;
}

static inline void book(const char *name, long long bytes) {
    pthread_mutex_lock(&ledger_lock);
    struct entry *entry = entry_of(name);
    entry->count++;
    entry->bytes = bytes == NO_BYTES || entry->bytes == NO_BYTES ? NO_BYTES : entry->bytes + bytes;
    pthread_mutex_unlock(&ledger_lock);
}

static inline void enter_mpi(void) {
    pthread_mutex_lock(&ledger_lock);
    if (ledger.threads_inside++ == 0) ledger.entered_at = now();
    pthread_mutex_unlock(&ledger_lock);
}

static inline void leave_mpi(void) {
    pthread_mutex_lock(&ledger_lock);
    if (--ledger.threads_inside == 0) ledger.mpi_s += now() - ledger.entered_at;
    pthread_mutex_unlock(&ledger_lock);
}

static inline void fact(const char *name, double value) {
    size_t used = strlen(ledger.facts);
    snprintf(ledger.facts + used, sizeof ledger.facts - used, "fact %s %.17g\n", name, value);
}

static inline const char *job_name(void) { return getenv("JOB") ? getenv("JOB") : "job"; }

/* Writes the ledger to a draft and renames it, so that the file appears atomically. */
static inline void write_ledger(const char *suffix) {
    char draft[256], path[256];
    snprintf(draft, sizeof draft, "%s.%d.draft", job_name(), rank);
    snprintf(path, sizeof path, "%s.%d.%s", job_name(), rank, suffix);
    FILE *file = fopen(draft, "w");
    REQUIRE(file);
    for (struct entry *entry = ledger.entries; entry->name; entry++) {
        fprintf(file, "call %s %lld ", entry->name, entry->count);
        if (entry->bytes == NO_BYTES) fputs("-\n", file);
        else fprintf(file, "%lld\n", entry->bytes);
    }
    fprintf(file, "%sfact pid %d\n", ledger.facts, getpid());
    fprintf(file, "fact wall_s %f\nfact mpi_s %f\n", now() - ledger.started_at, ledger.mpi_s);
    REQUIRE(fclose(file) == 0 && rename(draft, path) == 0);
}

/* Whether the test has made the file $JOB.go. */
static inline int released(void) {
    char path[256];
    snprintf(path, sizeof path, "%s.go", job_name());
    return access(path, F_OK) == 0;
}

/* Writes $JOB.RANK.ready, then calls only MPI_Bcast, at a slow pace, until the test releases the job. */
static inline void pause_for_test(void) {
    write_ledger("ready");
    for (int go = 0; !go;) {
        if (rank == size - 1) {
            usleep(20000);
            go = released();
        }
        CALL(Bcast, sizeof go, &go, 1, MPI_INT, size - 1, WORLD);
    }
}

static inline int has_argument(char **argv, const char *word) {
    while (*++argv)
        if (!strcmp(*argv, word)) return 1;
    return 0;
}

static inline void begin(int thread_level) {
    alarm(1800); /* No rank spins for ever, even if the test that started it is killed. */
    int provided = MPI_THREAD_SINGLE;
    if (thread_level == MPI_THREAD_SINGLE) MPI_Init(NULL, NULL);
    else MPI_Init_thread(NULL, NULL, thread_level, &provided);
    ledger.started_at = now();
    REQUIRE(provided >= thread_level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
}

static inline int end(void) {
    write_ledger("ledger");
    return MPI_Finalize();
}
