//! Serves what an observer sees: `/metrics` for Prometheus, and `/jobs` as JSON.
//!
//! The [`exporter`] takes snapshots. [`readings`] turns each job into series, the [`ledger`]
//! decides which of them are kept and for how long, and [`text`] writes them out.

mod catalog;
mod exporter;
mod http;
mod ledger;
mod listing;
mod log;
mod readings;
mod series;
mod text;

use std::convert::Infallible;

pub use http::serve_page;
pub use ledger::Limits;
use lockstep_model::SharingTotals;
use lockstep_observe::Observer;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// Serves until the future is dropped. An agent that freezes jobs gives its `sharing` totals.
pub async fn serve(
    listener: TcpListener,
    observer: &Observer,
    node: &str,
    limits: Limits,
    sharing: Option<watch::Receiver<SharingTotals>>,
) -> Infallible {
    let (pages, requests) = exporter::channel();
    tokio::select! {
        never = exporter::run(observer, node, limits, sharing, requests) => never,
        never = http::serve(listener, pages) => never,
    }
}
