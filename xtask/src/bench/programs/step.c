/* Two ranks that compute, then wait for each other, step after step. The result depends on every
 * step of both. */
#include "common.h"
#include <getopt.h>

#define USAGE                                                                                      \
    "step --rate ITERATIONS_PER_US --seconds S [--name N] [--step-us US] [--heavy RANK]\n"         \
    "     [--swaps N] [--wait allreduce|small|large|poll] [--hot CALLS] [--threads N]"

enum { SKEW = 5, LARGE_WORDS = 1 << 17 };

struct settings {
    const char *name;
    double rate;
    double seconds; /* Of work, for the busier rank. */
    double step_us; /* Likewise. */
    int heavy;      /* The rank with SKEW times the other's work, or -1. */
    int swaps;      /* How often the other rank becomes the heavy one. */
    int words;      /* In an exchange, or 0 for an allreduce. */
    int polls;      /* Whether an exchange is awaited with MPI_Testall. */
    int hot;        /* How many calls that do not wait each step makes. */
    int threads;    /* That share a rank's work. */
};

static int words_of(const char *wait) {
    if (!strcmp(wait, "small") || !strcmp(wait, "poll")) return 1;
    if (!strcmp(wait, "large")) return LARGE_WORDS;
    if (strcmp(wait, "allreduce")) usage(USAGE);
    return 0;
}

static struct settings parse(int argc, char **argv) {
    static const struct option options[] = {
        {"name", 1, 0, 'n'},  {"rate", 1, 0, 'r'},  {"seconds", 1, 0, 's'}, {"step-us", 1, 0, 'u'},
        {"heavy", 1, 0, 'h'}, {"swaps", 1, 0, 'x'}, {"wait", 1, 0, 'w'},    {"hot", 1, 0, 'c'},
        {"threads", 1, 0, 't'}, {0},
    };
    struct settings settings = {.name = "job", .step_us = 50, .heavy = -1, .threads = 1};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'n': settings.name = optarg; break;
        case 'r': settings.rate = atof(optarg); break;
        case 's': settings.seconds = atof(optarg); break;
        case 'u': settings.step_us = atof(optarg); break;
        case 'h': settings.heavy = atoi(optarg); break;
        case 'x': settings.swaps = atoi(optarg); break;
        case 'c': settings.hot = atoi(optarg); break;
        case 't': settings.threads = atoi(optarg); break;
        case 'w':
            settings.words = words_of(optarg);
            settings.polls = !strcmp(optarg, "poll");
            break;
        default: usage(USAGE);
        }
    }
    if (settings.rate <= 0 || settings.seconds <= 0 || settings.step_us <= 0) usage(USAGE);
    return settings;
}

static uint64_t combine(uint64_t mine, int peer, int words, int polls) {
    static uint64_t out[LARGE_WORDS], in[LARGE_WORDS];
    if (words == 0) {
        MPI_Allreduce(&mine, in, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        return in[0];
    }
    MPI_Request requests[2];
    MPI_Status statuses[2];
    out[words - 1] = mine;
    MPI_Irecv(in, words, MPI_UINT64_T, peer, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(out, words, MPI_UINT64_T, peer, 0, MPI_COMM_WORLD, &requests[1]);
    for (int is_done = !polls; !is_done;) MPI_Testall(2, requests, &is_done, statuses);
    if (!polls) MPI_Waitall(2, requests, statuses);
    return mine + in[words - 1];
}

static uint64_t compute(uint64_t state, long iterations, int threads) {
    if (threads == 1) return work(state, iterations);
    uint64_t sum = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : sum)
    for (int share = 0; share < threads; share++) sum += work(state + share, iterations / threads);
    return sum;
}

int main(int argc, char **argv) {
    struct settings settings = parse(argc, argv);
    int rank = start_mpi();
    long steps = settings.seconds * 1e6 / settings.step_us;
    long iterations = settings.step_us * settings.rate;
    uint64_t state = 1;
    for (long step = 0; step < steps; step++) {
        int heavy = (settings.heavy + step * (settings.swaps + 1) / steps) % 2;
        int is_light = settings.heavy >= 0 && rank != heavy;
        state = compute(state + rank, is_light ? iterations / SKEW : iterations, settings.threads);
        for (int call = 0; call < settings.hot; call++)
            MPI_Send(NULL, 0, MPI_BYTE, MPI_PROC_NULL, 0, MPI_COMM_WORLD);
        state = combine(state, 1 - rank, settings.words, settings.polls);
    }
    if (rank == 0) printf("result_%s=%016llx\n", settings.name, (unsigned long long)state);
    MPI_Finalize();
}
