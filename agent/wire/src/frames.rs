//! Messages on a stream: a length in four bytes, high byte first, and that much JSON.

use std::io::{self, ErrorKind};
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec, LengthDelimitedCodecError};

/// The most bytes in a request, or in any message from a peer that a user controls.
pub const REQUEST_LIMIT: usize = 4 << 20;
/// The most bytes in a message from a daemon.
pub const DAEMON_LIMIT: usize = 1 << 30;
/// How long a new connection may take to send its first message.
pub const OPENING_TIMEOUT: Duration = Duration::from_secs(5);
/// A daemon that sends nothing for this long is assumed to be gone.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

/// Reads messages.
pub struct Reader<R>(FramedRead<R, LengthDelimitedCodec>);

impl<R: AsyncRead + Unpin> Reader<R> {
    /// A message longer than `limit` is refused from its length prefix, before it is read.
    pub fn new(stream: R, limit: usize) -> Self {
        Self(LengthDelimitedCodec::builder().max_frame_length(limit).new_read(stream))
    }

    /// Changes the limit, such as when the peer turns out to be a daemon.
    pub fn set_limit(&mut self, limit: usize) {
        self.0.decoder_mut().set_max_frame_length(limit);
    }

    /// The next frame's bytes. Nothing is lost if the future is dropped.
    pub async fn bytes(&mut self) -> io::Result<BytesMut> {
        let closed = || io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed");
        let limit = self.0.decoder().max_frame_length();
        self.0.next().await.ok_or_else(closed)?.map_err(|error| {
            match error.get_ref().is_some_and(|cause| cause.is::<LengthDelimitedCodecError>()) {
                true => invalid(format!("the message is longer than {limit} bytes")),
                false => error,
            }
        })
    }

    /// The next message. Nothing is lost if the future is dropped.
    pub async fn next<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        decode(&self.bytes().await?)
    }

    /// The next message, unless it takes longer than `timeout`.
    pub async fn within<T: DeserializeOwned>(&mut self, timeout: Duration) -> io::Result<T> {
        within(timeout, self.next()).await
    }
}

/// Gives up on `work` after `timeout`.
pub async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let late = |_| io::Error::new(ErrorKind::TimedOut, format!("no answer within {timeout:?}"));
    tokio::time::timeout(timeout, work).await.map_err(late)?
}

fn invalid(reason: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

/// Decodes the bytes of one frame.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| invalid(format!("the message is malformed: {error}")))
}

/// Encodes a message as a frame, length prefix included.
pub fn encode(message: &impl Serialize) -> io::Result<Bytes> {
    let mut frame = vec![0; 4];
    serde_json::to_writer(&mut frame, message)?;
    let length = frame.len() - 4;
    if length > DAEMON_LIMIT {
        return Err(invalid(format!("a message of {length} bytes is too long to send")));
    }
    (&mut frame[..4]).put_u32(length as u32);
    Ok(frame.into())
}

/// Writes one message.
pub async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    stream.write_all(&encode(message)?).await?;
    stream.flush().await
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(bytes: &[u8]) -> Result<Vec<u8>, String> {
        Reader::new(bytes, 16).next().await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_frame_is_a_length_and_json() {
        assert_eq!(encode(&[1, 2]).unwrap(), &b"\0\0\0\x05[1,2]"[..]);
        assert_eq!(read(b"\0\0\0\x05[1,2]").await, Ok(vec![1, 2]));
    }

    #[tokio::test]
    async fn bad_frames_say_what_is_wrong() {
        assert_eq!(read(b"\0\0\0\x11").await.unwrap_err(), "the message is longer than 16 bytes");
        assert!(read(b"\0\0\0\x01[").await.unwrap_err().starts_with("the message is malformed"));
        assert_eq!(read(b"").await.unwrap_err(), "the connection was closed");
    }
}
