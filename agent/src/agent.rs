//! An agent, reached over bounded channels: by a controller in the same process, or by an uplink.

use std::io;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use lockstep_model::{FreezerKind, Hardware, ToAgent, ToController};
use lockstep_observe::{Notice, Observer, Scope, check_priority};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::geteuid;
use tokio::sync::mpsc::{self, Receiver, Sender};
use tokio::sync::watch;

use crate::Caller;
use crate::freezer::{Freezer, FreezerChoice, FreezerError};
use crate::keeper::{Cgroups, link};
use crate::metrics::{self, Limits};
use crate::supervisor::{Event, Node, Sharing, Supervisor};
use crate::time_slicer::{SlicerCommand, Step, TimeSlicerThread};

const CHANNEL_CAPACITY: usize = 64;

/// For jobs that are all one user's.
const SERIES: Limits = Limits { node: 30_000, user: 30_000 };

/// What an agent does besides launching and observing.
#[derive(Debug, Default)]
pub struct AgentOptions {
    /// Without one it makes no cgroup and no guardian, and ignores plans. With one, see
    /// [`GUARDIAN_ARGUMENT`](crate::GUARDIAN_ARGUMENT).
    pub freezer: Option<FreezerChoice>,
    /// Where to serve metrics.
    pub metrics: Option<TcpListener>,
    /// How many series to export, if the jobs are of several users.
    pub series: Option<Limits>,
    /// What to offer to a cluster. It needs [`Scope::Node`]; see
    /// [`KEEPER_ARGUMENT`](crate::keeper::KEEPER_ARGUMENT).
    pub hardware: Option<Hardware>,
    /// Whose the jobs are that it launches directly, if not our own user's.
    pub caller: Option<Caller>,
}

