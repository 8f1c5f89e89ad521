//! The report as JSON: the only format that can be read back.

pub mod read;
