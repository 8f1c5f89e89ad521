//! `lockstep serve`: the controller as a service.
//!
//! Every decision is the [`Cluster`]'s. One task, the [`service`], owns it and the [`store`]; the
//! tasks of [`agents`], of users' requests and of [`metrics`] reach it over one bounded channel.

mod agents;
mod channels;
mod metrics;
mod reports;
mod requests;
mod selection;
mod service;
mod store;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;
use lockstep_sched::Policy;
use lockstep_sched::cluster::{Cluster, ClusterSettings, MAX_SHARING};
use lockstep_sys::daemon;
use lockstep_text::units;
use lockstep_wire::{Key, socket, with_port};
use tokio::net::{TcpListener, UnixListener};
use tracing::{info, warn};

use self::selection::Chooser;
use self::service::Service;
use self::store::{Retention, Store};
use crate::cli::options;

pub const EXAMPLES: &str = "\
Examples:
  lockstep keygen /etc/lockstep/key
  lockstep serve --listen 10.0.0.1:7464 --key /etc/lockstep/key";

/// Holds the address that agents can dial, for whoever asked for any port.
pub const ADDRESS_FILE: &str = "address";

#[derive(clap::Args)]
pub struct Args {
    /// Where agents dial in; port 0 takes any free port [default with a key: 127.0.0.1:7464]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The cluster's key, from `lockstep keygen`; without one, no agent can join
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Where to keep the queue, reports and the socket
    #[arg(long, value_name = "DIR", env = "LOCKSTEP_STATE_DIR", default_value = socket::CONTROLLER_DIRECTORY)]
    state_dir: PathBuf,
    /// How jobs share cores
    #[arg(long, default_value = "adaptive", value_parser = options::policy())]
    policy: Policy,
    /// The length of a job's turn; a bare number is milliseconds
    #[arg(short = 't', long, default_value = "100ms", value_name = "TIME", value_parser = options::slice)]
    slice: Duration,
    /// The most jobs on one core
    #[arg(long, value_name = "JOBS", default_value_t = 2, value_parser = value_parser!(u16).range(1..=i64::from(MAX_SHARING)))]
    share: u16,
    /// Adopt every job that a plain mpirun starts, unless a batch system is in charge of it
    #[arg(long)]
    adopt: bool,
    /// How long a node may be out of reach before its jobs fail, or are queued again
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = units::span)]
    node_timeout: Duration,
    /// The most jobs that may wait; one ordinary user may have half of them
    #[arg(long, value_name = "JOBS", default_value_t = 200_000)]
    max_queued: usize,
    /// How long to keep jobs that have ended, with their reports
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = units::span)]
    keep: Duration,
    /// The most such jobs to keep
    #[arg(long, value_name = "JOBS", default_value_t = 100_000)]
    keep_jobs: u32,
    /// Serve Prometheus metrics here, such as 127.0.0.1:9465
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    #[command(flatten)]
    choosing: selection::Args,
}

#[derive(clap::Args)]
pub struct KeygenArgs {
    /// The file to make; an existing one is never replaced
    file: PathBuf,
}

pub fn keygen(KeygenArgs { file }: &KeygenArgs) -> Result<ExitCode> {
    Key::create(file).with_context(|| format!("cannot make the key {}", file.display()))?;
    Ok(ExitCode::SUCCESS)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    daemon::log_to_stderr();
    daemon::restrict_umask();
    lockstep_sys::os::raise_file_limit();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(args))?;
    Ok(ExitCode::SUCCESS)
}

async fn serve(args: &Args) -> Result<()> {
    let stop = daemon::stop_signal()?;
    let directory = &args.state_dir;
    ensure!(
        args.listen.is_none() || args.key.is_some(),
        "--listen needs --key FILE; make one with `lockstep keygen FILE`"
    );
    let key = args.key.as_deref().map(Key::load).transpose().map_err(|reason| anyhow!(reason))?;
    socket::make_directory(directory).with_context(|| {
        format!(
            "cannot make {}; run as root, or give a --state-dir that you can write",
            directory.display()
        )
    })?;
    daemon::warn_if_exposed(directory);
    let (store, stored) =
        Store::open(directory, Retention { age: args.keep, jobs: args.keep_jobs })?;
    let settings = ClusterSettings {
        policy: args.policy,
        slice: args.slice,
        share: args.share,
        node_timeout: args.node_timeout,
        max_queued: args.max_queued,
        adopts: args.adopt,
        operator: nix::unistd::geteuid().as_raw(),
    };
    info!(jobs = stored.jobs.len(), nodes = stored.nodes.len(), "restored");
    let (service, desk) =
        Service::new(Cluster::new(settings, stored)?, store, Chooser::new(&args.choosing)?)?;

    if let Some(key) = key {
        let listener =
            daemon::listen("--listen", &with_port(args.listen.as_deref().unwrap_or("127.0.0.1")))?;
        publish(directory, &listener.local_addr()?.to_string());
        tokio::spawn(agents::serve(TcpListener::from_std(listener)?, key, desk.clone()));
    } else {
        warn!("no --key, so no agent can join and no job can start");
    }
    if let Some(address) = &args.metrics {
        let (listener, desk) = (daemon::listen("--metrics", address)?, desk.clone());
        info!("serving metrics on http://{}/metrics", listener.local_addr()?);
        tokio::spawn(lockstep_agent::metrics::serve_page(
            TcpListener::from_std(listener)?,
            move || desk.clone().metrics(),
        ));
    }
    let path = directory.join(socket::CONTROLLER);
    let listener =
        socket::listen(&path).with_context(|| format!("cannot make {}", path.display()))?;
    tokio::spawn(socket::serve(UnixListener::from_std(listener)?, move |user, request| {
        desk.clone().request(user, request)
    }));
    info!("taking requests on {}", path.display());
    daemon::announce_ready();

    tokio::select! {
        never = service.run() => match never {},
        () = stop => {}
    }
    [socket::CONTROLLER, ADDRESS_FILE]
        .iter()
        .for_each(|name| _ = std::fs::remove_file(directory.join(name)));
    Ok(())
}

/// The file appears whole. On a full disk we carry on without it.
fn publish(directory: &Path, address: &str) {
    info!("listening for agents on {address}");
    let (draft, path) = (directory.join("address.new"), directory.join(ADDRESS_FILE));
    if let Err(error) =
        std::fs::write(&draft, format!("{address}\n")).and_then(|()| std::fs::rename(&draft, &path))
    {
        warn!("cannot write {}: {error}", path.display());
    }
}
