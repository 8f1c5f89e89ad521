//! The one task that takes snapshots. A job's end is in a single snapshot, which a request handler
//! could lose by being cancelled.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs;
use std::time::{Duration, Instant};

use bytes::Bytes;
use lockstep_model::SharingTotals;
use lockstep_observe::{Budget, JobView, Observer, Snapshot};
use lockstep_sys::users::user_name;
use nix::time::ClockId;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::ledger::{Ledger, Limits};
use super::log::JobLog;
use super::series::Reading;
use super::{catalog, listing, readings, text};

/// The longest time between snapshots. The observer holds on to ended jobs until the next.
const PERIOD: Duration = Duration::from_secs(2);
/// The shortest, so that no client can keep the observer from its work.
const PAUSE: Duration = Duration::from_millis(20);
/// How long a snapshot waits for a user's name, which may come from a directory server.
const NAME_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Page {
    Metrics,
    Jobs,
}

pub type Request = (Page, oneshot::Sender<Option<Bytes>>);

/// Asks the exporter for pages.
#[derive(Clone)]
pub struct Pages(mpsc::Sender<Request>);

impl Pages {
    /// The page, from a snapshot taken after this call.
    pub async fn get(&self, page: Page) -> Option<Bytes> {
        let (reply, answer) = oneshot::channel();
        self.0.send((page, reply)).await.ok()?;
        answer.await.ok()?
    }
}

pub fn channel() -> (Pages, mpsc::Receiver<Request>) {
    let (sender, receiver) = mpsc::channel(64);
    (Pages(sender), receiver)
}

/// Keeps the ledger up to date, and answers all waiting requests from one snapshot.
pub async fn run(
    observer: &Observer,
    node: &str,
    limits: Limits,
    sharing: Option<watch::Receiver<SharingTotals>>,
    mut requests: mpsc::Receiver<Request>,
) -> Infallible {
    let (mut ledger, mut log) = (Ledger::new(limits), JobLog::default());
    let mut names = UserNames::default();
    loop {
        let mut waiting = Vec::new();
        let _ = timeout(PERIOD, requests.recv_many(&mut waiting, requests.max_capacity())).await;

        let snapshot = observer.snapshot();
        log.record(&snapshot.jobs);
        names.learn(&snapshot.jobs).await;
        ledger.record(&snapshot.jobs, |uid| names.get(uid), Instant::now());

        let render = |page| -> anyhow::Result<String> {
            Ok(match page {
                Page::Metrics => {
                    let mut own = of_node(observer, node, &snapshot);
                    own.extend(sharing.iter().flat_map(|it| readings::of_sharing(&it.borrow())));
                    text::render(&ledger, &own)?
                }
                Page::Jobs => listing::render(ledger.entries())?,
            })
        };
        let mut rendered = BTreeMap::new();
        for (page, reply) in waiting {
            let body = rendered.entry(page).or_insert_with(|| {
                let complain = |error: &_| tracing::error!("cannot write a page: {error}");
                render(page).inspect_err(complain).ok().map(Bytes::from)
            });
            let _ = reply.send(body.clone());
        }
        sleep(PAUSE).await;
    }
}

fn of_node(observer: &Observer, node: &str, snapshot: &Snapshot) -> Vec<Reading> {
    let (probe, version) = (observer.route().name(), env!("CARGO_PKG_VERSION"));
    let mut readings = vec![
        catalog::AGENT_INFO.at(&[("node", node), ("probe", probe), ("version", version)], true),
        catalog::LINKS.at(&[], snapshot.links),
    ];
    for (&cause, &count) in &snapshot.losses {
        readings.push(catalog::LOST_EVENTS.at(&[("cause", cause)], count as f64));
    }
    if let Budget::Share(share) = observer.budget() {
        readings.push(catalog::AGENT_BUDGET.at(&[], share));
    }
    let cpu = ClockId::CLOCK_PROCESS_CPUTIME_ID.now().ok().map(Duration::from);
    readings.extend(cpu.map(|cpu| catalog::AGENT_CPU.at(&[], cpu.as_secs_f64())));
    readings.extend(resident_bytes().map(|bytes| catalog::AGENT_MEMORY.at(&[], bytes)));
    readings
}

fn resident_bytes() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(field.strip_suffix("kB")?.trim().parse::<usize>().ok()? * 1024)
}

/// The names of the users who have jobs, looked up on other threads.
#[derive(Default)]
struct UserNames(BTreeMap<u32, Name>);

enum Name {
    Asked(JoinHandle<String>),
    Known(Option<String>),
}

impl UserNames {
    async fn learn(&mut self, jobs: &[JobView]) {
        self.0.retain(|&uid, _| jobs.iter().any(|job| job.uid == uid));
        for &JobView { uid, .. } in jobs {
            let mut patience = Duration::ZERO;
            let name = self.0.entry(uid).or_insert_with(|| {
                patience = NAME_PATIENCE;
                Name::Asked(spawn_blocking(move || user_name(uid)))
            });
            if let Name::Asked(lookup) = name
                && let Ok(answer) = timeout(patience, lookup).await
            {
                *name = Name::Known(answer.ok());
            }
        }
    }

    fn get(&self, uid: u32) -> String {
        match self.0.get(&uid) {
            Some(Name::Known(Some(name))) => name.clone(),
            _ => uid.to_string(),
        }
    }
}
