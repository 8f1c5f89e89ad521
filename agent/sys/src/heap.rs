//! Has glibc give the daemon's freed memory back to the node's jobs.

use std::time::Duration;

const TRIM_PERIOD: Duration = Duration::from_secs(30);

/// Fixes the mmap and trim thresholds. By default glibc raises both after the first large free, and
/// each thread's arena then stays at its peak: some 20 MB for each worker that has answered a `why`.
pub fn fix_thresholds() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take integers, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

/// `free` gives back only an arena's top. One live block there holds some 3 MB below it, and a node
/// can have eight arenas for each CPU.
pub async fn trim_regularly() {
    loop {
        tokio::time::sleep(TRIM_PERIOD).await;
        #[cfg(target_env = "gnu")]
        // SAFETY: the call takes an integer, and locks each arena that it works on.
        let _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
    }
}
