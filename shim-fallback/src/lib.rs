//! `liblockstep_pmpi.so`: fills the same blocks as the BPF programs, by standing in front of MPI.
//!
//! It links no MPI library and includes no MPI header. A wrapper treats every argument as a word,
//! passes them all to the next definition of its own name, and records the call on either side.
//!
//! Two rules hold throughout. No frame with a destructor is live across a call into MPI, since an
//! error handler may leave by `longjmp`, by an exception or on another stack. And whatever goes
//! wrong here, the program runs on unobserved.

mod agent;
mod call;
mod clock;
mod entry;
mod errno;
mod lifecycle;
mod loader;
mod nesting;
mod next;
mod peers;
mod rank;
mod requests;
mod seccomp;
mod sizes;
mod thread;
mod withdraw;
mod wrappers;
