//! Sends requests to the daemon on this machine: the controller, or else the agent.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use lockstep_model::{
    Envelope, JobId, JobInfo, NodeAnswers, Query, Reply, Request, RequestError, Response,
};
use lockstep_text::terminal::say;
use lockstep_wire::frames::{self, DAEMON_LIMIT, Reader, within};
use lockstep_wire::socket;
use tokio::net::UnixStream;

/// How long a request may take. `Wait` has no limit.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Where to find a daemon.
#[derive(clap::Args, Clone, Default)]
pub struct Client {
    /// The daemon's state directory [default: /var/lib/lockstep, else /run/lockstep]
    #[arg(long, value_name = "DIR", env = "LOCKSTEP_STATE_DIR")]
    pub state_dir: Option<PathBuf>,
}

/// A request got no answer from a controller. Any other failure is a [`RequestError`].
#[derive(Debug, thiserror::Error)]
pub enum Unanswered {
    /// No daemon could be reached, so the request was not sent.
    #[error("{0}")]
    NoDaemon(String),
    #[error("{}", RequestError::NoController)]
    NoController,
    /// A connection failed on the way, so the request may or may not have been carried out.
    #[error("{0}")]
    Interrupted(String),
}

impl Client {
    /// Sends one request, and returns its reply.
    pub fn request(&self, request: Request) -> Result<Reply> {
        let timeout =
            if matches!(request, Request::Wait(_)) { Duration::MAX } else { REQUEST_TIMEOUT };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let response = runtime.block_on(async {
            let mut stream = self.connect()?;
            // A daemon refuses an oversized request before reading all of it, so our write can fail
            // while its explanation is waiting to be read.
            let exchange = async {
                let _ = frames::send(&mut stream, &Envelope::from(request)).await;
                Reader::new(&mut stream, DAEMON_LIMIT).next::<Response>().await
            };
            let lost =
                |error| Unanswered::Interrupted(format!("the daemon did not answer: {error}"));
            within(timeout, exchange).await.map_err(lost)
        })?;
        response.map_err(|error| match error {
            RequestError::ControllerUnreachable(_) | RequestError::ControllerLost => {
                Unanswered::Interrupted(error.to_string()).into()
            }
            RequestError::NoController => Unanswered::NoController.into(),
            refusal => refusal.into(),
        })
    }

    fn connect(&self) -> Result<UnixStream, Unanswered> {
        let place =
            |usual: &str, name| self.state_dir.clone().unwrap_or_else(|| usual.into()).join(name);
        let paths = [
            place(socket::CONTROLLER_DIRECTORY, socket::CONTROLLER),
            place(socket::AGENT_DIRECTORY, socket::AGENT),
        ];
        let is_absent = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused)
        };
        for path in &paths {
            match socket::connect_async(path) {
                Err(error) if is_absent(&error) => {}
                outcome => {
                    return outcome.map_err(|error| {
                        Unanswered::NoDaemon(format!("cannot reach {}: {error}", path.display()))
                    });
                }
            }
        }
        let [controller, agent] = paths.map(|path| path.display().to_string());
        Err(Unanswered::NoDaemon(format!(
            "no daemon listens at {controller} or {agent}; start `lockstep serve` or `node-agent`, or set LOCKSTEP_STATE_DIR"
        )))
    }

    /// Sends a request whose reply is a job.
    pub fn job(&self, request: Request) -> Result<JobInfo> {
        match self.request(request)? {
            Reply::Job(job) => Ok(*job),
            other => unexpected(&other),
        }
    }

    /// Like [`job`](Self::job), for a job that is known to exist: retries while the daemons restart.
    pub fn follow(&self, request: fn(JobId) -> Request, id: JobId) -> Result<JobInfo> {
        let mut has_warned = false;
        loop {
            match self.job(request(id)) {
                Err(error) if error.is::<Unanswered>() => {
                    if !std::mem::replace(&mut has_warned, true) {
                        say(format_args!("{error}; trying again"));
                    }
                    std::thread::sleep(RETRY_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }

    /// Each node's answer about the caller's jobs, or about those called `name`.
    pub fn ask(&self, name: Option<&str>, query: Query) -> Result<NodeAnswers> {
        match self.request(Request::Query(name.map(String::from), query))? {
            Reply::Answers(answers) => Ok(answers),
            other => unexpected(&other),
        }
    }
}

pub fn unexpected<T>(reply: &Reply) -> Result<T> {
    bail!("the daemon's reply does not fit the request: {reply:.80?}")
}
