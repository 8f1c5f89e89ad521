/* A small stand-in for an MPI library. `cargo xtask fuzz` compiles it into a seed. */
extern int MPI_Recv(int);
int ompi_mpi_comm_world, ompi_mpi_byte;
int PMPI_Init(int *count) { return count ? *count : 0; }
int PMPI_Finalize(void) { return MPI_Recv(0); }
int PMPI_Send(int kind) {
    switch (kind) {
    case 0: return MPI_Recv(7) + 1;
    case 1: return PMPI_Finalize();
    case 2: return ompi_mpi_byte;
    case 3: return MPI_Recv(ompi_mpi_comm_world) * 3;
    case 4: return 9;
    }
    return -1;
}
int MPI_Init(int *) __attribute__((weak, alias("PMPI_Init")));
int MPI_Send(int) __attribute__((weak, alias("PMPI_Send")));
