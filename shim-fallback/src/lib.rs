//! `liblockstep_pmpi.so`: interposes on MPI's functions, and fills the same blocks as the BPF
//! programs.
//!
//! The library links no MPI and includes no MPI header. A wrapper treats every argument as a word,
//! passes them all to the next definition of its own name, and records the call's start and end.
//!
//! Two rules hold throughout:
//!
//! - No frame with a destructor is live across a call into MPI, since an error handler may leave by
//!   `longjmp`, by an exception or on another stack.
//! - If anything fails here, the program keeps running, unobserved.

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
