//! The output directory and the files in it, from which a later run resumes.

pub mod directory;
pub mod journal;
pub mod provenance;
pub mod summary;
pub mod timeline;
