//! Runs a command for a stand-in on another of the job's nodes, as sshd would.
//!
//! Each frame is a tag and bytes. The stand-in sends the command and then input, of which an empty
//! frame is the last. The keeper sends output and errors, and last the exit code.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;

use lockstep_wire::frames::{OPENING_TIMEOUT, REQUEST_LIMIT, Reader, within};
use lockstep_wire::{Handshakes, Key, SecureStream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::{Mutex, mpsc, oneshot};

use super::service::Event;

pub(super) const COMMAND: u8 = b'c';
pub(super) const INPUT: u8 = b'i';
pub(super) const OUTPUT: u8 = b'o';
pub(super) const ERRORS: u8 = b'e';
pub(super) const EXIT: u8 = b'x';

/// What ssh exits with when the fault is its own.
pub(super) const OWN_FAILURE: u8 = 255;
pub(super) const CHUNK: usize = 32 << 10;

/// The most connections that have yet to prove that they hold the job's key.
const MOST_STRANGERS: usize = 1024;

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

pub(super) async fn serve(listener: TcpListener, key: Key, events: mpsc::Sender<Event>) {
    let mut handshakes = Handshakes::new(listener, key, MOST_STRANGERS);
    loop {
        // A keeper has no log.
        if let Ok((_, stream)) = handshakes.next().await {
            tokio::spawn(run(stream, events.clone()));
        }
    }
}

async fn run(stream: SecureStream, events: mpsc::Sender<Event>) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let mut reader = Reader::new(reader, REQUEST_LIMIT);
    let [COMMAND, line @ ..] = &within(OPENING_TIMEOUT, reader.bytes()).await?[..] else {
        return Err(ErrorKind::InvalidData.into());
    };
    let (reply, started) = oneshot::channel();
    let request = Event::Session(OsString::from_vec(line.into()), reply);
    events.send(request).await.map_err(io::Error::other)?;
    let (mut child, exit) = match started.await.map_err(io::Error::other)? {
        Ok(started) => started,
        Err(error) => {
            send(&mut writer, ERRORS, format!("lockstep: {error}\n").as_bytes()).await?;
            return send(&mut writer, EXIT, &[OWN_FAILURE]).await;
        }
    };
    let mut input = child.stdin.take().map(ChildStdin::from_std).transpose()?;
    let output = ChildStdout::from_std(child.stdout.take().ok_or(ErrorKind::BrokenPipe)?)?;
    let errors = ChildStderr::from_std(child.stderr.take().ok_or(ErrorKind::BrokenPipe)?)?;

    let writer = Mutex::new(writer);
    let respond = async {
        tokio::try_join!(relay(output, OUTPUT, &writer), relay(errors, ERRORS, &writer))?;
        let code = exit.await.map_or(OWN_FAILURE, |exit| exit.code());
        send(&mut *writer.lock().await, EXIT, &[code]).await
    };
    // It reads until the stand-in has gone: to close with input unread would lose our last words.
    let feed = async {
        while let Ok(frame) = reader.bytes().await {
            let bytes = frame.get(1..).unwrap_or_default();
            if let Some(pipe) = &mut input
                && (bytes.is_empty() || pipe.write_all(bytes).await.is_err())
            {
                input = None;
            }
        }
        Err::<(), _>(ErrorKind::UnexpectedEof.into())
    };
    tokio::try_join!(respond, feed).map(drop)
}

async fn relay(
    mut pipe: impl AsyncRead + Unpin,
    tag: u8,
    writer: &Mutex<impl AsyncWrite + Unpin>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        match pipe.read(&mut buffer).await? {
            0 => return Ok(()),
            length => send(&mut *writer.lock().await, tag, &buffer[..length]).await?,
        }
    }
}
