//! Starts an agent's threads, and joins them to a controller by bounded channels.

use std::io;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use lockstep_model::{ClusterEvent, ClusterOrder, FreezerKind, Hardware, Route, SharingEvent};
use lockstep_observe::{Observer, Scope, StageChange, check_priority};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::geteuid;
use tokio::sync::mpsc::{self, Receiver, Sender, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;

use crate::freezer::{Freezer, FreezerChoice, FreezerError, cgroup_version};
use crate::keeper::{Cgroups, link};
use crate::metrics::{self, SeriesLimits};
use crate::scavenging::{Scavenging, check_node};
use crate::sudo::Caller;
use crate::supervisor::local::{self, LocalEvent, LocalOrder};
use crate::supervisor::{ManagedJobs, Slicing, Supervisor, SupervisorInput, cluster, scavenging};
use crate::time_slicer::{ParkingStyle, SlicerCommand, TimeSlicerThread};
use crate::uplink::Spool;

const CHANNEL_CAPACITY: usize = 64;

/// The limits on metric series when all jobs belong to one user.
const SINGLE_USER_SERIES: SeriesLimits = SeriesLimits { node: 30_000, user: 30_000 };

/// The optional parts of an agent.
#[derive(Default)]
pub struct AgentOptions {
    /// Without a freezer the agent makes no cgroup, starts no guardian, and ignores plans. With one,
    /// the program must handle [`GUARDIAN_ARGUMENT`](crate::GUARDIAN_ARGUMENT).
    pub freezer: Option<FreezerChoice>,
    /// Where to serve metrics.
    pub metrics: Option<TcpListener>,
    /// How many metric series to export, if the jobs belong to several users.
    pub series: Option<SeriesLimits>,
    /// Where the parts of Slurm's jobs go. It needs `metrics`, whose snapshots it shares.
    pub spool: Option<Spool>,
    /// Whether to run a controller's jobs even if Slurm manages this node.
    pub runs_beside_slurm: bool,
    /// Makes a [`LocalAgent`] scavenge, and take no orders. It then needs no `freezer`.
    pub scavenging: Option<Scavenging>,
}

/// Why an agent could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The observer could not start.
    #[error(transparent)]
    Observer(#[from] lockstep_observe::ObserverError),
    /// The freezer cannot be used.
    #[error(transparent)]
    Freezer(#[from] FreezerError),
    /// A thread or a file descriptor could not be created.
    #[error("cannot start the agent: {0}")]
    Resources(#[from] io::Error),
}

/// Launches, observes and freezes jobs on threads of its own. It takes orders of type `O`, and sends
/// events of type `E`. Dropping it thaws everything, and removes its probes and cgroups.
pub struct Agent<O, E> {
    /// Keep reading [`events`](Self::events) while waiting to send here, or both sides can block.
    pub orders: Sender<O>,
    /// The agent's events.
    pub events: Receiver<E>,
    /// The agent's observer.
    pub observer: Arc<Observer>,
    /// The freezer in use, if one was asked for.
    pub freezer: Option<FreezerKind>,
    /// A message for the user about each fallback that was taken.
    pub fallbacks: Vec<String>,
    /// Declared last, so that the channels close before the thread is joined.
    _supervisor: JoinOnDrop,
}

/// An agent whose controller is in the same process, and whose jobs are its children.
pub type LocalAgent = Agent<LocalOrder, LocalEvent>;

/// An agent that serves a cluster's controller through an [`Uplink`](crate::Uplink).
pub type ClusterAgent = Agent<ClusterOrder, ClusterEvent>;

impl LocalAgent {
    /// Starts the agent's threads. Jobs run as `caller`, or else as the current user.
    pub fn start(
        observe: lockstep_observe::ObserverConfig,
        mut options: AgentOptions,
        caller: Option<Caller>,
    ) -> Result<Self, StartError> {
        let refusal = options.scavenging.as_ref().and_then(|_| check_node().err());
        options.scavenging.take_if(|_| refusal.is_some());
        let scavenging = options.scavenging.clone();
        if scavenging.is_some() {
            options.freezer = Some(FreezerChoice::Only(FreezerKind::Signal));
        }
        let main_loop = |supervisor, inputs, orders, events| async move {
            match scavenging {
                Some(settings) => scavenging::run(supervisor, settings, inputs, orders).await,
                None => local::run(supervisor, caller, inputs, orders, events).await,
            }
        };
        let mut agent = Startup::begin(options)?.finish(observe, main_loop)?;
        agent.fallbacks.extend(
            refusal.map(|why| format!("cannot scavenge, so jobs are only observed: {why}")),
        );
        Ok(agent)
    }
}

impl ClusterAgent {
    /// Starts the agent's threads, and takes over the jobs that an earlier agent left in
    /// `state_dir`. Jobs' cgroups go below the v2 cgroup `cgroup` if it is usable, and else below
    /// our own. The program must handle [`KEEPER_ARGUMENT`](crate::keeper::KEEPER_ARGUMENT).
    pub fn start(
        mut observe: lockstep_observe::ObserverConfig,
        options: AgentOptions,
        state_dir: &Path,
        hardware: Hardware,
        cgroup: Option<&Path>,
    ) -> Result<Self, StartError> {
        let parents = Cgroups::find_parents(cgroup);
        let runs_beside_slurm = options.runs_beside_slurm;
        let startup = Startup::begin(options)?;
        let slicing = startup.slicing.as_ref();
        let parents =
            parents.with_freezer(slicing.and_then(|it| cgroup_version(it.freezer.kind())));
        let no_limits: Vec<String> = parents.fallbacks().collect();

        // The observer and the time slicer must know these jobs before their ranks are discovered.
        let keepers = link::recover(state_dir);
        for link::KeeperContact { record, .. } in &keepers {
            if let Scope::Node { inherited, .. } = &mut observe.scope {
                inherited.push((record.job, record.keeper));
            }
            if let Some(slicing) = slicing {
                slicing.slicer.commands.send(SlicerCommand::Admit(record.job));
            }
        }
        let managed = ManagedJobs::new(state_dir.into(), parents, keepers, runs_beside_slurm);
        let mut agent = startup.finish(observe, |supervisor, inputs, orders, events| {
            cluster::run(supervisor, managed, hardware, inputs, orders, events)
        })?;
        agent.fallbacks.extend(no_limits);
        Ok(agent)
    }
}

/// An agent whose time slicer is running, but whose observer and supervisor are not yet.
struct Startup {
    options: AgentOptions,
    slicing: Option<Slicing>,
    inputs: UnboundedSender<SupervisorInput>,
    inbox: UnboundedReceiver<SupervisorInput>,
}

impl Startup {
    fn begin(options: AgentOptions) -> Result<Self, StartError> {
        // If we inherited `SIGCHLD` as ignored, the kernel would discard our jobs' exit statuses.
        // SAFETY: restoring the default disposition installs no handler.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map_err(io::Error::from)?;

        std::sync::LazyLock::force(&crate::spawn::FILE_LIMIT);

        // Unbounded, since its senders must not block. Each process causes only a few inputs.
        let (inputs, inbox) = mpsc::unbounded_channel();
        let lending = options.scavenging.as_ref().map(|it| ParkingStyle::lending(it.max_slowdown));
        let style = lending.unwrap_or(ParkingStyle::SHARING);
        let slicing = options
            .freezer
            .map(|choice| start_slicing(choice, style, inputs.clone()))
            .transpose()?;
        Ok(Self { options, slicing, inputs, inbox })
    }

    /// Starts the observer, and then the supervisor's thread with `main_loop`.
    fn finish<O, E: From<SharingEvent>, F: Future<Output = ()> + Send + 'static>(
        self,
        observe: lockstep_observe::ObserverConfig,
        main_loop: impl FnOnce(
            Supervisor<E>,
            UnboundedReceiver<SupervisorInput>,
            Receiver<O>,
            Sender<E>,
        ) -> F,
    ) -> Result<Agent<O, E>, StartError> {
        let Self { options, slicing, inputs, inbox } = self;
        let (name, series) = (observe.host.clone(), options.series.unwrap_or(SINGLE_USER_SERIES));
        let slicer = slicing.as_ref().map(|slicing| slicing.slicer.commands.clone());
        let supervisor = inputs.clone();
        let observer = Observer::start(observe, move |change: StageChange| {
            let input = SupervisorInput::Process(change.clone());
            // The time slicer is told directly, so that a supervisor that is busy moving processes
            // never keeps a rank frozen in `MPI_Init`.
            if let Some(slicer) = &slicer {
                slicer.send(SlicerCommand::StageChanged(change));
            }
            let _ = supervisor.send(input);
        })?;
        let observer = Arc::new(observer);
        let freezer = slicing.as_ref().map(|slicing| &slicing.freezer);
        let (fallbacks, freezer) = (fallbacks(&observer, freezer), freezer.map(Freezer::kind));

        let (orders, order_inbox) = mpsc::channel(CHANNEL_CAPACITY);
        let (event_outbox, events) = mpsc::channel(CHANNEL_CAPACITY);
        let (totals, latest) = watch::channel(Default::default());
        let supervisor = Supervisor::new(slicing, Arc::clone(&observer), inputs, totals);
        let supervise = main_loop(supervisor, inbox, order_inbox, event_outbox);
        let exported = Arc::clone(&observer);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = options.metrics.map(|listener| {
            let _in_runtime = runtime.enter();
            listener.set_nonblocking(true)?;
            tokio::net::TcpListener::from_std(listener)
        });
        let listener = listener.transpose()?;
        let work = async move {
            let serve = async {
                let Some(listener) = listener else { return std::future::pending().await };
                metrics::serve(
                    listener,
                    &exported,
                    &name,
                    series,
                    freezer.map(|_| latest),
                    options.spool,
                )
                .await
            };
            tokio::select! {
                () = supervise => {}
                never = serve => match never {},
            }
        };
        let thread = std::thread::Builder::new().name("supervisor".into()).spawn(move || {
            runtime.block_on(work);
            // Do not wait for blocking tasks: looking up a user's name can hang.
            runtime.shutdown_background();
        })?;
        let _supervisor = JoinOnDrop(Some(thread));
        Ok(Agent { orders, events, observer, freezer, fallbacks, _supervisor })
    }
}

fn fallbacks(observer: &Observer, freezer: Option<&Freezer>) -> Vec<String> {
    let instead = match observer.route() {
        Route::Sample => "the sampler, which sees every job and counts no calls",
        Route::Ebpf | Route::Pmpi => "the PMPI library",
    };
    let no_ebpf = (observer.fallback_reason())
        .map(|why| format!("no eBPF ({why}); falling back to {instead}"));
    let no_cgroup = (freezer.and_then(Freezer::fallback_reason))
        .map(|why| format!("no cgroup freezer, falling back to signals (SIGSTOP): {why}"));
    // Ordinary users never get real-time priority, so only root is warned. `doctor` tells the rest.
    let no_priority = (geteuid().is_root().then(check_priority))
        .and_then(|finding| Some(format!("{}. {}", finding.detail, finding.fix?)));
    [no_ebpf, no_cgroup, no_priority].into_iter().flatten().collect()
}

fn start_slicing(
    choice: FreezerChoice,
    style: ParkingStyle,
    inputs: UnboundedSender<SupervisorInput>,
) -> Result<Slicing, StartError> {
    let freezer = Freezer::open(choice)?;
    let slicer = TimeSlicerThread::start(freezer.guardian().heartbeat(), style, move |event| {
        let _ = inputs.send(SupervisorInput::Slicer(event));
    })?;
    Ok(Slicing { slicer, freezer })
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            // If the thread panicked, the panic has been printed already.
            let _ = thread.join();
        }
    }
}
