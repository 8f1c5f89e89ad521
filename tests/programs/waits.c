/* Two ranks that wait for each other in a chosen way, round after round until the test releases
 * them. One has most of the work. Every round must give the same result.
 *
 *   waits PATTERN [mirrored] [once]
 *
 *   PATTERN    a name from `patterns`, threads, random=SEED, tight or asleep
 *   mirrored   rank 1 has most of the work, and not rank 0
 *   once       make one round, and not at least MIN_ROUNDS
 */
#include "ledger.h"
#include <signal.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { MIN_ROUNDS = 4, STEPS = 16, WORK = 3000000, SKEW = 10, LARGE = 1 << 17 };

/* What one thread carries from step to step. It depends on `heavy`, and never on the rank. */
struct lane {
    MPI_Comm comm;
    unsigned state;
    int work, words;
    unsigned out[LARGE], in[LARGE];
};

static int heavy, peer;
static MPI_Comm own_comm, reversed_comm;
static MPI_Win window;
static unsigned exposed[LARGE];

static unsigned stir(unsigned value) { return (value ^ value >> 13) * 1664525 + 1013904223; }

/* Does one of `parts` equal parts of a step's work, outside MPI. */
static void compute(struct lane *lane, int parts) {
    unsigned state = lane->state;
    for (int i = lane->work / parts / (heavy ? 1 : SKEW); i > 0; i--) state = stir(state);
    lane->state = state;
}

static unsigned *fill(struct lane *lane) {
    for (int i = 0; i < lane->words; i++) lane->out[i] = lane->state + i;
    return lane->out;
}

static void absorb(struct lane *lane) {
    for (int i = 0; i < lane->words; i++) lane->state = lane->state * 31 + lane->in[i];
}

static void sum_over(struct lane *lane, MPI_Comm comm) {
    MPI_Allreduce(MPI_IN_PLACE, &lane->state, 1, MPI_UNSIGNED, MPI_SUM, comm);
}

static void allreduce(struct lane *lane) {
    compute(lane, 1);
    sum_over(lane, lane->comm);
}

static void exchange(struct lane *lane) {
    compute(lane, 1);
    MPI_Sendrecv(fill(lane), lane->words, MPI_UNSIGNED, peer, 0, lane->in, lane->words,
                 MPI_UNSIGNED, peer, 0, lane->comm, MPI_STATUS_IGNORE);
    absorb(lane);
}

/* The rank that waits must run for either message to move. */
static void rendezvous(struct lane *lane) {
    compute(lane, 2);
    if (heavy) {
        MPI_Request request;
        MPI_Recv(lane->in, lane->words, MPI_UNSIGNED, peer, 0, lane->comm, MPI_STATUS_IGNORE);
        MPI_Issend(fill(lane), lane->words, MPI_UNSIGNED, peer, 0, lane->comm, &request);
        compute(lane, 2);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    } else {
        MPI_Ssend(fill(lane), lane->words, MPI_UNSIGNED, peer, 0, lane->comm);
        MPI_Recv(lane->in, lane->words, MPI_UNSIGNED, peer, 0, lane->comm, MPI_STATUS_IGNORE);
    }
    absorb(lane);
}

/* The target sits in a barrier, which the origin reaches only once the target has served it. */
static void one_sided(struct lane *lane) {
    compute(lane, 2);
    if (heavy) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, peer, 0, window);
        MPI_Put(fill(lane), lane->words, MPI_UNSIGNED, peer, 0, lane->words, MPI_UNSIGNED, window);
        MPI_Win_flush(peer, window);
        MPI_Get(lane->in, lane->words, MPI_UNSIGNED, peer, 0, lane->words, MPI_UNSIGNED, window);
        MPI_Win_unlock(peer, window);
        absorb(lane);
        compute(lane, 2);
    }
    MPI_Barrier(lane->comm);
}

/* One rank waits, while the other works and then polls until both have done their part. */
static void nonblocking(struct lane *lane) {
    MPI_Request request;
    compute(lane, 2);
    MPI_Iallreduce(fill(lane), lane->in, lane->words, MPI_UNSIGNED, MPI_SUM, lane->comm, &request);
    for (int done = !heavy; !done; usleep(1000)) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    absorb(lane);
    compute(lane, 2);
}

/* Both ranks are in MPI_Allreduce at once, but not in the same one. */
static void subcommunicators(struct lane *lane) {
    compute(lane, 2);
    sum_over(lane, own_comm);
    compute(lane, 2);
    sum_over(lane, reversed_comm);
}

