//! Runs a command for an rsh agent on another of the job's nodes, as sshd would.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;

use lockstep_wire::frames::{OPENING_TIMEOUT, REQUEST_LIMIT, Reader, within};
use lockstep_wire::{Handshakes, Key, SecureStream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::{Mutex, mpsc, oneshot};

use super::event::KeeperEvent;
use super::rsh_frames::{CHUNK_BYTES, COMMAND, ERRORS, EXIT, OUTPUT, OWN_FAILURE, send};

/// The most connections that have yet to prove that they hold the job's key.
const MAX_HANDSHAKES: usize = 1024;

pub(super) async fn serve(listener: TcpListener, key: Key, events: mpsc::Sender<KeeperEvent>) {
    let mut handshakes = Handshakes::new(listener, key, MAX_HANDSHAKES);
    loop {
        // A failed handshake is dropped silently, since a keeper has no log.
        if let Ok((_, stream)) = handshakes.next().await {
            tokio::spawn(run(stream, events.clone()));
        }
    }
}

async fn run(stream: SecureStream, events: mpsc::Sender<KeeperEvent>) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let mut reader = Reader::new(reader, REQUEST_LIMIT);
    let [COMMAND, line @ ..] = &within(OPENING_TIMEOUT, reader.bytes()).await?[..] else {
        return Err(ErrorKind::InvalidData.into());
    };
    let (reply, started) = oneshot::channel();
    let event = KeeperEvent::Session(OsString::from_vec(line.into()), reply);
    events.send(event).await.map_err(io::Error::other)?;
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
    // Keep reading until the rsh agent disconnects. Closing a socket that has unread input resets
    // the connection, and the last output and the exit code could be lost.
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
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        match pipe.read(&mut buffer).await? {
            0 => return Ok(()),
            length => send(&mut *writer.lock().await, tag, &buffer[..length]).await?,
        }
    }
}
