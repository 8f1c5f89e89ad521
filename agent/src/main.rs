//! `node-agent`: observes every MPI job on this machine and serves metrics about them. With a
//! controller, it runs jobs too.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::{CommandFactory, Parser, value_parser};
use lockstep_agent::freezer::FreezerChoice;
use lockstep_agent::keeper::{ENTER_ARGUMENT, KEEPER_ARGUMENT};
use lockstep_agent::{
    Agent, AgentOptions, ApiServer, ClusterAgent, GUARDIAN_ARGUMENT, LocalAgent, Scavenging, Spool,
    StartError, Uplink, guard, keeper, manuals, metrics,
};
use lockstep_model::{Hello, PROTOCOL, Route};
use lockstep_observe::{Budget, Observer, ObserverConfig, RouteChoice, Scope};
use lockstep_sys::{daemon, hardware, heap};
use lockstep_wire::{Key, socket, with_port};
use nix::unistd::{geteuid, gethostname};
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use tracing::{info, warn};

const EXAMPLES: &str = "\
Examples:
  sudo node-agent
  sudo node-agent -a head:7464 --key /etc/lockstep/key";

/// Observe every MPI job on this machine and serve Prometheus metrics about them.
#[derive(Parser)]
#[command(name = "node-agent", version, after_help = EXAMPLES)]
struct Options {
    /// Join this controller and run its jobs, or report to this collector
    #[arg(short = 'a', long, value_name = "HOST:PORT")]
    controller: Option<String>,
    /// The cluster's key or its node key, from `lockstep keygen`
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Run a controller's jobs even on a node that Slurm manages
    #[arg(long)]
    run_beside_slurm: bool,
    /// Let the jobs of this Slurm partition run only in other jobs' waiting time
    #[arg(long, value_name = "PARTITION", value_parser = NonEmptyStringValueParser::new(), conflicts_with = "run_beside_slurm")]
    scavenge: Option<String>,
    /// With --scavenge, the most that lending may slow a job
    #[arg(long, value_name = "PERCENT", default_value = "2%", value_parser = parse_slowdown, requires = "scavenge")]
    max_slowdown: f64,
    /// Where ended jobs wait for the collector [default: spool in --state-dir]
    #[arg(long, value_name = "DIR")]
    spool: Option<PathBuf>,
    /// Where other nodes reach this one [default: its address towards the controller]
    #[arg(long, value_name = "IP")]
    node_address: Option<IpAddr>,
    /// How to freeze a controller's jobs; auto takes the first of the others that works
    #[arg(long, default_value = "auto", value_parser = FreezerChoice::parser())]
    freezer: FreezerChoice,
    /// Make jobs' cgroups below this delegated v2 cgroup, as /proc/PID/cgroup names it [default: its own]
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// This machine's name [default: its host name]
    #[arg(long, value_name = "NODE", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Offer only these CPUs, and observe only processes confined to them, such as 0-3,8
    #[arg(long, value_name = "LIST", value_parser = hardware::parse_cpu_list)]
    cpus: Option<CpuList>,
    /// Observe only descendants of this process
    #[arg(long, value_name = "PID", value_parser = value_parser!(u32).range(1..))]
    under: Option<u32>,
    /// Where to serve /metrics and /jobs; port 0 takes any free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9464")]
    metrics: String,
    /// Where to keep its sockets and its notes of running jobs
    #[arg(long, value_name = "DIR", env = "LOCKSTEP_STATE_DIR", default_value = socket::AGENT_DIRECTORY)]
    state_dir: PathBuf,
    /// The share of a rank's time that observing may take, or off to count every call
    #[arg(long, default_value = "1%")]
    budget: Budget,
    /// How to observe; auto takes eBPF if it works, else the sampler and the PMPI library
    #[arg(long, default_value = "auto", value_parser = route_parser())]
    probe: RouteChoice,
    /// The most series to export for all jobs
    #[arg(long, value_name = "N", default_value_t = 30_000)]
    max_series: usize,
    /// The most series to export for one user's jobs
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    max_series_per_user: usize,
}

/// An alias, so that clap takes the list for one value.
type CpuList = Vec<usize>;

