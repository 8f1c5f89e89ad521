/* Uses MPI through a session alone, and so never calls MPI_Init or MPI_Finalize. */
#include "ledger.h"

int main(void) {
    MPI_Session session;
    MPI_Group group;
    MPI_Comm all;
    alarm(1800);
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
    ledger.started_at = now();
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
    CALL(Comm_create_from_group, NO_BYTES, group, "all", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &all);
    MPI_Comm_rank(all, &rank);
    for (int round = 0, sum; round < 5; round++) CALL(Allreduce, sizeof rank, &rank, &sum, 1, MPI_INT, MPI_SUM, all);
    MPI_Group_free(&group);
    CALL(Comm_free, NO_BYTES, &all);
    CALL(Session_finalize, NO_BYTES, &session);
    write_ledger("ledger");
    return 0;
}
