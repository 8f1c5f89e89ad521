//! Hears Ctrl-C and its kin, and works out whether the jobs have heard it too.
//!
//! Jobs share our process group, so that the terminal treats them as if run directly. A signal to
//! the group has then reached them, and a second one would make `mpirun` skip its clean-up. A signal
//! does not say whom it was sent to, so an idle child in the group serves as a witness.

use std::io;
use std::task::Poll;
use std::time::Duration;

use lockstep_model::Time;
use lockstep_sys::clock::now;
use lockstep_sys::process::Sleeper;
use nix::sys::signal::{SigHandler, Signal};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep_until};

/// Signals this close together are one: `timeout` signals its child, and then its whole group.
const ECHO: Duration = Duration::from_millis(50);

/// How long jobs have to end before they are killed.
pub const GRACE: Duration = Duration::from_secs(10);

/// The steps of an interruption, in order.
#[derive(Clone, Copy, Debug)]
pub enum Interrupt {
    /// Start nothing more, and thaw.
    Heard(Signal),
    /// Pass the signal on.
    Forward { signal: Signal, group_signalled_at: Option<Time> },
    /// Another signal came, or the grace period ended.
    Kill,
}

enum State {
    Quiet,
    Echoing { signal: Signal, heard_at: Time, until: Instant },
    Waiting(Instant),
    Killing,
}

pub struct Interrupts {
    streams: Vec<(Signal, unix::Signal)>,
    witness: Sleeper,
    state: State,
}

impl Interrupts {
    /// From now on, these signals no longer end this process.
    pub fn listen(witness: Sleeper) -> io::Result<Self> {
        let mut signals = vec![Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT];
        // Under `nohup` it must stay ignored, for the jobs to inherit.
        // SAFETY: no handler is installed, and the previous one is only compared.
        if unsafe { nix::sys::signal::signal(Signal::SIGHUP, SigHandler::SigIgn) }?
            != SigHandler::SigIgn
        {
            signals.push(Signal::SIGHUP);
        }
        let listen = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        let streams = signals.into_iter().map(listen).collect::<io::Result<_>>()?;
        Ok(Self { streams, witness, state: State::Quiet })
    }

    /// Waits for the next step. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Interrupt {
        match self.state {
            State::Quiet => {
                let signal = self.signal().await;
                self.state =
                    State::Echoing { signal, heard_at: now(), until: Instant::now() + ECHO };
                Interrupt::Heard(signal)
            }
            State::Echoing { signal, heard_at, until } => {
                while self.signal_before(until).await {}
                self.state = State::Waiting(until + GRACE);
                let group_signalled_at = self.witness.has_received(signal).then_some(heard_at);
                Interrupt::Forward { signal, group_signalled_at }
            }
            State::Waiting(until) => {
                self.signal_before(until).await;
                self.state = State::Killing;
                Interrupt::Kill
            }
            State::Killing => {
                self.signal().await;
                Interrupt::Kill
            }
        }
    }

    async fn signal_before(&mut self, deadline: Instant) -> bool {
        tokio::select! {
            biased;
            _ = self.signal() => true,
            () = sleep_until(deadline) => false,
        }
    }

    async fn signal(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let mut streams = self.streams.iter_mut();
            let ready =
                streams.find_map(|(signal, s)| s.poll_recv(context).is_ready().then_some(*signal));
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
