//! Text from users and for them.
//!
//! In: their files ([`read`]), and the times and sizes that they type ([`units`]).
//! Out: [`figures`], [`table`]s and [`shell`] words, printed through [`terminal`].

pub mod figures;
mod input;
pub mod shell;
pub mod table;
pub mod terminal;
pub mod units;

pub use input::{
    CONFIGURATION_LIMIT, InputError, decode, decode_any, lines, quote, read, read_bytes, read_from,
    strict, transcode,
};
pub use terminal::printable;
