//! The task that reads the CPUs' mmap events for the event loop, also as CPUs come and go.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::inputs::readable;
use super::message::{LoopMessage, Outbox};
use crate::discover::{
    MAX_MMAP_PAUSE, MmapEvent, MmapPacer, MmapRing, OnlineCpus, open_mmap_rings, read_mmap_events,
};

/// How often the online CPUs are listed. A rank that starts meanwhile on a new one is found late.
const CPU_POLL: Duration = Duration::from_secs(3);

pub(super) struct MmapInput {
    rings: Vec<MmapRing>,
    written: AnyReadable,
    half_full: AnyReadable,
}

impl MmapInput {
    pub fn new(rings: Vec<MmapRing>) -> io::Result<Self> {
        let written = AnyReadable::of(rings.iter().map(MmapRing::wakeup_fd))?;
        let half_full = AnyReadable::of(rings.iter().map(MmapRing::half_full_fd))?;
        Ok(Self { rings, written, half_full })
    }

    /// A CPU's rings stop for good when it goes offline, and some sites turn hardware threads off and
    /// on for each job. So after any such change the rings are opened anew.
    pub async fn run(mut self, outbox: Outbox) {
        let mut cpus = OnlineCpus::now();
        loop {
            let reopened = tokio::select! {
                () = self.forward(&outbox) => return,
                reopened = Self::after_change_of(&mut cpus) => reopened,
            };
            self = reopened;
            // How many records were missed is not known. The observer looks at every process again.
            drop(outbox.send(LoopMessage::MmapEvents(vec![MmapEvent::Lost(0)])).await);
        }
    }

    async fn after_change_of(known: &mut OnlineCpus) -> Self {
        loop {
            sleep(CPU_POLL).await;
            let cpus = OnlineCpus::now();
            if cpus == *known {
                continue;
            }
            match open_mmap_rings().and_then(Self::new) {
                Ok(reopened) => {
                    *known = cpus;
                    return reopened;
                }
                Err(error) => tracing::warn!("cannot watch the CPUs that came online: {error}"),
            }
        }
    }

    async fn forward(&mut self, outbox: &Outbox) {
        let Self { rings, written, half_full } = self;
        let mut pacer = MmapPacer::default();
        let has_records = |rings: &[MmapRing]| rings.iter().any(MmapRing::has_records);
        loop {
            let pause = pacer.pause_after_read(Instant::now(), has_records(rings));
            for batch in read_mmap_events(rings) {
                drop(outbox.send(LoopMessage::MmapEvents(batch)).await);
            }
            if let Some(pause) = pause {
                drop(timeout(pause, half_full.notify.notified()).await);
                continue;
            }
            rings.iter_mut().for_each(MmapRing::rearm);
            // A record that is written during the rearming can miss its wake-up, so look once more
            // before waiting without a limit.
            if !has_records(rings)
                && timeout(MAX_MMAP_PAUSE, written.notify.notified()).await.is_err()
                && !has_records(rings)
            {
                written.notify.notified().await;
            }
        }
    }
}

/// Is notified whenever one of several descriptors becomes readable.
struct AnyReadable {
    notify: Arc<Notify>,
    _watchers: JoinSet<()>,
}

impl AnyReadable {
    fn of<'a>(sources: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<Self> {
        let (notify, mut watchers) = (Arc::new(Notify::new()), JoinSet::new());
        for source in sources {
            let (source, notify) = (readable(source.try_clone_to_owned()?)?, Arc::clone(&notify));
            watchers.spawn(async move {
                while let Ok(mut ready) = source.readable().await {
                    ready.clear_ready();
                    notify.notify_one();
                }
            });
        }
        Ok(Self { notify, _watchers: watchers })
    }
}
