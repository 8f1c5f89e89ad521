//! The agent's connection to the controller, which it makes again whenever it is lost.
//!
//! Nothing is queued while it is down. Each new connection begins with the node's job inventory.

mod clock;

use std::collections::HashMap;
use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use lockstep_model::{
    AgentMessage, ClusterEvent, ClusterOrder, ControllerMessage, Hello, QueryError, RequestError,
    Response, SharingEvent, Welcome,
};
use lockstep_observe::Observer;
use lockstep_sys::clock::now;
use lockstep_sys::random;
use lockstep_wire::frames::{self, DAEMON_LIMIT, OPENING_TIMEOUT, Reader, SILENCE_TIMEOUT, within};
use lockstep_wire::{Key, SecureStream};
use tokio::io::{ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{info, warn};

use self::clock::ControllerClock;
use crate::agent::ClusterAgent;
use crate::api::{RelayedRequest, queries};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const MAX_RETRY: Duration = Duration::from_secs(4);
const PING_INTERVAL: Duration = Duration::from_secs(1);
const OPENING_PINGS: usize = 4;
/// The most queries from the controller that run at once. Any more are refused.
const MAX_QUERIES: usize = 16;

/// How to reach the controller.
pub struct Uplink {
    /// The controller's host and port.
    pub address: String,
    /// The cluster's key.
    pub key: Key,
    /// The first message of each connection, which describes this node.
    pub hello: Hello,
    /// The address at which other nodes reach this one. By default, our end of the connection.
    pub own_address: Option<IpAddr>,
}

struct UplinkConnection {
    reader: Reader<ReadHalf<SecureStream>>,
    writer: WriteHalf<SecureStream>,
    own_address: IpAddr,
    clock: ControllerClock,
}

impl Uplink {
    /// Joins `agent` to the controller until the future is dropped, or the agent fails.
    pub async fn run(
        &self,
        agent: &mut ClusterAgent,
        mut requests: mpsc::Receiver<RelayedRequest>,
    ) {
        let (mut pause, mut last_logged) = (Duration::ZERO, String::new());
        loop {
            let attempt = async {
                // Add jitter, so that thousands of agents do not all reconnect at once.
                let fraction = random() as f64 / u64::MAX as f64;
                sleep(pause.mul_f64(0.5 + fraction / 2.0)).await;
                self.connect().await
            };
            let outcome = tokio::select! {
                outcome = attempt => outcome,
                () = self.refuse_requests(&mut agent.events, &mut requests) => return,
            };
            let trouble = match outcome {
                Ok(connection) => {
                    info!(controller = self.address, "joined");
                    pause = Duration::ZERO;
                    last_logged.clear();
                    let Err(error) = connection.serve(agent, &mut requests).await;
                    format!("lost the controller at {}: {error}", self.address)
                }
                Err(error) => format!("cannot join the controller at {}: {error}", self.address),
            };
            if trouble != last_logged {
                warn!("{trouble}; trying again");
                last_logged = trouble;
            }
            pause = (pause * 2).clamp(FIRST_RETRY, MAX_RETRY);
        }
    }

    async fn refuse_requests(
        &self,
        events: &mut mpsc::Receiver<ClusterEvent>,
        requests: &mut mpsc::Receiver<RelayedRequest>,
    ) {
        loop {
            tokio::select! {
                event = events.recv() => match event {
                    Some(ClusterEvent::Sharing(SharingEvent::Warning(text))) => warn!("{text}"),
                    Some(_) => {}
                    None => return,
                },
                Some((_, _, reply)) = requests.recv() => {
                    let _ = reply.send(Err(RequestError::ControllerUnreachable(self.address.clone())));
                }
            }
        }
    }

    async fn connect(&self) -> io::Result<UplinkConnection> {
        let stream = within(OPENING_TIMEOUT, TcpStream::connect(&self.address)).await?;
        let own_address = self.own_address.unwrap_or(stream.local_addr()?.ip().to_canonical());
        let (reader, mut writer) = tokio::io::split(self.key.connect(stream).await?);
        let (mut reader, mut clock) =
            (Reader::new(reader, DAEMON_LIMIT), ControllerClock::default());
        frames::send(&mut writer, &self.hello).await?;
        let welcome: Welcome = reader.within(SILENCE_TIMEOUT).await.map_err(explain_hang_up)?;
        welcome.map_err(io::Error::other)?;
        for _ in 0..OPENING_PINGS {
            frames::send(&mut writer, &AgentMessage::Ping { sent: now(), clock_error: None })
                .await?;
            if let ControllerMessage::Pong { sent, received } =
                reader.within(SILENCE_TIMEOUT).await?
            {
                clock.record(sent, received, now());
            }
        }
        Ok(UplinkConnection { reader, writer, own_address, clock })
    }
}

impl UplinkConnection {
    async fn serve(
        mut self,
        agent: &mut ClusterAgent,
        requests: &mut mpsc::Receiver<RelayedRequest>,
    ) -> io::Result<Infallible> {
        let failed = || io::Error::other("the agent has failed");
        let mut open: HashMap<u64, oneshot::Sender<Response>> = HashMap::new();
        let mut answers = JoinSet::new();
        // Hold the next order here while the agent's channel is full, and keep forwarding its events.
        let mut order = Some(ClusterOrder::SendInventory);
        let (mut has_sent_inventory, mut serial) = (false, 0);
        let (mut ping_at, mut received_at) = (Instant::now(), Instant::now());
        loop {
            let message = tokio::select! {
                message = self.reader.next(), if order.is_none() => {
                    received_at = Instant::now();
                    match message? {
                        ControllerMessage::Order(given) => order = Some(self.to_node_terms(given)),
                        ControllerMessage::Pong { sent, received } => self.clock.record(sent, received, now()),
                        ControllerMessage::Response(number, response) => {
                            if let Some(reply) = open.remove(&number) {
                            let _ = reply.send(*response);
                            }
                        }
                        ControllerMessage::Query(number, ..) if answers.len() >= MAX_QUERIES => {
                            let refusal = AgentMessage::Answer(number, Err(QueryError::Busy));
                            within(SILENCE_TIMEOUT, frames::send(&mut self.writer, &refusal)).await?;
                        }
                        ControllerMessage::Query(number, jobs, query) => {
                            let observer: Arc<Observer> = Arc::clone(&agent.observer);
                            answers.spawn_blocking(move || {
                                let is_asked = |view: &lockstep_observe::JobView| view.launched.is_some_and(|job| jobs.contains(&job));
                                AgentMessage::Answer(number, queries::answer(&observer, &query, is_asked))
                            });
                        }
                    }
                    continue;
                }
                room = agent.orders.reserve(), if order.is_some() => {
                    room.map_err(|_| failed())?.send(order.take().ok_or_else(failed)?);
                    continue;
                }
                event = agent.events.recv() => {
                    let event = event.ok_or_else(failed)?;
                    has_sent_inventory |= matches!(event, ClusterEvent::JobInventory(_));
                    if !has_sent_inventory {
                        continue;
                    }
                    AgentMessage::Event(self.to_controller_terms(event))
                }
                Some((user, request, reply)) = requests.recv(), if has_sent_inventory => {
                    serial += 1;
                    open.insert(serial, reply);
                    AgentMessage::Request(serial, user, request.into())
                }
                Some(Ok(answer)) = answers.join_next() => answer,
                () = sleep_until(ping_at) => {
                    if received_at.elapsed() > SILENCE_TIMEOUT {
                        return Err(io::Error::other(format!("it has been silent for {SILENCE_TIMEOUT:?}")));
                    }
                    for (number, _) in open.extract_if(|_, reply| reply.is_closed()).collect::<Vec<_>>() {
                        within(SILENCE_TIMEOUT, frames::send(&mut self.writer, &AgentMessage::Withdraw(number))).await?;
                    }
                    ping_at = Instant::now() + PING_INTERVAL;
                    let clock_error = self.clock.best(now()).map(|best| best.error_at(now()));
                    AgentMessage::Ping { sent: now(), clock_error }
                }
            };
            within(SILENCE_TIMEOUT, frames::send(&mut self.writer, &message)).await?;
        }
    }

    /// Fills in this node's address, and converts plans from the controller's clock to ours.
    fn to_node_terms(&self, mut order: ClusterOrder) -> ClusterOrder {
        match &mut order {
            ClusterOrder::Prepare(request) => request.address = self.own_address,
            ClusterOrder::Plans(all) => {
                let (at, best) = (now(), self.clock.best(now()));
                let translate =
                    |plan: lockstep_model::Plan| Some(plan.translated(best?.to_theirs(at), at));
                all.plans = all.plans.drain(..).filter_map(translate).collect();
            }
            _ => {}
        }
        order
    }

    /// Converts an event's time to the controller's clock. A warning is logged here too.
    fn to_controller_terms(&self, mut event: ClusterEvent) -> ClusterEvent {
        let ClusterEvent::Sharing(sharing) = &mut event else { return event };
        match (sharing, self.clock.best(now())) {
            (SharingEvent::Usage(sample), Some(best)) => sample.at = best.to_theirs(sample.at),
            (SharingEvent::Warning(text), _) => warn!("{text}"),
            _ => {}
        }
        event
    }
}

/// A controller that cannot decode our `Hello` closes the connection without an answer.
fn explain_hang_up(error: io::Error) -> io::Error {
    if error.kind() != io::ErrorKind::UnexpectedEof {
        return error;
    }
    io::Error::other(
        "it closed the connection without an answer; if it is of an older release, upgrade it",
    )
}
