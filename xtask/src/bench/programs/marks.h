/* Records a rank's progress, for `overhead/marks.rs` to read while the job runs.
 *
 * The time from one call of mark() to the next is a segment. Segments go into a ring in the file
 * $MARKS/RANK, which the benchmark has made. */
#include "common.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/param.h>

enum { RING_SEGMENTS = 1 << 21, PLANT_PERIOD_NS = 2000000, LONG_SEGMENT_NS = 30000 };

/* Bits of a segment's kind. All EVEN segments do the same work. A PROGRESS one advances the job. */
enum { EVEN = 1, PROGRESS = 2 };

static struct marks {
    uint64_t written;
    /* The benchmark sets this to plant a known cost: so many nanoseconds in each PLANT_PERIOD_NS. */
    volatile uint64_t planted_ns;
    struct segment { uint32_t kind, ns, off_cpu_ns; } ring[RING_SEGMENTS];
} *marks;

static inline uint64_t read_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static inline uint64_t now_ns(void) { return read_ns(CLOCK_MONOTONIC); }

/* For how long the thread has had no CPU since the last call. This takes a system call. */
static uint64_t new_off_cpu_ns(uint64_t time) {
    static uint64_t counted;
    uint64_t total = time - read_ns(CLOCK_THREAD_CPUTIME_ID), more = total > counted ? total - counted : 0;
    counted += more;
    return more;
}

static void map_marks(void) {
    int rank;
    char path[4096];
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (!getenv("MARKS")) usage("set MARKS to the directory of the ranks' files");
    snprintf(path, sizeof path, "%s/%d", getenv("MARKS"), rank);
    marks = mmap(NULL, sizeof *marks, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                 open(path, O_RDWR), 0);
    if (marks == MAP_FAILED) perror(path), exit(1);
}

/* Ends a segment of this kind, and returns the time. */
static inline uint64_t mark(uint32_t kind) {
    static uint64_t last_time;
    if (!marks) map_marks(), new_off_cpu_ns(last_time = now_ns());
    uint64_t time = now_ns();

    /* The planted cost goes into the segment in which it fell due, as an interrupt's would. */
    uint64_t periods = time / PLANT_PERIOD_NS - last_time / PLANT_PERIOD_NS;
    for (uint64_t until = time + periods * marks->planted_ns; time < until;) time = now_ns();

    uint64_t ns = time - last_time, off_cpu_ns = ns > LONG_SEGMENT_NS ? new_off_cpu_ns(time) : 0;
    marks->ring[marks->written % RING_SEGMENTS] =
        (struct segment){kind, MIN(ns, UINT32_MAX), MIN(off_cpu_ns, UINT32_MAX)};
    __atomic_store_n(&marks->written, marks->written + 1, __ATOMIC_RELEASE);
    return last_time = time;
}
