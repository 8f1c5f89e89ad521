/* Measures what a park costs: a real-time thread on one core stops and continues a process that
 * spins on another, and is woken by it. Both cores have other work, as they do while jobs share. */
#define _GNU_SOURCE
#include "common.h"
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>

enum { ROUNDS = 1000 };
enum { FREEZE, THAW, RESUME, WAKE, WAKE_CPU, LOOK, MIGRATION, COSTS };

static volatile struct shared {
    double call_at, resumed_at;
} *shared;

static void pin(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
}

static int is_child(int cpu, pid_t *pid) {
    if ((*pid = fork()) != 0) return 0;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(cpu);
    return 1;
}

static void note_resumption(int number) { shared->resumed_at = now(); }

static double cpu_time(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
    static double costs[COSTS][ROUNDS];
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct pollfd wakeup = {eventfd(0, 0), POLLIN};
    pid_t rank, other;
    for (int cpu = 0; cpu < 2; cpu++)
        if (is_child(cpu, &other)) {
            sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0});
            for (;;) work(1, 1000);
        }
    if (is_child(1, &rank)) {
        signal(SIGCONT, note_resumption);
        for (;;)
            if (shared->call_at > 0 && now() > shared->call_at) {
                shared->call_at = -now();
                eventfd_write(wakeup.fd, 1);
            }
    }
    pin(0);
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1});
    char text[128];
    snprintf(text, sizeof text, "/proc/%d/schedstat", rank);
    int schedstat = open(text, O_RDONLY);
    for (int round = 0; round < ROUNDS; round++) {
        eventfd_t count;
        double began = cpu_time();
        shared->call_at = now() + 500e-6;
        poll(&wakeup, 1, -1);
        costs[WAKE][round] = now() + shared->call_at;
        eventfd_read(wakeup.fd, &count);
        costs[WAKE_CPU][round] = cpu_time() - began;
        began = now();
        if (pread(schedstat, text, sizeof text, 0) < 0) return 1;
        costs[LOOK][round] = now() - began;
        began = now();
        kill(rank, SIGSTOP);
        costs[FREEZE][round] = now() - began;
        usleep(500);
        began = now();
        kill(rank, SIGCONT);
        costs[THAW][round] = now() - began;
        while (shared->resumed_at < began) usleep(200);
        costs[RESUME][round] = shared->resumed_at - began;
        began = now();
        pin(1);
        pin(0);
        costs[MIGRATION][round] = (now() - began) / 2;
    }
    static const char *names[COSTS] = {"freeze",   "thaw", "resume",   "wake",
                                       "wake_cpu", "look", "migration"};
    for (int cost = 0; cost < COSTS; cost++)
        printf("%s_us=%.2f ", names[cost], median(costs[cost], ROUNDS) * 1e6);
}
