/* Starts /bin/true, or maps a file as code, again and again, and prints the rate over SECONDS after
 * a warm-up. It does not use MPI, so that an agent has no job to observe. */
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PROGRAM "/bin/true"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int run_program(void) {
    char *arguments[] = {PROGRAM, NULL};
    pid_t child;
    return !posix_spawn(&child, PROGRAM, NULL, NULL, arguments, arguments + 1) &&
           waitpid(child, NULL, 0) == child;
}

static int map_code(void) {
    static int file;
    if (!file) file = open(PROGRAM, O_RDONLY);
    void *code = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    return code != MAP_FAILED && !munmap(code, 4096);
}

static double rate(int (*action)(void), double seconds) {
    double start = now(), count = 0;
    for (; now() < start + seconds; count++) {
        if (!action()) perror(PROGRAM), exit(1);
    }
    return count / (now() - start);
}

int main(int argc, char **argv) {
    if (argc != 4) return fputs("usage: storm exec|mmap WARM_UP_SECONDS SECONDS\n", stderr), 2;
    int (*action)(void) = strcmp(argv[1], "mmap") ? run_program : map_code;
    rate(action, atof(argv[2]));
    printf("%f\n", rate(action, atof(argv[3])));
}
