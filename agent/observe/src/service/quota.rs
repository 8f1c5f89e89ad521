//! Per-user limits on workers and connections, so that one user cannot starve the others.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A counting semaphore for each user.
#[derive(Clone)]
pub(crate) struct UserQuota {
    each: usize,
    /// The users who hold a permit or are waiting for one.
    users: Arc<Mutex<HashMap<u32, Weak<Semaphore>>>>,
}

impl UserQuota {
    pub fn new(each: usize) -> Self {
        Self { each, users: Arc::default() }
    }

    fn share(&self, uid: u32) -> Arc<Semaphore> {
        let mut users = self.users.lock();
        users.get(&uid).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Arc::new(Semaphore::new(self.each));
            users.retain(|_, share| share.strong_count() > 0);
            users.insert(uid, Arc::downgrade(&share));
            share
        })
    }

    /// Takes a permit. `None` if the user already holds all of theirs.
    pub fn take(&self, uid: u32) -> Option<OwnedSemaphorePermit> {
        self.share(uid).try_acquire_owned().ok()
    }

    /// Waits for a permit and moves it into `work`. The permit is held for as long as the work
    /// runs, even if it hangs and its caller has given up on it.
    pub async fn admit<T, F: FnOnce() -> T>(
        &self,
        uid: u32,
        work: F,
    ) -> impl FnOnce() -> T + use<T, F> {
        let permit = self.share(uid).acquire_owned().await;
        move || {
            let _held = permit;
            work()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_user_who_has_used_up_a_quota_holds_up_no_other() {
        let quota = UserQuota::new(2);
        let (held, work) = (quota.take(1000), quota.admit(1000, || 7).await);
        assert!(held.is_some() && quota.take(1000).is_none());
        assert!(quota.take(1001).is_some());
        assert_eq!(work(), 7);
        assert!(quota.take(1000).is_some());
    }

    #[test]
    fn users_who_hold_nothing_are_forgotten() {
        let quota = UserQuota::new(1);
        for uid in 0..1000 {
            drop(quota.take(uid));
        }
        assert_eq!(quota.users.lock().len(), 1);
    }
}
