//! Accepts TLS connections on a public TCP port, with a limit on unfinished handshakes.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};

use crate::key::{Key, SecureStream};
use crate::socket::ACCEPT_BACKOFF;

/// A listener, and the connections whose handshakes have not finished.
pub struct Handshakes {
    listener: TcpListener,
    key: Key,
    limit: usize,
    running: JoinSet<(SocketAddr, io::Result<SecureStream>)>,
    oldest_first: VecDeque<AbortHandle>,
}

impl Handshakes {
    /// At more than `limit` handshakes the oldest is closed, so that clients that connect and send
    /// nothing cannot lock out those with the key.
    pub fn new(listener: TcpListener, key: Key, limit: usize) -> Self {
        Self { listener, key, limit, running: JoinSet::new(), oldest_first: VecDeque::new() }
    }

    /// Returns the next peer that has proved that it holds the key, or a failure to log.
    pub async fn next(&mut self) -> Result<(SocketAddr, SecureStream), String> {
        loop {
            tokio::select! {
                accepted = self.listener.accept() => match accepted {
                    Ok((stream, peer)) => {
                        self.close_oldest();
                        let key = self.key.clone();
                        let handshake = async move { (peer, key.accept(stream).await) };
                        self.oldest_first.push_back(self.running.spawn(handshake));
                    }
                    Err(error) => {
                        tokio::time::sleep(ACCEPT_BACKOFF).await;
                        return Err(format!("cannot accept a connection: {error}"));
                    }
                },
                Some(outcome) = self.running.join_next() => match outcome {
                    Ok((peer, Ok(stream))) => return Ok((peer, stream)),
                    Ok((peer, Err(error))) => return Err(format!("refused {peer}: {error}")),
                    Err(_closed) => {}
                },
            }
        }
    }

    fn close_oldest(&mut self) {
        while let Some(oldest) = self.oldest_first.front()
            && (oldest.is_finished() || self.oldest_first.len() >= self.limit)
        {
            oldest.abort();
            self.oldest_first.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn silent_strangers_make_room_for_a_holder_of_the_key() {
        let key = Key::parse(&Key::generate().unwrap()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut port = Handshakes::new(listener, key.clone(), 1);
        let mut stranger = TcpStream::connect(address).await.unwrap();
        let holder = TcpStream::connect(address).await.unwrap();
        let expected = holder.local_addr().unwrap();
        let (admitted, _stream) = tokio::join!(port.next(), key.connect(holder));
        assert_eq!(admitted.unwrap().0, expected);
        assert_eq!(stranger.read(&mut [0]).await.unwrap(), 0);
    }
}
