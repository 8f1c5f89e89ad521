/* A library to preload into an application. It marks the rank's progress at MPI calls that do not
 * poll, since the number of polls depends on timing.
 *
 * An application's own segments vary too much to show what interrupts them. So in the first half of
 * each period, a rank that reaches such a call does short even pieces of work until that half ends. */
#include "marks.h"

/* The period is in step with no timer of the kernel or of an observer. */
enum { PERIOD_NS = 2718281, ITERATIONS = 1500 };

static void mark_call(void) {
    for (uint64_t time = mark(PROGRESS); time % PERIOD_NS < PERIOD_NS / 2; time = mark(EVEN)) {
        work(time, ITERATIONS);
    }
}

#define MARKED(name, parameters, ...)                                                              \
    int MPI_##name parameters {                                                                    \
        mark_call();                                                                               \
        return PMPI_##name(__VA_ARGS__);                                                           \
    }

typedef MPI_Datatype Type;

MARKED(Send, (const void *out, int n, Type type, int to, int tag, MPI_Comm comm),
       out, n, type, to, tag, comm)
MARKED(Isend, (const void *out, int n, Type type, int to, int tag, MPI_Comm comm, MPI_Request *request),
       out, n, type, to, tag, comm, request)
MARKED(Recv, (void *in, int n, Type type, int from, int tag, MPI_Comm comm, MPI_Status *status),
       in, n, type, from, tag, comm, status)
MARKED(Irecv, (void *in, int n, Type type, int from, int tag, MPI_Comm comm, MPI_Request *request),
       in, n, type, from, tag, comm, request)
MARKED(Sendrecv, (const void *out, int n, Type type, int to, int tag, void *in, int room, Type in_type,
                  int from, int in_tag, MPI_Comm comm, MPI_Status *status),
       out, n, type, to, tag, in, room, in_type, from, in_tag, comm, status)
MARKED(Allreduce, (const void *out, void *in, int n, Type type, MPI_Op op, MPI_Comm comm),
       out, in, n, type, op, comm)
MARKED(Alltoall, (const void *out, int n, Type type, void *in, int room, Type in_type, MPI_Comm comm),
       out, n, type, in, room, in_type, comm)
MARKED(Bcast, (void *data, int n, Type type, int root, MPI_Comm comm), data, n, type, root, comm)
