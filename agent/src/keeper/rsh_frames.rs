//! The frames between an rsh agent and the keeper that runs its command.
//!
//! Each frame is a tag and bytes. The rsh agent sends the command and then its input, which ends
//! with an empty frame. The keeper sends output and errors, and lastly the exit code.

use std::io;

use tokio::io::{AsyncWrite, AsyncWriteExt};

pub(super) const COMMAND: u8 = b'c';
pub(super) const INPUT: u8 = b'i';
pub(super) const OUTPUT: u8 = b'o';
pub(super) const ERRORS: u8 = b'e';
pub(super) const EXIT: u8 = b'x';

/// The exit code for a failure of the connection and not of the command, as in ssh.
pub(super) const OWN_FAILURE: u8 = 255;
pub(super) const CHUNK_BYTES: usize = 32 << 10;

pub(super) async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    tag: u8,
    bytes: &[u8],
) -> io::Result<()> {
    stream
        .write_all(&[&(bytes.len() as u32 + 1).to_be_bytes()[..], &[tag], bytes].concat())
        .await?;
    stream.flush().await
}
