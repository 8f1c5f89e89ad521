//! Reads and checks the user's input: the commands file, the node file and the program.

pub mod arguments;
pub mod commands;
pub mod commands_file;
pub mod demands;
pub mod nodefile;
pub mod program;
