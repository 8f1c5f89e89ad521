//! Starts the service: opens its store and sockets, and serves until a signal stops it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use lockstep_sched::cluster::{Cluster, ClusterSettings};
use lockstep_sys::daemon;
use lockstep_wire::{Key, socket, with_port};
use tokio::net::{TcpListener, UnixListener};
use tracing::{info, warn};

use super::agents;
use super::selection::{NodeSelector, SelectionOptions};
use super::service::Service;
use super::store::{Retention, Store};

/// The file in the state directory with the address that agents dial. It matters with port 0.
pub const ADDRESS_FILE: &str = "address";

/// How the service is set up. `lockstep serve --help` describes each part.
pub struct ServerOptions {
    pub listen: Option<String>,
    pub key: Option<PathBuf>,
    pub state_dir: PathBuf,
    pub metrics: Option<String>,
    pub cluster: ClusterSettings,
    pub retention: Retention,
    pub selection: SelectionOptions,
}

/// Serves until a signal stops the service.
pub fn run(options: ServerOptions) -> Result<()> {
    daemon::log_to_stderr();
    daemon::restrict_umask();
    lockstep_sys::os::raise_file_limit();
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(options))
}

async fn serve(options: ServerOptions) -> Result<()> {
    let stop = daemon::stop_signal()?;
    let directory = &options.state_dir;
    ensure!(
        options.listen.is_none() || options.key.is_some(),
        "--listen needs --key FILE; make one with `lockstep keygen FILE`"
    );
    let key =
        options.key.as_deref().map(Key::load).transpose().map_err(|reason| anyhow!(reason))?;
    socket::make_directory(directory).with_context(|| {
        format!(
            "cannot make {}; run as root, or give a --state-dir that you can write",
            directory.display()
        )
    })?;
    daemon::warn_if_exposed(directory);
    let (store, stored) = Store::open(directory, options.retention)?;
    info!(jobs = stored.jobs.len(), nodes = stored.nodes.len(), "restored");
    let (service, handle) = Service::new(
        Cluster::new(options.cluster, stored)?,
        store,
        NodeSelector::new(&options.selection)?,
    )?;

    if let Some(key) = key {
        let listener = daemon::listen(
            "--listen",
            &with_port(options.listen.as_deref().unwrap_or("127.0.0.1")),
        )?;
        publish(directory, &listener.local_addr()?.to_string());
        tokio::spawn(agents::serve(TcpListener::from_std(listener)?, key, handle.clone()));
    } else {
        warn!("no --key, so no agent can join and no job can start");
    }
    if let Some(address) = &options.metrics {
        let (listener, handle) = (daemon::listen("--metrics", address)?, handle.clone());
        info!("serving metrics on http://{}/metrics", listener.local_addr()?);
        tokio::spawn(lockstep_agent::metrics::serve_page(
            TcpListener::from_std(listener)?,
            move || handle.clone().metrics(),
        ));
    }
    let path = directory.join(socket::CONTROLLER);
    let listener =
        socket::listen(&path).with_context(|| format!("cannot make {}", path.display()))?;
    tokio::spawn(socket::serve(UnixListener::from_std(listener)?, move |user, request| {
        handle.clone().request(user, request)
    }));
    info!("taking requests on {}", path.display());
    daemon::announce_ready();

    tokio::select! {
        never = service.run() => match never {},
        () = stop => {}
    }
    for name in [socket::CONTROLLER, ADDRESS_FILE] {
        let _ = std::fs::remove_file(directory.join(name));
    }
    Ok(())
}

/// Writes [`ADDRESS_FILE`] atomically. A failure, such as a full disk, is only logged.
fn publish(directory: &Path, address: &str) {
    info!("listening for agents on {address}");
    let (draft, path) = (directory.join("address.new"), directory.join(ADDRESS_FILE));
    if let Err(error) =
        std::fs::write(&draft, format!("{address}\n")).and_then(|()| std::fs::rename(&draft, &path))
    {
        warn!("cannot write {}: {error}", path.display());
    }
}
