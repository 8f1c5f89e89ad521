! Two ranks make known calls through mpif.h, or through mpi_f08 if F08 is defined.
! See ledger.h for the file that each writes.
program exchange
#ifdef F08
  use mpi_f08
  implicit none
  type(MPI_Request) :: request, halo(2)
  type(MPI_Datatype) :: pair
  type(MPI_Status) :: status
#else
  implicit none
  include 'mpif.h'
  integer :: request, halo(2), pair, status(MPI_STATUS_SIZE)
#endif
  integer, parameter :: rounds = 12
  integer :: rank, round, error, unit, sent(5), received(5), gathered(2)
  double precision :: sums(3)
  character(len=256) :: job, path

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  do round = 1, rounds
    sent = rank + round
    call MPI_Irecv(received, 5, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, request, error)
    call MPI_Send(sent, 5, MPI_INTEGER, 1 - rank, 0, MPI_COMM_WORLD, error)
    call MPI_Wait(request, status, error)
    sums = 1
    call MPI_Allreduce(MPI_IN_PLACE, sums, 3, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
    if (any(received /= 1 - rank + round) .or. any(sums /= 2)) error stop 99
  end do
  call MPI_Ssend(sent, 5, MPI_INTEGER, MPI_PROC_NULL, 0, MPI_COMM_WORLD, error)

  call MPI_Type_contiguous(2, MPI_INTEGER, pair, error)
  call MPI_Type_commit(pair, error)
  call MPI_Recv_init(received, 2, pair, 1 - rank, 1, MPI_COMM_WORLD, halo(1), error)
  call MPI_Send_init(sent, 2, pair, 1 - rank, 1, MPI_COMM_WORLD, halo(2), error)
  do round = 1, rounds
    call MPI_Startall(2, halo, error)
    call MPI_Waitall(2, halo, MPI_STATUSES_IGNORE, error)
  end do
  call MPI_Request_free(halo(1), error)
  call MPI_Request_free(halo(2), error)
  call MPI_Type_free(pair, error)

  gathered = rank
  call MPI_Allgather(MPI_IN_PLACE, 77, MPI_INTEGER, gathered, 1, MPI_INTEGER, MPI_COMM_WORLD, error)
  if (any(gathered /= [0, 1])) error stop 99
  call MPI_Barrier(MPI_COMM_WORLD, error)

  call get_environment_variable('JOB', job)
  write (path, '(a, ".", i0, ".ledger")') trim(job), rank
  open (newunit=unit, file=path)
  write (unit, '("call MPI_Irecv ", i0, " -")') rounds
  write (unit, '("call MPI_Send ", i0, 1x, i0)') rounds, rounds * 5 * 4
  write (unit, '("call MPI_Wait ", i0, " -")') rounds
  write (unit, '("call MPI_Allreduce ", i0, 1x, i0)') rounds, rounds * 3 * 8
  write (unit, '("call MPI_Ssend 1 0")')
  write (unit, '("call MPI_Recv_init 1 -")')
  write (unit, '("call MPI_Send_init 1 -")')
  write (unit, '("call MPI_Startall ", i0, 1x, i0)') rounds, rounds * 4 * 4
  write (unit, '("call MPI_Waitall ", i0, " -")') rounds
  write (unit, '("call MPI_Request_free 2 -")')
  write (unit, '("call MPI_Allgather 1 -")')
  write (unit, '("call MPI_Barrier 1 -")')
  close (unit)
  call MPI_Finalize(error)
end program
