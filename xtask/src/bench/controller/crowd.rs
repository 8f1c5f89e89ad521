//! Thousands of simulated agents, which speak the real protocol but run no jobs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use lockstep_model::{
    AgentMessage, ClusterEvent, ClusterOrder, ControllerMessage, Core, Envelope, Exit, Hardware,
    Heartbeat, Hello, JobId, JobResult, JobTotals, JobUsage, Needs, PROTOCOL, Phase, Progress,
    RankTotals, Reply, Request, Response, Script, SharingEvent, Submission, Time, UsageSample,
    Welcome,
};
use lockstep_wire::frames::{DAEMON_LIMIT, Reader};
use lockstep_wire::{Key, SecureStream, frames, socket};
use nix::time::ClockId;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

const CORES: u32 = 64;
/// How many requests, or handshakes, are under way at once.
const AT_ONCE: usize = 64;
const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct Crowd {
    runtime: Handle,
    /// Dropping this sender ends the agents' thread.
    _running: oneshot::Sender<()>,
    socket: PathBuf,
    address: String,
    key: Key,
}

impl Crowd {
    pub fn new(directory: &Path, address: &str) -> Result<Self> {
        lockstep_sys::os::raise_file_limit();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (handle, (running, ended)) = (runtime.handle().clone(), oneshot::channel());
        std::thread::spawn(move || runtime.block_on(ended));
        Ok(Self {
            runtime: handle,
            _running: running,
            socket: directory.join(socket::CONTROLLER),
            address: address.into(),
            key: Key::load(&directory.join("key")).map_err(|reason| anyhow!(reason))?,
        })
    }

    /// Queues jobs of 1 to 8 whole nodes, with limits of 1 to 10 hours and 3 kB of environment.
    pub fn submit(&self, count: usize) -> Result<()> {
        let environment = vec![("PADDING".into(), "x".repeat(3000).into())];
        let script = Script {
            command: vec!["solver".into()],
            lockstep: "/lockstep".into(),
            environment,
            ..Script::default()
        };
        let shapes = (0..40).map(|shape: u32| {
            let needs = Needs { ranks: Some(CORES << (shape % 4)), ..Needs::default() };
            let (name, time_limit_s) = ("solver".to_owned(), Some(u64::from(shape / 4 + 1) * 3600));
            let submission = Submission {
                command: name.clone(),
                name,
                needs,
                time_limit_s,
                ..Submission::default()
            };
            let request = Request::Submit(submission.into(), script.clone().into());
            frames::encode(&Envelope::from(request))
        });
        let shapes: Vec<_> = shapes.collect::<Result<_, _>>()?;
        let mut dice = fastrand::Rng::with_seed(1);
        self.a_few_at_once((0..count).map(|_| {
            let (path, frame) = (self.socket.clone(), shapes[dice.usize(..shapes.len())].clone());
            async move {
                let mut stream = socket::connect_async(&path)?;
                stream.write_all(&frame).await?;
                match Reader::new(stream, DAEMON_LIMIT).next::<Response>().await? {
                    Ok(Reply::Job(_)) => Ok(()),
                    other => bail!("a job was not accepted: {other:?}"),
                }
            }
        }))
    }

    /// Connects `count` simulated agents, which stay until this value is dropped.
    pub fn join(&self, count: usize) -> Result<()> {
        self.a_few_at_once((0..count).map(|number| {
            let (key, address) = (self.key.clone(), self.address.clone());
            async move {
                let stream = key.connect(TcpStream::connect(address).await?).await?;
                tokio::spawn(pretend(stream, number));
                Ok(())
            }
        }))
    }

    fn a_few_at_once(
        &self,
        work: impl Iterator<Item = impl Future<Output = Result<()>> + Send + 'static>,
    ) -> Result<()> {
        self.runtime.block_on(async {
            let mut tasks = JoinSet::new();
            for task in work {
                if tasks.len() >= AT_ONCE {
                    tasks.join_next().await.transpose()?.transpose()?;
                }
                tasks.spawn(task);
            }
            tasks.join_all().await.into_iter().collect()
        })
    }
}

fn now() -> Time {
    Time(ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default())
}

/// For each job, when it began and, on its first node only, how long it will run.
type Jobs = BTreeMap<JobId, (Instant, Option<Duration>)>;