fn parse_slowdown(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').and_then(|it| it.trim().parse::<f64>().ok());
    let percent = percent.filter(|it| (0.1..=50.0).contains(it));
    percent.map(|it| it / 100.0).ok_or("expected a percentage from 0.1% to 50%, such as 2%")
}

fn route_parser() -> impl TypedValueParser<Value = RouteChoice> {
    PossibleValuesParser::new(["auto", "ebpf", "pmpi", "sample"]).map(|name| match &*name {
        "ebpf" => RouteChoice::Ebpf,
        "pmpi" => RouteChoice::Pmpi,
        "sample" => RouteChoice::Sample,
        _ => RouteChoice::Auto,
    })
}

fn main() -> ExitCode {
    let mut arguments = std::env::args_os().skip(1);
    let result = match arguments.next().as_deref().and_then(OsStr::to_str) {
        Some(GUARDIAN_ARGUMENT) => guard().map_err(Into::into),
        Some(manuals::ARGUMENT) => return manuals::write(Options::command()),
        Some(manuals::CHECK_ARGUMENT) => {
            return manuals::check(Options::command(), std::env::args_os().skip(1));
        }
        Some(KEEPER_ARGUMENT) => keeper::keep().map_err(Into::into),
        Some(ENTER_ARGUMENT) => return keeper::enter(arguments),
        _ => lockstep_config::parse().map_err(Into::into).and_then(|(options, _)| run(&options)),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("node-agent: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    daemon::log_to_stderr();
    daemon::restrict_umask();
    heap::fix_thresholds();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.spawn(heap::trim_regularly());
    let result = runtime.block_on(serve(options));
    // Do not wait for blocking tasks: looking up a host's or a user's name can hang.
    runtime.shutdown_background();
    result
}

async fn serve(options: &Options) -> Result<()> {
    ensure!(options.scavenge.is_none() || geteuid().is_root(), "--scavenge needs root");
    let stop = daemon::stop_signal()?;
    let node = match &options.name {
        Some(name) => name.clone(),
        None => gethostname()?.to_string_lossy().into_owned(),
    };
    let uplink = options.controller.as_ref().map(|it| uplink(options, it, &node)).transpose()?;
    let metrics = daemon::listen("--metrics", &options.metrics)?;
    let address = metrics.local_addr()?;
    let (config, state_dir) = observer_config(options, &node)?;
    let series =
        metrics::SeriesLimits { node: options.max_series, user: options.max_series_per_user };
    let parts = AgentOptions {
        freezer: None,
        metrics: Some(metrics),
        series: Some(series),
        spool: uplink.as_ref().map(|uplink| uplink.spool.clone()),
        runs_beside_slurm: options.run_beside_slurm,
        scavenging: options.scavenge.clone().map(|partition| Scavenging {
            partition,
            max_slowdown: options.max_slowdown,
            under: options.under,
        }),
    };
    let (relay, requests) = mpsc::channel(64);
    let api = |observer| ApiServer::new(node.clone(), observer, uplink.is_some().then_some(relay));

    let close_spool = |observer: &Observer| {
        uplink.iter().for_each(|uplink| uplink.spool.close(&observer.snapshot().jobs));
    };
    if let Some(uplink) =
        uplink.as_ref().filter(|it| !it.key.only_reports() && options.scavenge.is_none())
    {
        let parts = AgentOptions { freezer: Some(options.freezer), ..parts };
        let (hardware, cgroup) = (uplink.hello.hardware.clone(), options.cgroup.as_deref());
        let mut agent =
            announce(ClusterAgent::start(config, parts, &state_dir, hardware, cgroup), &node)?;
        let observer = Arc::clone(&agent.observer);
        let work = uplink.run(&observer, Some(&mut agent), requests);
        let outcome =
            serve_users(&options.state_dir, address, api(observer.clone()), work, stop).await;
        close_spool(&observer);
        return outcome;
    }
    let mut agent = announce(LocalAgent::start(config, parts, None), &node)?;
    let observer = Arc::clone(&agent.observer);
    let report = async {
        let Some(uplink) = &uplink else { return std::future::pending().await };
        uplink.run(&observer, None, requests).await;
    };
    let work = async {
        tokio::select! {
            () = report => {}
            () = async { while agent.events.recv().await.is_some() {} } => {}
        }
    };
    let outcome = serve_users(&options.state_dir, address, api(observer.clone()), work, stop).await;
    close_spool(&observer);
    outcome
}

/// Serves the agent's socket until `stop` completes, or until `work` does, which is a failure.
async fn serve_users(
    state_dir: &Path,
    metrics: SocketAddr,
    api: ApiServer,
    work: impl Future<Output = ()>,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let path = state_dir.join(socket::AGENT);
    let listener =
        socket::listen(&path).with_context(|| format!("cannot make {}", path.display()))?;
    info!("serving metrics on http://{metrics}/metrics");
    daemon::announce_ready();
    let outcome = tokio::select! {
        never = api.serve(UnixListener::from_std(listener)?) => match never {},
        () = work => Err(anyhow!("the agent has failed; its jobs run on")),
        () = stop => Ok(()),
    };
    let _ = std::fs::remove_file(path);
    outcome
}

fn uplink(options: &Options, controller: &str, node: &str) -> Result<Uplink> {
    let key =
        options.key.as_ref().context("-a needs --key FILE: a copy of the controller's key")?;
    let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
    let (host, directory) = (gethostname()?, std::path::absolute(&options.state_dir)?);
    let hello = Hello {
        has_slurmd: lockstep_launcher::is_slurm_node(),
        protocol: PROTOCOL,
        version: env!("CARGO_PKG_VERSION").into(),
        name: node.into(),
        identity: format!("{}:{}:{}", machine.trim(), host.display(), directory.display()),
        hardware: hardware::read(options.cpus.as_deref())
            .context("cannot offer this node's cores")?,
        only_user: Some(geteuid().as_raw()).filter(|&uid| uid != 0),
    };
    hello.check()?;
    let key = Key::load(key).map_err(|reason| anyhow!(reason))?;
    let spool = options.spool.clone().unwrap_or_else(|| directory.join("spool"));
    let spool = Spool::open(&spool).with_context(|| format!("cannot use {}", spool.display()))?;
    let (address, own_address) = (with_port(controller), options.node_address);
    Ok(Uplink { address, key, hello, own_address, spool, state_dir: directory })
}

/// Makes the state directory, and returns the observer's settings with that directory's full path.
fn observer_config(options: &Options, node: &str) -> Result<(ObserverConfig, PathBuf)> {
    let Options { state_dir, cpus, under, .. } = options;
    if let Some(pid) = under {
        ensure!(Path::new(&format!("/proc/{pid}")).exists(), "--under {pid}: no such process");
    }
    // If this fails, the observer fails to start and reports the cause.
    let _ = socket::make_directory(state_dir);
    daemon::warn_if_exposed(state_dir);
    let state_dir = std::path::absolute(state_dir)?;
    let scope = Scope::Node {
        state_dir: state_dir.clone(),
        cpus: cpus.clone(),
        under: *under,
        inherited: Vec::new(),
    };
    let config = ObserverConfig {
        scope,
        route: options.probe,
        budget: options.budget,
        host: node.into(),
        traces: false,
    };
    Ok((config, state_dir))
}

/// Logs how an agent started, or adds advice to the reason why it did not.
fn announce<O, E>(started: Result<Agent<O, E>, StartError>, node: &str) -> Result<Agent<O, E>> {
    let agent = started.map_err(|error| {
        if geteuid().is_root() {
            return anyhow!("{error}");
        }
        anyhow!("{error}\nSeeing every job needs root: run `sudo node-agent`")
    })?;
    for fallback in &agent.fallbacks {
        warn!("{fallback}");
    }
    match agent.observer.fallback_reason().map(|_| agent.observer.route()) {
        Some(Route::Sample) => warn!(
            "calls are counted only in jobs that this agent starts, or that load liblockstep_pmpi.so"
        ),
        Some(_) => {
            warn!("of jobs that others start, only those that load liblockstep_pmpi.so are seen");
        }
        None => {}
    }
    info!(node, probe = agent.observer.route().name(), "observing");
    Ok(agent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_configuration_fits_the_flags() {
        let command = Options::command();
        assert_eq!(lockstep_config::unbound_keys(&command), [""; 0]);
    }

    #[test]
    fn metrics_stay_on_this_machine_by_default() {
        let options = Options::parse_from(["node-agent"]);
        assert!(options.metrics.parse::<SocketAddr>().unwrap().ip().is_loopback());
    }
}
