//! Handles Ctrl-C and other terminating signals, and works out whether the jobs got them too.
//!
//! Jobs share our process group, so that the terminal treats them as if they were run directly. A
//! signal to the group reaches them already, and a second one would make `mpirun` skip its clean-up.
//! A signal does not say whether it was sent to the group, so we keep an idle child in the group
//! (the witness) and check whether it got the signal too.

use std::io;
use std::task::Poll;
use std::time::Duration;

use lockstep_model::Time;
use lockstep_sys::clock::now;
use lockstep_sys::process::Sleeper;
use nix::sys::signal::{SigHandler, Signal};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep_until};

/// Signals this close together count as one: `timeout` signals its child, and then its whole group.
const REPEAT_WINDOW: Duration = Duration::from_millis(50);

/// How long jobs have to end before they are killed.
pub const GRACE: Duration = Duration::from_secs(10);

/// The steps of an interruption, in order.
#[derive(Clone, Copy, Debug)]
pub enum Interrupt {
    /// The first signal arrived: start no more jobs, and thaw those that run.
    Received(Signal),
    /// Forward the signal to the jobs that did not get it.
    Forward { signal: Signal, group_signalled_at: Option<Time> },
    /// Another signal came, or the grace period ended.
    Kill,
}

enum InterruptState {
    Quiet,
    IgnoringRepeats { signal: Signal, received_at: Time, until: Instant },
    Waiting(Instant),
    Killing,
}

pub struct Interrupts {
    streams: Vec<(Signal, unix::Signal)>,
    witness: Sleeper,
    state: InterruptState,
}

impl Interrupts {
    /// Catches `SIGINT`, `SIGTERM`, `SIGQUIT` and `SIGHUP`, which then no longer end this process.
    pub fn listen(witness: Sleeper) -> io::Result<Self> {
        let mut signals = vec![Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT];
        // Under `nohup`, `SIGHUP` must stay ignored so that the jobs inherit that.
        // SAFETY: no handler is installed, and the previous one is only compared.
        if unsafe { nix::sys::signal::signal(Signal::SIGHUP, SigHandler::SigIgn) }?
            != SigHandler::SigIgn
        {
            signals.push(Signal::SIGHUP);
        }
        let listen = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32))?));
        let streams = signals.into_iter().map(listen).collect::<io::Result<_>>()?;
        Ok(Self { streams, witness, state: InterruptState::Quiet })
    }

    /// Waits for the next step. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Interrupt {
        match self.state {
            InterruptState::Quiet => {
                let signal = self.signal().await;
                self.state = InterruptState::IgnoringRepeats {
                    signal,
                    received_at: now(),
                    until: Instant::now() + REPEAT_WINDOW,
                };
                Interrupt::Received(signal)
            }
            InterruptState::IgnoringRepeats { signal, received_at, until } => {
                while self.signal_before(until).await {}
                self.state = InterruptState::Waiting(until + GRACE);
                let group_signalled_at = self.witness.has_received(signal).then_some(received_at);
                Interrupt::Forward { signal, group_signalled_at }
            }
            InterruptState::Waiting(until) => {
                self.signal_before(until).await;
                self.state = InterruptState::Killing;
                Interrupt::Kill
            }
            InterruptState::Killing => {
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