async fn pretend(stream: SecureStream, number: usize) -> Result<()> {
    let (reader, mut writer) = tokio::io::split(stream);
    let mut reader = Reader::new(reader, DAEMON_LIMIT);
    let core =
        |index| Core { index, socket: index / 32, numa: index / 32, cpus: vec![index as usize] };
    let hardware = Hardware { memory_bytes: 256 << 30, cores: (0..CORES).map(core).collect() };
    let (name, version, identity) = (format!("n{number}"), "simulated".into(), number.to_string());
    frames::send(
        &mut writer,
        &Hello {
            protocol: PROTOCOL,
            version,
            name,
            identity,
            hardware,
            only_user: None,
            has_slurmd: false,
        },
    )
    .await?;
    reader.next::<Welcome>().await??;

    let (mut jobs, mut events) = (Jobs::new(), vec![ClusterEvent::JobInventory(Vec::new())]);
    let mut heartbeat_at = Instant::now() + HEARTBEAT.mul_f64(fastrand::f64());
    let (mut census_at, mut usage_interval) = (heartbeat_at, None);
    loop {
        for event in events.drain(..) {
            frames::send(&mut writer, &AgentMessage::Event(event)).await?;
        }
        tokio::select! {
            message = reader.next() => match message? {
                ControllerMessage::Order(ClusterOrder::Prepare(request)) => {
                    jobs.insert(request.job, (Instant::now(), None));
                    events.push(ClusterEvent::Prepared(request.job, ([10, 0, 0, 1], 40_000).into()));
                    events.push(SharingEvent::Schedulable { job: request.job, schedulable: true }.into());
                }
                ControllerMessage::Order(ClusterOrder::Begin(job, _)) => {
                    jobs.insert(job, (Instant::now(), Some(Duration::from_secs(fastrand::u64(5..300)))));
                    events.push(ClusterEvent::Begun(job));
                }
                ControllerMessage::Order(ClusterOrder::Kill(job)) => events.extend(conclude(&mut jobs, job)),
                ControllerMessage::Order(ClusterOrder::Plans(plans)) => usage_interval = plans.usage_interval,
                _ => {}
            },
            () = sleep_until(heartbeat_at) => {
                heartbeat_at += HEARTBEAT;
                let clock_error = Some(Duration::from_micros(50));
                frames::send(&mut writer, &AgentMessage::Ping { sent: now(), clock_error }).await?;
                let progress = Progress { phases: [(Phase::Computing, CORES)].into(), outside_mpi_s: 1.0, ..Progress::default() };
                events.push(ClusterEvent::Heartbeat(Heartbeat { jobs: jobs.keys().map(|&job| (job, progress.clone())).collect(), ..Heartbeat::default() }));
                let over = jobs.iter().find(|(_, (began, lasts))| lasts.is_some_and(|it| began.elapsed() > it));
                events.extend(over.map(|(&job, _)| job).and_then(|job| conclude(&mut jobs, job)));
            }
            () = sleep_until(census_at), if usage_interval.is_some() => {
                census_at = Instant::now() + usage_interval.unwrap_or_default();
                events.push(usage_sample(&jobs));
            }
        }
    }
}

/// A usage sample in which every job computes all the time, so that the jobs keep taking turns.
fn usage_sample(jobs: &Jobs) -> ClusterEvent {
    let activity = |began: &Instant| {
        let running_s = began.elapsed().as_secs_f64() / 2.0;
        JobUsage {
            ranks: CORES,
            running_s,
            cpu_s: running_s * f64::from(CORES),
            exact: true,
            ..JobUsage::default()
        }
    };
    let jobs = jobs.iter().map(|(&job, (began, _))| (job, activity(began))).collect();
    SharingEvent::Usage(UsageSample { at: now(), cores: CORES, memory: None, jobs }).into()
}

fn conclude(jobs: &mut Jobs, job: JobId) -> Option<ClusterEvent> {
    let wall = jobs.remove(&job)?.0.elapsed();
    let calls = ["MPI_Allreduce", "MPI_Irecv", "MPI_Isend", "MPI_Waitall"]
        .map(|name| (name.into(), Default::default()));
    let ranks = (0..CORES).map(|rank| RankTotals {
        rank,
        calls: calls.clone().into(),
        ..RankTotals::default()
    });
    let totals = JobTotals { ranks: ranks.collect(), ..JobTotals::default() };
    let end = JobResult {
        job,
        exit: Some(Exit::Code(0)),
        trouble: None,
        wall,
        frozen: wall / 2,
        description: Default::default(),
        totals,
    };
    Some(ClusterEvent::Ended(end.into()))
}
