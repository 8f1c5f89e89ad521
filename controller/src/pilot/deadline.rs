//! When a pilot must stop.

use std::time::Duration;

use anyhow::Result;
use lockstep_text::terminal::say;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::allocation::PilotAllocation;

/// How often to ask Slurm whether the time limit has changed. It is also asked just before stopping.
const RECHECK: Duration = Duration::from_secs(300);

/// Waits until the allocation, or `limit` counted from now, has only `margin` left. The margin is at
/// most a quarter of the time.
pub async fn approach(
    allocation: &PilotAllocation,
    limit: Option<Duration>,
    margin: Duration,
) -> Result<()> {
    // Slurm sends SIGCONT after a suspension. Suspended time does not count, so the end has moved.
    let mut resumed = signal(SignalKind::from_raw(nix::libc::SIGCONT))?;
    let limit = limit.into_iter().chain(allocation.stated_limit).min();
    let own_end = limit.and_then(|limit| Instant::now().checked_add(limit));
    let (mut batch_end, mut kept) = (None, None);
    loop {
        match allocation.time_left().await {
            Ok(left) => batch_end = left.and_then(|left| Instant::now().checked_add(left)),
            Err(error) => say(format_args!("cannot learn the time limit: {error:#}")),
        }
        let left = own_end.into_iter().chain(batch_end).min().map(|end| end - Instant::now());
        let usable =
            left.map(|left| left.saturating_sub(*kept.get_or_insert(margin.min(left / 4))));
        if usable.is_some_and(|usable| usable < Duration::from_secs(1)) {
            return Ok(());
        }
        tokio::select! {
            () = sleep(usable.unwrap_or(RECHECK).min(RECHECK)) => {}
            _ = resumed.recv() => {}
        }
    }
}
