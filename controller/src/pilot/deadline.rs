//! When a pilot must stop.

use std::time::Duration;

use anyhow::Result;
use lockstep_text::terminal::say;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::allocation::Allocation;

/// Slurm is asked this seldom, and once more before stopping, in case the limit has moved.
const RECHECK: Duration = Duration::from_secs(300);

/// Returns when no more than the margin is left: of the allocation, or of `limit` from now.
pub async fn approach(
    allocation: &Allocation,
    limit: Option<Duration>,
    margin: Duration,
) -> Result<()> {
    // Slurm sends it after a suspension, which does not count against the limit.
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