/// Why an agent could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// It cannot observe.
    #[error(transparent)]
    Observer(#[from] lockstep_observe::StartError),
    /// It cannot freeze.
    #[error(transparent)]
    Freezer(#[from] FreezerError),
    /// It lacks a thread or a descriptor.
    #[error("cannot start the agent: {0}")]
    Resources(#[from] io::Error),
}

/// Launches, observes and freezes jobs on threads of its own. Dropping it thaws everything and
/// removes its probes and cgroups.
pub struct Agent {
    /// Orders go here. Keep reading [`facts`](Self::facts) while waiting for room.
    pub orders: Sender<ToAgent>,
    /// Facts come from here.
    pub facts: Receiver<ToController>,
    /// What it sees.
    pub observer: Arc<Observer>,
    /// The freezer in use, if one was asked for.
    pub freezer: Option<FreezerKind>,
    /// Each fallback that was taken, for the user.
    pub fallbacks: Vec<String>,
    /// Last, so that the channels close before it is joined.
    _supervisor: JoinOnDrop,
}

impl Agent {
    /// Starts its threads.
    pub fn start(
        observe: lockstep_observe::Config,
        duties: AgentOptions,
    ) -> Result<Self, StartError> {
        Self::start_in(None, observe, duties)
    }

    /// The same, but a cluster's jobs go below this v2 cgroup, if it can be used, and not our own.
    pub fn start_in(
        cgroup: Option<&Path>,
        mut observe: lockstep_observe::Config,
        duties: AgentOptions,
    ) -> Result<Self, StartError> {
        // If we inherited it as ignored, the kernel would discard our jobs' exit codes.
        // SAFETY: no handler is installed.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map_err(io::Error::from)?;

        std::sync::LazyLock::force(&crate::spawn::FILE_LIMIT);

        // Unbounded, since their writers must not block; there are a few events for each process.
        let (events, inbox) = mpsc::unbounded_channel();
        let parents = duties.hardware.is_some().then(|| Cgroups::find_parents(cgroup));
        let sharing =
            duties.freezer.map(|choice| start_sharing(choice, events.clone())).transpose()?;
        let node = (duties.hardware.zip(parents)).and_then(|(hardware, parents)| {
            inherit(&mut observe.scope, hardware, parents, sharing.as_ref())
        });
        let no_limits: Vec<String> =
            node.iter().flat_map(|node| node.parents.fallbacks()).collect();
        let (name, series) = (observe.host.clone(), duties.series.unwrap_or(SERIES));

        let engine = sharing.as_ref().map(|sharing| sharing.engine.orders.clone());
        let supervisor = events.clone();
        let observer = Observer::start(observe, move |notice: Notice| {
            let event = Event::Process(notice.job, notice.pid, Step::of(&notice.stage));
            // The engine hears directly, so that a slow move never keeps `MPI_Init` frozen.
            if let Some(engine) = &engine {
                engine.send(SlicerCommand::Notice(notice));
            }
            let _ = supervisor.send(event);
        })?;

        let freezer = sharing.as_ref().map(|sharing| &sharing.freezer);
        let no_ebpf = (observer.fallback_reason())
            .map(|why| format!("no eBPF ({why}); falling back to the PMPI library"));
        let no_cgroup = (freezer.and_then(Freezer::fallback_reason))
            .map(|why| format!("no cgroup freezer, falling back to signals (SIGSTOP): {why}"));
        let freezer = freezer.map(Freezer::kind);

        let (orders, order_inbox) = mpsc::channel(CHANNEL_CAPACITY);
        let (fact_outbox, facts) = mpsc::channel(CHANNEL_CAPACITY);
        let (observer, (totals, latest)) = (Arc::new(observer), watch::channel(Default::default()));
        let supervisor =
            Supervisor::new(sharing, node, duties.caller, Arc::clone(&observer), events, totals);
        let exported = Arc::clone(&observer);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = duties.metrics.map(|listener| {
            let _in_runtime = runtime.enter();
            listener.set_nonblocking(true)?;
            tokio::net::TcpListener::from_std(listener)
        });
        let listener = listener.transpose()?;
        let work = async move {
            let serve = async {
                let Some(listener) = listener else { return std::future::pending().await };
                metrics::serve(listener, &exported, &name, series, freezer.map(|_| latest)).await
            };
            tokio::select! {
                () = supervisor.run(order_inbox, inbox, fact_outbox) => {}
                never = serve => match never {},
            }
        };
        let thread = std::thread::Builder::new().name("supervisor".into()).spawn(move || {
            runtime.block_on(work);
            // Looking up a user's name can hang.
            runtime.shutdown_background();
        })?;
        // An ordinary user never has it, and `doctor` says so.
        let no_priority = (geteuid().is_root().then(check_priority))
            .and_then(|finding| Some(format!("{}. {}", finding.detail, finding.fix?)));
        let fallbacks =
            no_ebpf.into_iter().chain(no_cgroup).chain(no_priority).chain(no_limits).collect();
        Ok(Self {
            orders,
            facts,
            observer,
            freezer,
            fallbacks,
            _supervisor: JoinOnDrop(Some(thread)),
        })
    }
}

/// Takes over an earlier agent's jobs, before the observer finds their ranks and tells the engine.
fn inherit(
    scope: &mut Scope,
    hardware: Hardware,
    parents: Cgroups,
    sharing: Option<&Sharing>,
) -> Option<Node> {
    let Scope::Node { state_dir, inherited: followed, .. } = scope else { return None };
    let inherited = link::recover(state_dir);
    for link::Contact { record, .. } in &inherited {
        followed.push((record.job, record.keeper));
        sharing.inspect(|sharing| sharing.engine.orders.send(SlicerCommand::Admit(record.job)));
    }
    let parents = parents
        .with_freezer(sharing.and_then(|it| crate::freezer::cgroup_version(it.freezer.kind())));
    Some(Node {
        state_dir: state_dir.clone(),
        hardware,
        parents,
        inherited,
        reported: Default::default(),
    })
}

fn start_sharing(
    choice: FreezerChoice,
    events: mpsc::UnboundedSender<Event>,
) -> Result<Sharing, StartError> {
    let freezer = Freezer::open(choice)?;
    let report = move |report| _ = events.send(Event::Engine(report));
    Ok(Sharing { engine: TimeSlicerThread::start(freezer.guardian().pulse(), report)?, freezer })
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // A panic has been printed already.
        let _ = self.0.take().map(JoinHandle::join);
    }
}