static void broadcast(struct lane *lane) {
    compute(lane, 1);
    memcpy(lane->in, fill(lane), lane->words * sizeof *lane->in);
    MPI_Bcast(lane->in, lane->words, MPI_UNSIGNED, heavy ? rank : peer, lane->comm);
    absorb(lane);
}

static void polling(struct lane *lane) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    compute(lane, 1);
    MPI_Irecv(lane->in, lane->words, MPI_UNSIGNED, peer, 0, lane->comm, &requests[0]);
    MPI_Isend(fill(lane), lane->words, MPI_UNSIGNED, peer, 0, lane->comm, &requests[1]);
    for (int done = 0; !done;) MPI_Testall(2, requests, &done, statuses);
    absorb(lane);
}

/* One function is called too often to keep its probe, and the wait is in another. */
static void hot(struct lane *lane) {
    for (int i = 0; i < 2000; i++) MPI_Send(NULL, 0, MPI_BYTE, MPI_PROC_NULL, 0, lane->comm);
    allreduce(lane);
}

static const struct {
    const char *name;
    void (*step)(struct lane *);
} patterns[] = {
    {"allreduce", allreduce}, {"exchange", exchange},       {"rendezvous", rendezvous},
    {"one_sided", one_sided}, {"nonblocking", nonblocking}, {"subcommunicators", subcommunicators},
    {"broadcast", broadcast}, {"polling", polling},         {"hot", hot},
};

static void *allreduces(void *lane) {
    for (int step = 0; step < STEPS; step++) allreduce(lane);
    return NULL;
}

static void threads(struct lane *lane) {
    static struct lane second = {.work = WORK / 3};
    pthread_t thread;
    second.state = lane->state + 1;
    second.comm = reversed_comm;
    REQUIRE(pthread_create(&thread, NULL, allreduces, &second) == 0);
    allreduces(lane);
    REQUIRE(pthread_join(thread, NULL) == 0);
    lane->state += second.state;
}

/* Any pattern but the last, whose calls would make the whole job hot. */
static void random_steps(struct lane *lane, unsigned seed) {
    for (int step = 0; step < STEPS; step++) {
        lane->words = LARGE >> rand_r(&seed) % 18;
        lane->work = WORK / 2 + rand_r(&seed) % WORK;
        patterns[rand_r(&seed) % (COUNT(patterns) - 1)].step(lane);
    }
}

static unsigned one_round(const char *pattern) {
    static struct lane lane;
    lane.comm = WORLD, lane.state = heavy, lane.work = WORK, lane.words = LARGE;
    unsigned seed, known = 0;
    if (sscanf(pattern, "random=%u", &seed) == 1) {
        random_steps(&lane, seed);
    } else if (!strcmp(pattern, "threads")) {
        threads(&lane);
    } else if (!strcmp(pattern, "tight")) {
        lane.work = 0;
        allreduces(&lane);
    } else if (!strcmp(pattern, "asleep")) {
        while (!released()) usleep(50000);
    } else {
        while (strcmp(patterns[known].name, pattern)) REQUIRE(++known < COUNT(patterns));
        for (int step = 0; step < STEPS; step++) patterns[known].step(&lane);
    }
    sum_over(&lane, WORLD);
    return lane.state;
}

/* Lockstep warns of a freeze only a process that has a handler for the signal. */
static void take_notice(int number) {}

int main(int argc, char **argv) {
    signal(SIGUSR2, take_notice);
    REQUIRE(argc > 1);
    const char *pattern = argv[1];
    begin(strcmp(pattern, "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE);
    heavy = rank == has_argument(argv, "mirrored");
    peer = 1 - rank;
    MPI_Comm_split(WORLD, rank, 0, &own_comm);
    MPI_Comm_split(WORLD, 0, peer, &reversed_comm);
    MPI_Win_create(exposed, sizeof exposed, sizeof *exposed, MPI_INFO_NULL, WORLD, &window);
    write_ledger("ready");

    unsigned result = one_round(pattern);
    for (int round = 1, stop = has_argument(argv, "once"); !stop; round++) {
        REQUIRE(one_round(pattern) == result);
        stop = round + 1 >= MIN_ROUNDS && released();
        MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_LAND, WORLD);
    }
    fact("result", result);
    MPI_Win_free(&window);
    return end();
}
