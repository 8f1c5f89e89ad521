// Leaves MPI calls from a callback, without returning. A uretprobe's rewritten return address would
// crash this.
//
//   longjmp | throw | ucontext   how to leave; only ucontext comes back to finish the call
//   handler | reduction          from an error handler, or from a user's reduction
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include "ledger.h"

#include <csetjmp>
#include <ucontext.h>

namespace {

struct Escape {};

void (*leave)();
void (*call_mpi)();
int escapes;
MPI_Op leaving_op;
std::jmp_buf landing;
ucontext_t main_context, coroutine;

void on_error(MPI_Comm *, int *, ...) { escapes++, leave(); }
void on_reduce(void *, void *, int *, MPI_Datatype *) { escapes++, leave(); }

void send_to_missing_rank() { CALL(Ssend, sizeof rank, &rank, 1, MPI_INT, size + 5, 0, WORLD); }

// The root runs the callback when it has the other rank's part, so nobody is left waiting.
void reduce() {
    int result;
    CALL(Reduce, sizeof rank, &rank, &result, 1, MPI_INT, leaving_op, 0, WORLD);
}

void ordinary_calls() {
    int one = 1, sum;
    CALL(Allreduce, sizeof one, &one, &sum, 1, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(sum == size);
    CALL(Barrier, NO_BYTES, WORLD);
}

void by_longjmp() {
    leave = [] { std::longjmp(landing, 1); };
    if (!setjmp(landing)) call_mpi();
    ordinary_calls();
}

void by_throw() {
    leave = [] { throw Escape(); };
    try {
        call_mpi();
    } catch (Escape) {
    }
    ordinary_calls();
}

void by_ucontext() {
    static char stack[1 << 20];
    leave = [] { swapcontext(&coroutine, &main_context); };
    getcontext(&coroutine);
    coroutine.uc_stack.ss_sp = stack;
    coroutine.uc_stack.ss_size = sizeof stack;
    coroutine.uc_link = &main_context;
    makecontext(&coroutine, call_mpi, 0);
    int before = escapes;
    swapcontext(&main_context, &coroutine);
    ordinary_calls();
    if (escapes > before) swapcontext(&main_context, &coroutine);
}

}  // namespace

int main(int, char **argv) {
    begin(MPI_THREAD_SINGLE);
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(on_error, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Op_create(on_reduce, 1, &leaving_op);
    call_mpi = has_argument(argv, "handler") ? send_to_missing_rank : reduce;
    auto round = has_argument(argv, "longjmp") ? by_longjmp : has_argument(argv, "throw") ? by_throw : by_ucontext;
    for (int i = 0; i < 10; i++) round();
    fact("escapes", escapes);
    return end();
}
