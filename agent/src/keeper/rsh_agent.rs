//! The rsh agent, which a launcher runs in place of ssh to start a command on another node.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use lockstep_wire::frames::{self, REQUEST_LIMIT, Reader};
use lockstep_wire::{Key, socket};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::environment::{RSH_AGENT_NAME, RSH_AGENT_VARIABLE};
use super::messages::{KeeperCall, SOCKET, Ticket};
use super::rsh_frames::{CHUNK_BYTES, COMMAND, ERRORS, EXIT, INPUT, OUTPUT, OWN_FAILURE, send};

/// The rsh agent's `main`. It takes ssh's arguments: options, which it ignores, then a node and a
/// shell line.
pub fn rsh_agent(arguments: impl Iterator<Item = OsString>) -> ExitCode {
    let run = || {
        let (node, line) =
            parse(arguments).ok_or_else(|| io::Error::other("expected NODE COMMAND..."))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { exchange(ticket(node).await?, &line).await })
    };
    ExitCode::from(run().unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "{RSH_AGENT_NAME}: {error}");
        OWN_FAILURE
    }))
}

fn parse(mut arguments: impl Iterator<Item = OsString>) -> Option<(String, OsString)> {
    let node = loop {
        match arguments.next()?.into_string().ok()?.as_str() {
            "-l" | "-o" | "-p" => drop(arguments.next()),
            option if option.starts_with('-') => {}
            node => break node.to_owned(),
        }
    };
    let words: Vec<OsString> = arguments.collect();
    (!words.is_empty()).then(|| (node, words.join(" ".as_ref())))
}

async fn ticket(node: String) -> io::Result<Ticket> {
    let outside = || io::Error::other("this works only inside a running job");
    let own = PathBuf::from(std::env::var_os(RSH_AGENT_VARIABLE).ok_or_else(outside)?);
    let mut keeper = socket::connect_async(&own.with_file_name(SOCKET)).map_err(|_| outside())?;
    // The send can fail because a keeper refuses other users before reading. Its reply says why.
    let _ = frames::send(&mut keeper, &KeeperCall::Ticket(node)).await;
    Reader::new(keeper, REQUEST_LIMIT).next::<Result<_, String>>().await?.map_err(io::Error::other)
}

async fn exchange(Ticket { address, key }: Ticket, line: &OsString) -> io::Result<u8> {
    let unreachable = |error| io::Error::other(format!("cannot reach {address}: {error}"));
    let stream = TcpStream::connect(address).await.map_err(unreachable)?;
    let (reader, mut writer) =
        tokio::io::split(Key::parse(&key)?.connect(stream).await.map_err(unreachable)?);
    send(&mut writer, COMMAND, line.as_encoded_bytes()).await?;

    let (chunks, mut input) = mpsc::channel(1);
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer)
            && chunks.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    })?;
    tokio::spawn(async move {
        while let Some(chunk) = input.recv().await {
            send(&mut writer, INPUT, &chunk).await?;
        }
        send(&mut writer, INPUT, &[]).await
    });

    let mut reader = Reader::new(reader, REQUEST_LIMIT);
    loop {
        let lost = |error| io::Error::other(format!("lost {address}: {error}"));
        match &reader.bytes().await.map_err(lost)?[..] {
            [OUTPUT, bytes @ ..] => {
                io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())?
            }
            [ERRORS, bytes @ ..] => io::stderr().write_all(bytes)?,
            &[EXIT, code] => return Ok(code),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_are_skipped_and_words_are_joined() {
        let parse = |line: &str| parse(line.split(' ').map(OsString::from));
        assert_eq!(parse("-x -o A=b n2 ls -l"), Some(("n2".into(), "ls -l".into())));
        assert_eq!(parse("-x n2"), None);
    }
}
