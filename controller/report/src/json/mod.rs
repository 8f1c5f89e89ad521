//! The report as JSON, the only format that can be read back.

mod read;
mod schema;
#[cfg(test)]
mod tests;

pub use schema::SCHEMA;
